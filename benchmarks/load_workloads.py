"""The workloads of `benchmarks.load`: fixed request counts and token lengths, for any weights."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import repeat
from multiprocessing import get_context
from random import Random
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from benchmarks.dialects import Dialect, make_choice_fields, make_length_fields, make_schema_fields
from benchmarks.inputs import (
    LABELS,
    NAMES,
    Json,
    encode_image_part,
    make_digits,
    make_messages,
    make_object_schema,
    matches_schema_keys,
)

TICKET_SCHEMA = make_object_schema(
    {
        "customer_name": {"enum": NAMES[:4]},
        "customer_age": {"type": "integer", "minimum": 20, "maximum": 79},
        "ticket_category": {"enum": LABELS},
        "needs_follow_up": {"type": "boolean"},
    }
)
IMAGES_PER_PROCESS = 8  # a process that renders fewer images costs more to start than it saves


class ImageSpec(NamedTuple):
    size: tuple[int, int]
    format: Literal["jpeg", "png"]


PHOTO, SCREENSHOT = ImageSpec((640, 480), "jpeg"), ImageSpec((1920, 1080), "png")


@dataclass(frozen=True)
class Workload:
    concurrency: int
    num_requests: int  # in the timed pass
    input_length: int  # tokens unique to each request, excluding the chat template and the image
    max_tokens: int  # also the exact output length, unless there is a constraint
    prefix_length: int = 0  # tokens that precede the input and are shared by all requests
    temperature: float = 0
    top_p: float | None = None
    constraint: Literal["choices", "json"] | None = None
    image: ImageSpec | None = None
    shares_image: bool = False

    @property
    def kind(self) -> str:
        return "vision" if self.image else "text"

    @property
    def num_warmup_requests(self) -> int:
        """One request per client, but at most 4 if the prompts are long."""
        return min(self.concurrency, 4) if self.input_length > 1000 else self.concurrency

    def is_valid_output(self, text: str, num_tokens: int) -> bool:
        """Return whether the output satisfies the constraint, or has the requested length."""
        if self.constraint == "choices":
            return text in LABELS
        if self.constraint == "json":
            return matches_schema_keys(text, TICKET_SCHEMA)
        return num_tokens == self.max_tokens

    def shrink(self) -> "Workload":
        """Return a version with a few short requests, for smoke tests."""
        return replace(
            self,
            concurrency=min(self.concurrency, 2),
            num_requests=min(self.num_requests, 3),
            input_length=min(self.input_length, 32),
            prefix_length=min(self.prefix_length, 32),
            max_tokens=self.max_tokens if self.constraint else min(self.max_tokens, 8),
            image=self.image and self.image._replace(size=(112, 84)),
        )


WORKLOADS = {
    "decode-1": Workload(1, 2, 256, 256),
    "decode-8": Workload(8, 16, 256, 256),
    "decode-32": Workload(32, 64, 512, 256),
    "decode-200": Workload(200, 400, 256, 256),
    "sample-64": Workload(64, 128, 256, 192, temperature=0.7, top_p=0.9),
    "prefill-8": Workload(8, 32, 4000, 4),
    "long-16": Workload(16, 16, 7000, 192),
    "classify-64": Workload(64, 1280, 48, 16, prefix_length=400, constraint="choices"),
    "json-32": Workload(32, 128, 128, 160, constraint="json"),
    "photo-1": Workload(1, 8, 32, 32, image=PHOTO),
    "photo-32": Workload(32, 128, 32, 64, image=PHOTO),
    "screen-1": Workload(1, 4, 64, 64, image=SCREENSHOT),
    "screen-8": Workload(8, 24, 64, 64, image=SCREENSHOT),
    "same-screen-16": Workload(16, 128, 32, 32, image=SCREENSHOT, shares_image=True),
}


class RequestBodies(NamedTuple):
    """Serialized in advance, so that the client does no JSON encoding during a pass."""

    warmup: list[bytes]
    timed: list[bytes]


def build_request_bodies(
    workload: Workload,
    seed: str,
    *,
    dialect: Dialect = "ours",
    model: str = "model",
    force_length: bool = True,
) -> RequestBodies:
    """Build the chat requests of `workload`. The prompts depend only on `workload` and `seed`.

    Use a different `seed` for each workload that a server runs, or its caches will hit.
    `force_length=False` omits the stop-token suppression fields, for a checkpoint that never
    samples a stop token.
    """
    fields: Json = {"model": model, "max_tokens": workload.max_tokens}
    fields["temperature"] = workload.temperature
    if workload.top_p is not None:
        fields["top_p"] = workload.top_p
    if workload.constraint == "choices":
        fields |= make_choice_fields(dialect, LABELS)
    elif workload.constraint == "json":
        fields |= make_schema_fields(TICKET_SCHEMA)
    else:
        fields |= {"stream": True, "stream_options": {"include_usage": True}}
        if force_length:
            fields |= make_length_fields(dialect, workload.max_tokens)

    num_warmup = workload.num_warmup_requests
    request_seeds = [f"{seed} {index}" for index in range(num_warmup + workload.num_requests)]
    image_parts: list[Json] = []
    if workload.image:
        image_seeds = [seed] if workload.shares_image else request_seeds
        image_parts = _render_image_parts(workload.image, tuple(image_seeds))
    prefix, bodies = make_digits(Random(seed), workload.prefix_length), []
    for index, request_seed in enumerate(request_seeds):
        text = prefix + make_digits(Random(request_seed), workload.input_length)
        media_parts = image_parts if workload.shares_image else image_parts[index : index + 1]
        bodies.append(json.dumps(fields | {"messages": make_messages(text, *media_parts)}).encode())
    return RequestBodies(bodies[:num_warmup], bodies[num_warmup:])


@cache  # each server in a comparison receives the same images
def _render_image_parts(spec: ImageSpec, seeds: tuple[str, ...]) -> list[Json]:
    num_processes = min(len(os.sched_getaffinity(0)), len(seeds) // IMAGES_PER_PROCESS)
    if num_processes < 2:
        return [_render_image_part(spec, seed) for seed in seeds]
    with ProcessPoolExecutor(num_processes, get_context("spawn")) as pool:
        return list(pool.map(_render_image_part, repeat(spec), seeds))


def _render_image_part(spec: ImageSpec, seed: str) -> Json:
    """Render boxes with text. A JPEG also gets noise, so that it decodes as slowly as a photo."""
    random, (width, height) = Random(seed), spec.size
    image = Image.new("RGB", spec.size, tuple(random.randbytes(3)))
    draw = ImageDraw.Draw(image)
    for _ in range(60):
        left, top = random.randrange(width), random.randrange(height)
        right, bottom = left + random.randrange(400), top + random.randrange(200)
        draw.rectangle((left, top, right, bottom), fill=tuple(random.randbytes(3)))
        draw.text((left, top), make_digits(random, 60), fill="black")
    if spec.format == "jpeg":
        pixels = np.asarray(image)
        noise = np.random.default_rng(random.getrandbits(32)).integers(-12, 12, pixels.shape)
        image = Image.fromarray(np.clip(pixels + noise, 0, 255).astype(np.uint8))
    return encode_image_part(image, spec.format)
