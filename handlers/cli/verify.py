"""`handlers verify`: smoke tests with known answers for a real checkpoint.

The test suite checks numerics on tiny random checkpoints. These tests check that the official
files are interpreted correctly: a wrong tensor mapping, template or resize makes them fail.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import typer
from PIL import Image, ImageDraw, ImageFont

from handlers.cli.options import ModelArgument, SettingsOption, load_handler
from handlers.errors import CheckpointError, HandlersError
from handlers.smoke_tests import IMAGE_SIZE, Completion, SmokeTest, make_user_message

if TYPE_CHECKING:
    from handlers.base import BaseHandler

PARAMETERS = {"do_sample": False, "max_new_tokens": 1024}  # Allows for reasoning tokens.
MAX_PRINTED_CHARS = 100


def verify_model(model: ModelArgument, assignments: SettingsOption = None) -> None:
    """Run smoke tests with known answers on a model. Exit with status 1 if any fails."""
    try:
        handler = load_handler(model, assignments)
    except CheckpointError as error:
        print(f"FAIL  loading: {error}")
        raise typer.Exit(1) from None
    with closing(handler):
        if not run_smoke_tests(handler):
            raise typer.Exit(1)


def run_smoke_tests(handler: "BaseHandler") -> bool:
    """Run and print each smoke test that applies to the model. Return True if all pass."""
    results = []
    for test in iter_smoke_tests(handler):
        # A raw prompt has no end-of-turn token, so generation would run to the limit.
        overrides = {"max_new_tokens": 8} if isinstance(test.inputs, str) else {}
        try:
            response = handler({"inputs": test.inputs, "parameters": PARAMETERS | overrides})
        except HandlersError as error:
            passed, text = False, str(error)
        else:
            completion = response[0] if isinstance(response, list) else response
            passed, text = test.check(completion), completion["generated_text"]
        results.append(passed)
        status = "pass" if passed else "FAIL"
        print(f"{status}  {test.name:<13} {text[:MAX_PRINTED_CHARS]!r}", flush=True)
    if "audio" in handler.modalities:
        print("Audio was not checked: it has no smoke test.")
    print(f"{sum(results)} of {len(results)} passed")
    return all(results)


def iter_smoke_tests(handler: "BaseHandler") -> Iterator[SmokeTest]:
    if not handler.tokenizer.has_template:
        prompt = "Monday, Tuesday, Wednesday, Thursday,"
        yield SmokeTest("continuation", prompt, make_text_check("friday"))
        return
    message = make_user_message("What is the capital of France?")
    yield SmokeTest("text", [message], make_text_check("paris"))
    if "image" in handler.modalities:
        for color, other_color in (("red", "blue"), ("blue", "red")):
            message = make_user_message(draw_circle(color), "What color is the circle?")
            yield SmokeTest(f"{color} circle", [message], make_text_check(color, other_color))
        message = make_user_message(draw_text("STOP"), "What word is written?")
        yield SmokeTest("reading", [message], make_text_check("stop"))
    if "document" in handler.modalities:
        document = {"type": "document", "document": "Cats purr, chase mice and sleep all day."}
        message = make_user_message(document, "What animal is this about?")
        yield SmokeTest("document", [message], make_text_check("cats?"))
    yield from handler.get_smoke_tests()


def make_text_check(expected: str, forbidden: str | None = None) -> Callable[[Completion], bool]:
    """Return a check that the regex `expected` matches a whole word and `forbidden` does not."""

    def check_text(completion: Completion) -> bool:
        def contains_word(pattern: str) -> bool:
            return bool(re.search(rf"\b{pattern}\b", completion["generated_text"], re.IGNORECASE))

        return contains_word(expected) and not (forbidden and contains_word(forbidden))

    return check_text


def draw_circle(color: str) -> Image.Image:
    image = Image.new("RGB", IMAGE_SIZE, "white")
    ImageDraw.Draw(image).ellipse((180, 60, 460, 340), color)
    return image


def draw_text(text: str) -> Image.Image:
    image = Image.new("RGB", IMAGE_SIZE, "white")
    ImageDraw.Draw(image).text((320, 200), text, "black", ImageFont.load_default(140), "mm")
    return image
