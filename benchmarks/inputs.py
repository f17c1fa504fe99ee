"""Seeded text, images and videos. Inputs from a new seed miss every cache."""

import base64
import io
import json
from random import Random
from string import ascii_lowercase
from typing import Any

from PIL import Image, ImageDraw

Json = dict[str, Any]

NAMES = ["Ada", "Bruno", "Chen", "Dara", "Elif", "Farid", "Greta", "Hugo", "Ines", "Jonas"]
CITIES = ["Lisbon", "Osaka", "Nairobi", "Quito", "Oslo", "Hanoi", "Denver", "Cairo", "Perth"]
JOBS = ["baker", "pilot", "teacher", "nurse", "farmer", "painter", "sailor", "chemist", "tailor"]
PRODUCTS = ["lamp", "kettle", "bicycle", "camera", "jacket", "clock", "radio", "ladder", "map"]
LABELS = ["billing", "shipping", "returns", "technical", "account"]


def make_sentence(random: Random) -> str:
    name, job, city, product = map(random.choice, (NAMES, JOBS, CITIES, PRODUCTS))
    age, price = random.randint(20, 80), random.randint(5, 999)
    return f"{name}, a {job} aged {age}, bought a {product} in {city} for {price} dollars."


def make_words(random: Random, count: int) -> list[str]:
    """Return `count` distinct random lowercase words."""
    words: dict[str, None] = {}
    while len(words) < count:
        words["".join(random.choices(ascii_lowercase, k=random.randint(3, 10)))] = None
    return list(words)


def make_digits(random: Random, length: int) -> str:
    """Return text that the benchmark checkpoints' tokenizers encode as `length` tokens."""
    return "".join(random.choices("3456789", k=length))


def make_image(random: Random, size: tuple[int, int]) -> Image.Image:
    image = Image.new("RGB", size, tuple(random.randbytes(3)))
    draw = ImageDraw.Draw(image)
    for _ in range(12):
        left, right = sorted(random.choices(range(size[0]), k=2))
        top, bottom = sorted(random.choices(range(size[1]), k=2))
        draw_shape = random.choice([draw.rectangle, draw.ellipse])
        draw_shape((left, top, right, bottom), fill=tuple(random.randbytes(3)))
    return image


def encode_image_part(image: Image.Image, image_format: str) -> Json:
    file = io.BytesIO()
    image.save(file, image_format)
    return _make_media_part("image", image_format, file)


def make_image_part(
    random: Random, size: tuple[int, int] = (640, 480), image_format: str = "jpeg"
) -> Json:
    return encode_image_part(make_image(random, size), image_format)


def make_video_part(random: Random, duration_s: int, size: tuple[int, int] = (640, 360)) -> Json:
    """Return a content part with a 24 fps video whose image changes every second."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=24)
        stream.cctx.width, stream.cctx.height = size
        for _ in range(duration_s):
            frame = av.VideoFrame.from_image(make_image(random, size)).reformat(format="yuv420p")
            for _ in range(24):
                frame.pts = None
                container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return _make_media_part("video", "mp4", file)


def make_messages(text: str, *media_parts: Json) -> list[Json]:
    content = [*media_parts, {"type": "text", "text": text}] if media_parts else text
    return [{"role": "user", "content": content}]


def make_object_schema(properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def matches_schema_keys(text: str, schema: Json) -> bool:
    """Return whether `text` is a JSON object with exactly the properties of `schema`."""
    try:
        value = json.loads(text)
    except ValueError:
        return False
    return isinstance(value, dict) and value.keys() == schema["properties"].keys()


def make_fixed_length_parameters(num_tokens: int) -> Json:
    """Return our request parameters for a greedy completion of exactly `num_tokens` tokens."""
    return {"max_new_tokens": num_tokens, "min_new_tokens": num_tokens, "do_sample": False}


def _make_media_part(modality: str, media_format: str, file: io.BytesIO) -> Json:
    url = f"data:{modality}/{media_format};base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
