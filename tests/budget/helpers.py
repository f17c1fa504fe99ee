import time

from handlers.memory_budget import MemoryBudget
from handlers.request_scope import RequestScope


def create_scope(capacity_bytes, timeout_s=0.01):
    """Return the scope of a new budget."""
    return RequestScope(MemoryBudget(capacity_bytes, timeout_s))


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"the condition is false after {timeout_s} s"
        time.sleep(0.002)


def run_request(handler, body, scope):
    """Return the response to `body`, and leave `scope` open."""
    request = handler.parse_request(body)
    collector = handler.submit_request(request, scope=scope)
    for _ in collector:
        pass
    return handler.build_response(request, collector.completions)
