"""`handlers run`: send one prompt and stream the completion to the terminal."""

import base64
import json
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from handlers.cli.console import CommandError, console
from handlers.cli.options import (
    ModelArgument,
    SettingsOption,
    load_handler,
    parse_json_or_text,
    split_assignments,
)

JsonObject = dict[str, Any]
STRUCTURED_FIELDS = ("boxes", "points", "actions", "robot_action", "scores")


def _make_media_option(modality: str) -> Any:
    return typer.Option(metavar="FILE_OR_URL", help=f"An input {modality}. Repeatable.")


def run_prompt(
    model: ModelArgument,
    prompt: Annotated[str, typer.Argument(help="The prompt text.", show_default=False)],
    image: Annotated[list[str] | None, _make_media_option("image")] = None,
    video: Annotated[list[str] | None, _make_media_option("video")] = None,
    audio: Annotated[list[str] | None, _make_media_option("audio clip")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Complete the prompt without a chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The maximum number of tokens to generate.")
    ] = None,
    parameter_assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--parameter",
            "-p",
            metavar="NAME=VALUE",
            help="A request parameter, such as temperature=0.7, as JSON or text. Repeatable.",
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the JSON response instead of streaming.")
    ] = False,
    annotated_path: Annotated[
        Path | None,
        typer.Option(
            "--draw", dir_okay=False, help="Save the last image with the boxes and points drawn."
        ),
    ] = None,
    assignments: SettingsOption = None,
) -> None:
    """Generate a completion for one prompt."""
    from handlers.cli import drawing

    media_locations = {"image": image, "video": video, "audio": audio}
    media_urls = {
        modality: [_to_media_url(location) for location in locations or ()]
        for modality, locations in media_locations.items()
    }
    is_text_only = not (system or any(media_urls.values()))
    if raw and not is_text_only:
        raise CommandError("--raw cannot be combined with --image, --video, --audio or --system")
    if annotated_path:
        if not image:
            raise CommandError("--draw requires an input image; add --image")
        drawing.validate_output_path(annotated_path)
    raw_parameters = split_assignments(parameter_assignments, "--parameter")
    parameters = {name: parse_json_or_text(value) for name, value in raw_parameters.items()}
    if max_new_tokens is not None:
        parameters["max_new_tokens"] = max_new_tokens

    with closing(load_handler(model, assignments)) as handler:
        if is_text_only and not (handler.tokenizer.has_template or handler.modalities):
            raw = True  # A base model has no chat format.
        inputs = prompt if raw else _build_messages(prompt, system, media_urls)
        body = {"inputs": inputs, "parameters": parameters}
        if as_json:
            response = handler(body)
            print(json.dumps(response, indent=2, ensure_ascii=False))
            completion = response[0] if isinstance(response, list) else response
        else:
            completion = _print_stream(handler.stream(body))
        if annotated_path:
            image_url = media_urls["image"][-1]
            drawing.save_annotated_image(image_url, completion, annotated_path, handler.settings)


def _to_media_url(location: str) -> str:
    """Return a URL unchanged, and encode a file as a data URL: handlers never open local paths."""
    if location.startswith(("http://", "https://", "data:")):
        return location
    data = Path(location).expanduser().read_bytes()
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def _build_messages(
    prompt: str, system: str | None, media_urls: dict[str, list[str]]
) -> list[JsonObject]:
    media_parts = [
        {"type": f"{modality}_url", f"{modality}_url": {"url": url}}
        for modality, urls in media_urls.items()
        for url in urls
    ]
    user_message = {"role": "user", "content": [*media_parts, {"type": "text", "text": prompt}]}
    return [{"role": "system", "content": system}, user_message] if system else [user_message]


def _print_stream(events: Iterable[JsonObject]) -> JsonObject:
    """Print each delta, and return the final event, which contains the whole completion."""
    event: JsonObject = {}
    in_reasoning = False
    for event in events:
        if reasoning := event.get("reasoning_delta"):
            console.print(reasoning, style="dim", end="")
            in_reasoning = True
        if text := event["token"]["text"]:
            if in_reasoning:
                console.print()
                in_reasoning = False
            print(text, end="", flush=True)
    print()
    for field in STRUCTURED_FIELDS:
        if event.get(field):
            print(f"{field}: {json.dumps(event[field], ensure_ascii=False)}")
    return event
