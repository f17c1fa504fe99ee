"""Returns freed heap memory to the operating system.

glibc keeps freed memory in the arena of the thread that allocated it. Large requests on different
threads would therefore add up to far more resident memory than the budget lets them use at once.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue

TRIM_DELAY_S = 0.05  # a reservation may be released just before its memory is freed


@cache
def start_heap_trimmer() -> Callable[[], None]:
    """Return a function that requests a trim. It never blocks, so a finalizer may call it."""
    malloc_trim = (
        getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    )
    if malloc_trim is None:
        return lambda: None
    requests: SimpleQueue[None] = SimpleQueue()

    def run_trim_loop() -> None:
        while True:
            requests.get()
            time.sleep(TRIM_DELAY_S)
            while not requests.empty():
                requests.get()
            malloc_trim(ctypes.c_size_t(0))

    threading.Thread(target=run_trim_loop, name="handlers-trim", daemon=True).start()
    return lambda: requests.put(None)
