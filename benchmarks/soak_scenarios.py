"""Requests at the default limits that could exhaust memory or block other requests."""

import base64
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

from benchmarks.inputs import (
    Json,
    make_digits,
    make_fixed_length_parameters,
    make_messages,
    make_words,
)
from benchmarks.servers import MIB
from benchmarks.soak_clients import (
    Body,
    Client,
    send_complete_request,
    send_trickling_upload,
    send_two_bytes,
    send_without_reading,
)
from benchmarks.soak_media import make_transparent_webp

CONTEXT_TOKENS = 8192
HUGE_BODY_MIB = 240
SUCCESS, REJECTION = ("200",), ("413", "422")


@dataclass(frozen=True)
class Scenario:
    make_body: Callable[[Random, str], Body]  # the second argument is the file server's URL
    concurrency: int
    statuses: tuple[str, ...] = SUCCESS  # expected; a 429 is also accepted under concurrency
    runs_alone: bool = True  # whether a single request must first run to completion
    client: Client = send_complete_request


def make_wide_choices(random: Random, _: str) -> Body:
    return _encode_with_list(_make_prompts(random, 256), "choices", _encode_choices(), random)


def make_large_images(random: Random, file_url: str) -> Body:
    parts = _make_url_parts(random, "image", f"{file_url}/large-image", 4)
    return _encode_body(make_messages("Compare them.", *parts), max_new_tokens=8)


def make_wide_outputs(random: Random, _: str) -> Body:
    return _encode_generation(_make_prompts(random, 16), 128, n=16, top_n_tokens=20)


def make_overlong_text(random: Random, _: str) -> Body:
    return [b'{"inputs": "', *[make_digits(random, 100_000).encode()] * 20, b'"}']


def make_huge_webp(random: Random, _: str) -> Body:
    image = base64.b64encode(make_transparent_webp(random.getrandbits(32))).decode()
    messages = make_messages("Describe it.", {"type": "image", "image": image})
    return _encode_body(messages, max_new_tokens=8)


def make_long_json_string(random: Random, _: str) -> Body:
    """One character outside the BMP makes Python store four bytes for each character."""
    return [b'{"inputs": "', *[b"7" * MIB] * HUGE_BODY_MIB, random.choice("7🙂").encode(), b'"}']


def make_many_json_values(random: Random, _: str) -> Body:
    """Return 60 or 240 MiB with 3.3 million strings, just under the limit on JSON values."""
    chunk = b'"%b",' % (b"7" * random.choice([16, 73])) * 10_000
    return [b'{"inputs": [', *[chunk] * 330, b'"7"]}']


def make_word_list(random: Random, _: str) -> Body:
    return _encode_with_list(_make_prompts(random, 1), "vocab_list", _encode_words(), random)


def make_long_prompts(random: Random, _: str) -> Body:
    return _encode_body([make_digits(random, 8000) for _ in range(4)], max_new_tokens=1)


def make_full_batch(random: Random, _: str) -> Body:
    return _encode_generation(_make_prompts(random, 256), 256)


def make_forks(random: Random, _: str) -> Body:
    parameters = random.choice([{"n": 16}, {"best_of": 16}, {"num_beams": 16, "do_sample": False}])
    return _encode_generation(_make_prompts(random, 64), 16, **parameters)


def make_long_choices(random: Random, _: str) -> Body:
    choices = [make_digits(random, 3000) for _ in range(8)]
    return _encode_body(_make_prompts(random, 1), choices=choices)


def make_forced_span(random: Random, _: str) -> Body:
    grammar = {"type": "regex", "value": make_digits(random, 6000) + "[ab]"}
    return _encode_body(_make_prompts(random, 4), grammar=grammar, max_new_tokens=6100)


def make_long_video_request(random: Random, file_url: str) -> Body:
    parts = _make_url_parts(random, "video", f"{file_url}/video", 4)
    return _encode_body(make_messages("Describe them.", *parts), max_new_tokens=8)


def make_slow_downloads(random: Random, file_url: str) -> Body:
    parts = _make_url_parts(random, "image", f"{file_url}/slow-image", 600)
    return _encode_body(make_messages("Count them.", *parts), do_image_splitting=False)


def make_long_batch(random: Random, _: str) -> Body:
    return _encode_generation(_make_prompts(random, 256), 512)


def make_upload(random: Random, _: str) -> Body:
    return _encode_body(make_digits(random, 2000), max_new_tokens=1)


def make_large_response(random: Random, _: str) -> Body:
    """Return a request whose response, streamed or not, exceeds the socket buffers."""
    if random.random() < 0.5:
        return _encode_generation(make_digits(random, 8), 4000, top_n_tokens=20, stream=True)
    return _encode_generation(_make_prompts(random, 64), 64, top_n_tokens=20)


# Without the uploads, the concurrencies add up to less than `max_concurrent_requests`.
SCENARIOS = {
    "wide-choices": Scenario(make_wide_choices, 8, runs_alone=False),
    "large-images": Scenario(make_large_images, 32),
    "wide-outputs": Scenario(make_wide_outputs, 24),
    "overlong-text": Scenario(make_overlong_text, 24, REJECTION),
    "huge-webp": Scenario(make_huge_webp, 8),
    "json-string": Scenario(make_long_json_string, 8, REJECTION),
    "json-values": Scenario(make_many_json_values, 8, REJECTION),
    "word-lists": Scenario(make_word_list, 24),
    "long-prompts": Scenario(make_long_prompts, 4),
    "full-batch": Scenario(make_full_batch, 2),
    "forks": Scenario(make_forks, 4),
    "long-choices": Scenario(make_long_choices, 4),
    "forced-spans": Scenario(make_forced_span, 4),
    "abandoned-videos": Scenario(make_long_video_request, 4, runs_alone=False),
    "abandoned-downloads": Scenario(make_slow_downloads, 8, runs_alone=False),
    "mass-aborts": Scenario(make_long_batch, 48, runs_alone=False),
    "two-byte-uploads": Scenario(make_upload, 256, ("408",), False, send_two_bytes),
    "trickling-uploads": Scenario(make_upload, 256, ("408",), False, send_trickling_upload),
    "unread-responses": Scenario(make_large_response, 8, SUCCESS, False, send_without_reading),
}


def _make_prompts(random: Random, count: int) -> list[str]:
    return [make_digits(random, 8) for _ in range(count)]


def _make_url_parts(random: Random, modality: str, base_url: str, count: int) -> list[Json]:
    urls = (f"{base_url}/{random.getrandbits(32)}" for _ in range(count))
    return [{"type": modality, modality: url} for url in urls]


def _encode_body(inputs: Any, **parameters: Any) -> Body:
    return [json.dumps({"inputs": inputs, **parameters}).encode()]


def _encode_generation(inputs: Any, num_tokens: int, **parameters: Any) -> Body:
    sampling = make_fixed_length_parameters(num_tokens) | {"do_sample": True}
    return _encode_body(inputs, **sampling | parameters)


def _encode_with_list(inputs: Any, name: str, shared_items: bytes, random: Random) -> Body:
    """Set parameter `name` to `shared_items` and one unique item, which defeats caching."""
    prefix = f'{{"inputs": {json.dumps(inputs)}, "{name}": ["{make_digits(random, 12)}", '
    return [prefix.encode(), shared_items, b"]}"]


@cache
def _encode_choices() -> bytes:
    random = Random(0)
    return json.dumps([make_digits(random, 190) for _ in range(9_999)])[1:-1].encode()


@cache
def _encode_words() -> bytes:
    return json.dumps(make_words(Random(0), 199_999))[1:-1].encode()
