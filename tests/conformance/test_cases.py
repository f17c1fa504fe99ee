"""Every case matches the reference prompt length, token ids and log-probabilities."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import cache

import pytest
import torch

from handlers.families import EndpointHandler
from tests.conformance.packs import (
    PACKS,
    build_request_body,
    load_cases,
    locate_checkpoint,
    requires_packs,
)

pytestmark = requires_packs

TOLERANCE = 1e-3
OVERLAP_MODES = {"params": [False, True], "ids": ["synchronous", "overlapped"]}


def open_handlers(request):
    with ExitStack() as stack:

        @cache
        def load_handler(pack, adapter):
            directory, settings = locate_checkpoint(pack, adapter)
            handler = EndpointHandler(
                directory, dtype="float32", kv_cache_tokens=16384, overlap=request.param, **settings
            )
            return stack.enter_context(closing(handler))

        # cuDNN otherwise runs float32 convolutions in TF32, which has a 10-bit mantissa.
        stack.enter_context(torch.backends.cudnn.flags(enabled=True, allow_tf32=False))
        yield lambda pack, case: load_handler(pack, case.get("model"))


shared_handler = pytest.fixture(
    open_handlers, scope="module", name="shared_handler", **OVERLAP_MODES
)
fresh_handler = pytest.fixture(open_handlers, name="fresh_handler", **OVERLAP_MODES)


def assert_matches_reference(case, response):
    [completion] = response if isinstance(response, list) else [response]
    tokens = completion["details"]["tokens"]
    assert completion["details"]["prompt_tokens"] == case["prompt_tokens"], case["name"]
    assert [token["id"] for token in tokens] == case["output_token_ids"], case["name"]
    logprobs = [token["logprob"] for token in tokens]
    assert logprobs == pytest.approx(case["output_logprobs"], abs=TOLERANCE), case["name"]
    return completion


@pytest.mark.parametrize(
    ("pack", "name"), [(pack, name) for pack in PACKS for name in load_cases(pack)]
)
def test_case_matches_reference(shared_handler, pack, name):
    case = load_cases(pack)[name]
    completion = assert_matches_reference(
        case, shared_handler(pack, case)(build_request_body(case))
    )
    # MiniCPM-V's reference text contains tags that the output parser removes.
    if "<" not in case["generated_text"] or pack != "minicpm_v":
        text = completion["output" if pack == "multi_token" else "generated_text"]
        assert text == case["generated_text"].strip()


@pytest.mark.parametrize("pack", PACKS)
def test_concurrent_cases_match_reference(fresh_handler, pack):
    """Runs twice: with cold caches, then with warm caches."""
    calls = [
        (case, fresh_handler(pack, case), build_request_body(case))
        for case in load_cases(pack).values()
    ]
    barrier = threading.Barrier(len(calls))

    def run_case(call):
        case, handler, body = call
        barrier.wait(timeout=60)
        return assert_matches_reference(case, handler(body))["details"]["cached_tokens"]

    with ThreadPoolExecutor(len(calls)) as pool:
        cold_cached_tokens, warm_cached_tokens = (
            sum(list(pool.map(run_case, calls))) for _ in range(2)
        )
    assert warm_cached_tokens > cold_cached_tokens
