"""Batching, time slicing and failure handling of media encoders."""

import time
import weakref
from functools import partial

import torch

from handlers import GenerationError
from tests.engine.requests import run_concurrently
from tests.reference import generate_response, get_token_ids
from tests.tiny.common import make_image_part, make_user_message

LONG_REQUEST = {"inputs": "Count", "parameters": {"max_new_tokens": 4000, "min_new_tokens": 4000}}


def make_conversation(seed):
    return [make_user_message(make_image_part(seed=seed), "What?")]


def wrap_encoder(handler, monkeypatch, wrapper):
    """Call `wrapper(encode, batch)` in place of the handler's encoder."""
    processor = handler.mm_processor
    monkeypatch.setattr(processor, "_encode", partial(wrapper, processor._encode))


def delay_engine_until_queued(handler, monkeypatch, num_requests):
    """Block the next step's encoder slice until `num_requests` are waiting."""
    runner = handler.engine.model_runner.encoder_runner
    run_time_slice, is_released = runner.run_time_slice, False
    monkeypatch.setattr(runner, "_max_batch_tokens", 10_000)

    def run_when_queued(duration_s):
        nonlocal is_released
        is_released = is_released or len(runner._pending) == num_requests
        return run_time_slice(duration_s) if is_released else []

    monkeypatch.setattr(runner, "run_time_slice", run_when_queued)


def try_request(handler, seed):
    try:
        return get_token_ids(generate_response(handler, make_conversation(seed)))
    except GenerationError as error:
        return str(error)


def test_images_of_different_requests_share_one_encoder_batch(tiny_handler, monkeypatch):
    seeds, batch_sizes = range(9000, 9004), []
    expected = [try_request(tiny_handler("smolvlm"), seed) for seed in seeds]
    handler = tiny_handler("smolvlm", vector_cache_bytes=2)
    wrap_encoder(handler, monkeypatch, lambda encode, b: batch_sizes.append(len(b)) or encode(b))
    delay_engine_until_queued(handler, monkeypatch, len(seeds))
    assert run_concurrently(partial(try_request, handler), seeds) == expected
    assert batch_sizes == [4]


def test_failed_batch_is_retried_individually(tiny_handler, monkeypatch):
    seeds, batches = range(9010, 9013), []
    expected = [try_request(tiny_handler("smolvlm"), seed) for seed in seeds]
    handler = tiny_handler("smolvlm", vector_cache_bytes=2)

    def fail_on_first_input(encode, batch):
        batches.append(batch)
        yield
        if any(inputs is batches[0][0] for inputs in batch):
            raise torch.OutOfMemoryError
        return (yield from encode(batch))

    with monkeypatch.context() as patch:
        wrap_encoder(handler, patch, fail_on_first_input)
        delay_engine_until_queued(handler, patch, len(seeds))
        results = run_concurrently(partial(try_request, handler), seeds)
    assert list(map(len, batches)) == [3, 1, 1, 1]
    [error] = [result for result, ids in zip(results, expected, strict=True) if result != ids]
    assert "out of memory" in error
    assert [try_request(handler, seed) for seed in seeds] == expected


def test_decode_steps_run_between_encoder_time_slices(tiny_handler, monkeypatch):
    handler, step_counts = tiny_handler("smolvlm"), []

    def encode_slowly(encode, batch):
        for _ in range(4):
            step_counts.append(handler.engine.get_stats().num_steps)
            time.sleep(0.03)
            yield
        return (yield from encode(batch))

    wrap_encoder(handler, monkeypatch, encode_slowly)
    events = handler.stream(LONG_REQUEST)
    next(events)
    generate_response(handler, make_conversation(78), max_new_tokens=1)
    events.close()
    assert step_counts[-1] > step_counts[0]


def test_embeddings_beyond_the_cache_size_are_freed(tiny_handler):
    handler = tiny_handler("smolvlm", vector_cache_bytes=2)
    generate_response(handler, make_conversation(79), min_new_tokens=8)
    assert not handler.engine.model_runner.encoder_runner._embeddings


def test_pending_preprocessed_images_are_bounded(tiny_handler, monkeypatch):
    conversations = [
        [make_user_message(make_image_part(seed=seed), "What?")] for seed in range(9100, 9112)
    ]
    body = {"inputs": conversations, "max_new_tokens": 4, "details": True}
    expected = list(map(get_token_ids, tiny_handler("smolvlm")(body)))
    monkeypatch.setattr("handlers.processing.media_processor.MAX_PENDING_PLACEHOLDER_TOKENS", 1)
    monkeypatch.setattr("handlers.engine.encoder_cache.MAX_PENDING_TOKENS", 1)
    handler = tiny_handler("smolvlm", max_running_sequences=1)
    prepare, references, counts = handler.preprocess_image, [], []

    def count_live_inputs(image, options):
        prepared = prepare(image, options)
        references.append(weakref.ref(prepared.inputs))
        counts.append(sum(pixels() is not None for pixels in references))
        return prepared

    monkeypatch.setattr(handler, "preprocess_image", count_live_inputs)
    assert list(map(get_token_ids, handler(body))) == expected
    assert max(counts) <= 3
