"""Options shared by several commands, and model loading from those options."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ValidationError
from pydantic_core import from_json
from pydantic_settings import SettingsError

from handlers.cli.console import CommandError, console
from handlers.settings import Settings

if TYPE_CHECKING:
    from handlers.base import BaseHandler

ModelArgument = Annotated[
    str, typer.Argument(help="A Hub id or a checkpoint directory.", show_default=False)
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", "-s", metavar="NAME=VALUE", help="A setting, such as dtype=float32. Repeatable."
    ),
]


def split_assignments(assignments: list[str] | None, option_name: str) -> dict[str, str]:
    if not all("=" in assignment for assignment in assignments or ()):
        raise CommandError(f"{option_name}: expected NAME=VALUE")
    pairs = (assignment.split("=", 1) for assignment in assignments or ())
    return {name.replace("-", "_"): value for name, value in pairs}


def parse_json_or_text(value: str) -> Any:
    """Parse `value` as JSON, or return it unchanged if it is not valid JSON."""
    try:
        return from_json(value)
    except ValueError:
        return value


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Convert `--set` options to `Settings` keyword arguments, and validate them."""
    overrides: dict[str, Any] = split_assignments(assignments, "--set")
    if "default_parameters" in overrides:
        overrides["default_parameters"] = parse_json_or_text(overrides["default_parameters"])
    if unknown_names := sorted(overrides.keys() - Settings.model_fields.keys()):
        raise CommandError(
            f"--set: unknown setting {unknown_names[0]!r}; "
            f"expected one of {', '.join(Settings.model_fields)}"
        )
    try:
        Settings(**overrides)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise CommandError(f"setting {first_error['loc'][0]}: {first_error['msg']}") from None
    except SettingsError as error:
        raise CommandError(f"a HANDLERS_ environment variable is not valid JSON: {error}") from None
    return overrides


def build_endpoint_settings(assignments: list[str] | None) -> Settings:
    """Apply `--set` to the defaults. Local HANDLERS_ variables do not reach the endpoint."""
    overrides = parse_settings(assignments)
    values: dict[str, Any] = Settings(**overrides).model_dump(include=set(overrides))
    return Settings.model_construct(**values)


def build_endpoint_variables(assignments: list[str] | None) -> dict[str, str]:
    """Convert `--set` options to environment variables, which are stored as plain text."""
    overrides = split_assignments(assignments, "--set")
    if "api_key" in overrides:
        raise CommandError(
            "--set: api_key is a secret; export HANDLERS_API_KEY and pass "
            "`--secret HANDLERS_API_KEY` to deploy, or add the secret in the endpoint's settings"
        )
    if "model" in overrides:
        raise CommandError(
            "--set: pass the model as deploy's first argument or bundle's --model, not as a setting"
        )
    return {f"HANDLERS_{name.upper()}": value for name, value in overrides.items()}


def load_handler(model: str, assignments: list[str] | None) -> "BaseHandler":
    """Validate the settings, then load `model`, which takes precedence over HANDLERS_MODEL."""
    overrides = parse_settings(assignments) | {"model": model}
    console.print(f"Loading {model}", style="dim")
    from handlers.families import EndpointHandler

    return EndpointHandler(model, **overrides)
