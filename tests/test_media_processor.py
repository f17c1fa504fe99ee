"""The cache, the concurrency limits and the memory of `MultiModalProcessor`."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from handlers.errors import RequestCancelledError
from handlers.processing import media_processor
from handlers.processing.media_processor import MultiModalProcessor
from handlers.processing.multimodal import PlaceholderLayout, ProcessedMedia
from handlers.request_scope import RequestScope
from handlers.settings import MIB
from tests.budget.helpers import create_scope, wait_until
from tests.media.builders import encode_image, load_item

PIXEL_BYTES = 1000


class MockProcessor(MultiModalProcessor):
    def __init__(self):
        super().__init__(self.preprocess_items, encode=lambda batch: batch)
        self.preprocessed_options, self.video_released = [], threading.Event()

    def preprocess_items(self, items, options):
        self.preprocessed_options.append(options)
        if items[0].modality == "video":
            self.video_released.wait(30)
        return ProcessedMedia(PlaceholderLayout(("<image>",), (1,)), [np.zeros(PIXEL_BYTES, "u1")])

    def process_file(self, data=b"file", scope=None, modality="audio", options=None):
        return self.process_items([load_item(modality, data, scope)], options).encoder_input


def test_layout_cache_evicts_the_least_recently_used_entry(monkeypatch):
    monkeypatch.setattr(media_processor, "MAX_CACHED_LAYOUTS", 2)
    processor = MockProcessor()
    for options in "abacab":  # "c" evicts "b", because "a" was read more recently
        processor.process_file(options=options)
    assert processor.preprocessed_options == ["a", "b", "c", "b"]


def test_videos_do_not_block_an_image():
    processor, limit = MockProcessor(), media_processor.MAX_CONCURRENT_DECODES["video"]
    with ThreadPoolExecutor(limit + 1) as executor:
        futures = [
            executor.submit(processor.process_file, modality="video", options=index)
            for index in range(limit + 1)
        ]
        wait_until(lambda: len(processor.preprocessed_options) == limit)
        processor.process_file(encode_image(Image.new("RGB", (8, 8)), "PNG"), modality="image")
        assert not any(future.done() for future in futures)
        processor.video_released.set()


def test_waiting_pixels_are_counted_until_they_are_encoded():
    processor, scope = MockProcessor(), create_scope(MIB)
    encoder_input = processor.process_file(scope=scope)
    assert scope.reserved_bytes == PIXEL_BYTES
    encoder_input.inputs = None
    assert scope.reserved_bytes == 0


def test_pixels_are_discarded_without_spare_memory():
    processor, scope = MockProcessor(), create_scope(PIXEL_BYTES)
    encoder_input = processor.process_file(scope=scope)
    assert (encoder_input.inputs, scope.reserved_bytes) == (None, 0)
    inputs = encoder_input.preprocess()
    [[pixels]] = encoder_input.encode([inputs])
    assert scope.reserved_bytes == pixels.nbytes


def test_large_file_is_freed_and_can_still_be_encoded_again():
    processor, scope = MockProcessor(), create_scope(32 * MIB)
    data = base64.b64encode(bytes(2 * MIB)).decode()
    encoder_input = processor.process_file(data, scope)
    encoder_input.inputs = None
    assert scope.reserved_bytes == PIXEL_BYTES
    [[pixels]] = encoder_input.encode([encoder_input.preprocess()])
    assert (pixels.nbytes, len(processor.preprocessed_options)) == (PIXEL_BYTES, 1)

    # A cache hit keeps the file instead of decoding it, unless memory is scarce.
    cached_input = processor.process_file(data, scope)
    assert (cached_input.inputs, scope.reserved_bytes) == (None, PIXEL_BYTES + 2 * MIB)
    scope.reserve(16 * MIB, "body")
    _decoded_input = processor.process_file(data, scope)
    assert scope.reserved_bytes == 2 * PIXEL_BYTES + 18 * MIB


def test_cancelled_request_does_not_fail_another_with_the_same_media():
    processor, first = MockProcessor(), create_scope(MIB)
    second = RequestScope(first.budget)
    first_input, second_input = (processor.process_file(scope=scope) for scope in (first, second))
    assert first_input.mm_hash == second_input.mm_hash
    first.close()
    [[pixels]] = first_input.encode([first_input.preprocess()])
    assert pixels.nbytes == PIXEL_BYTES
    second.close()
    with pytest.raises(RequestCancelledError):
        first_input.preprocess()
    assert processor.process_file().mm_hash != first_input.mm_hash
