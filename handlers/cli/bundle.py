"""`handlers bundle`: write the files that Inference Endpoints needs into a model repository."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from handlers.cli.console import CommandError, console
from handlers.cli.options import SettingsOption, build_endpoint_settings, build_endpoint_variables
from handlers.cli.preflight import print_skipped_checks, validate_checkpoint
from handlers.settings import Settings

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
BUNDLED_SUFFIXES = {".py", ".html", ".css", ".js"}
MANIFEST_PATH = "handlers/bundle.json"  # Maps each bundled file's path to its Git blob id.
# 0.51 requires torch 2.6, so pip would replace torch 2.5.1 in the oldest container.
QUANTIZATION_REQUIREMENT = "bitsandbytes>=0.50,<0.51"
DEFAULTS_HEADER = """
# The default settings of this bundle. The endpoint's variables override them.
import os

"""

ForceOption = Annotated[
    bool, typer.Option("--force", help="Overwrite files that are modified or not from a bundle.")
]


@dataclass(frozen=True)
class FileChanges:
    writes: dict[str, bytes]
    deletions: list[str]


def create_bundle(
    output_directory: Annotated[
        Path,
        typer.Argument(
            metavar="DIRECTORY", file_okay=False, help="For example, a clone of a model repository."
        ),
    ],
    model: Annotated[
        str | None,
        typer.Option(help="The Hub id or directory to serve, if the weights are not in DIRECTORY."),
    ] = None,
    assignments: SettingsOption = None,
    force: ForceOption = False,
) -> None:
    """Write handler.py, handlers/ and requirements.txt into a directory."""
    variables = build_endpoint_variables(assignments)
    settings = build_endpoint_settings(assignments)
    output_directory = output_directory.resolve()
    is_source_root = (output_directory / "handlers").resolve() == PACKAGE_DIRECTORY
    if is_source_root or output_directory.is_relative_to(PACKAGE_DIRECTORY):
        raise CommandError(
            f"{output_directory} contains this program's source; use another directory"
        )
    if model and Path(model).is_dir():
        model = None if Path(model).resolve() == output_directory else str(Path(model).resolve())
    if model:
        variables["HANDLERS_MODEL"] = model
    family, has_model = _inspect_model(model or output_directory, settings)
    files = collect_bundle_files(family, variables, quantized=settings.load_bits < 16)
    _write_bundle(output_directory, files, force)

    scope = f"the {family} family" if family else "every family"
    console.print(
        f"Wrote {len(files)} files to {output_directory}, with the requirements of {scope}."
    )
    if not has_model:
        console.print(
            "The directory contains no weights, so no model was checked; "
            "set HANDLERS_MODEL on the endpoint."
        )
    console.print(
        "Set TRUST_REMOTE_CODE=true on the endpoint, or hf-serve will not load handler.py."
    )


def collect_bundle_files(
    family: str | None, variables: Mapping[str, str] | None = None, *, quantized: bool = False
) -> dict[str, bytes]:
    """Return the contents of each bundled file by relative path.

    handler.py sets `variables` as defaults in its environment.
    """
    entry_point = (PACKAGE_DIRECTORY.parent / "handler.py").read_bytes()
    if variables:
        lines = (
            f"os.environ.setdefault({name!r}, {value!r})\n" for name, value in variables.items()
        )
        entry_point += (DEFAULTS_HEADER + "".join(lines)).encode()
    requirements = build_requirements(family, quantized=quantized)
    files = {"handler.py": entry_point, "requirements.txt": requirements.encode()}
    for path in sorted(PACKAGE_DIRECTORY.rglob("*")):
        if path.suffix in BUNDLED_SUFFIXES and not path.is_relative_to(PACKAGE_DIRECTORY / "cli"):
            files[path.relative_to(PACKAGE_DIRECTORY.parent).as_posix()] = path.read_bytes()
    return files


def build_requirements(family: str | None, *, quantized: bool = False) -> str:
    """Return requirements.txt without the packages that only other families need.

    `family=None` keeps all of them. `quantized` adds the package that `load_bits` needs.
    """
    from handlers.families import FAMILIES

    packages = {entry.name: set(entry.requirements) for entry in FAMILIES}
    excluded = set().union(*packages.values()) - packages[family] if family else set()
    wheel_path = PACKAGE_DIRECTORY / "requirements.txt"
    path = wheel_path if wheel_path.exists() else PACKAGE_DIRECTORY.parent / "requirements.txt"
    lines = path.read_text("utf-8").splitlines(keepends=True)
    if quantized:
        lines.append(f"\n{QUANTIZATION_REQUIREMENT}\n")
    return "".join(line for line in lines if re.split(r"[^\w.-]", line)[0] not in excluded)


def plan_changes(
    files: Mapping[str, bytes], existing_digests: Mapping[str, str], manifest: bytes, force: bool
) -> FileChanges:
    """Compute the writes and deletions that update a directory or repository to `files`.

    A file is managed if its digest matches `manifest`, which is empty for a first bundle.
    Overwriting any other file requires `force`, as does deleting the `__init__.py` of an
    unmanaged package that would shadow a bundled module.
    """
    try:
        manifest_digests = dict(json.loads(manifest))
    except (ValueError, TypeError):
        manifest_digests = {}  # Without a valid manifest, no file is managed.
    expected_digests = {path: compute_blob_id(data) for path, data in files.items()}
    managed = {
        path for path, digest in existing_digests.items() if manifest_digests.get(path) == digest
    }
    changed = [path for path in files if existing_digests.get(path) != expected_digests[path]]
    conflicts = [path for path in changed if path in existing_digests and path not in managed]
    package_inits = {
        f"{path.removesuffix('.py')}/__init__.py"
        for path in files
        if path.startswith("handlers/") and path.endswith(".py")
    }
    shadowing_inits = (package_inits & existing_digests.keys()) - managed - files.keys()
    conflicts += sorted(shadowing_inits)
    if MANIFEST_PATH in existing_digests and not manifest_digests:
        conflicts.append(MANIFEST_PATH)
    if conflicts and not force:
        raise CommandError(
            f"{', '.join(conflicts)}: already exists, and is modified or not from a bundle; "
            "move it, or pass --force to overwrite it"
        )
    writes = {path: files[path] for path in changed}
    writes[MANIFEST_PATH] = json.dumps(expected_digests, indent=2).encode() + b"\n"
    return FileChanges(writes, sorted((managed - files.keys()) | shadowing_inits))


def compute_blob_id(data: bytes) -> str:
    """Compute the Git blob id, which the Hub reports for a file without a download."""
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()


def _inspect_model(source: str | Path, settings: Settings) -> tuple[str | None, bool]:
    """Validate the model at `source`. Return its family, and whether there is a model to serve.

    A `Path` is the output directory, which may have no model, or only its config.json.
    """
    from handlers.checkpoint import Checkpoint
    from handlers.checkpoint.lora import is_adapter
    from handlers.families import detect_family

    if isinstance(source, Path) and not source.is_dir():
        return None, False
    checkpoint = Checkpoint(source, settings.revision)
    if isinstance(source, Path) and not (is_adapter(checkpoint) or checkpoint.has_weights()):
        return detect_family(checkpoint).name if checkpoint.has_file("config.json") else None, False
    try:
        print_skipped_checks(validate_checkpoint(source, settings))
    except ModuleNotFoundError as error:  # The endpoint has the package; writing files needs none.
        console.print(f"Not checked: the model: {error.name} is not installed", style="yellow")
    return detect_family(checkpoint).name, True


def _write_bundle(output_directory: Path, files: Mapping[str, bytes], force: bool) -> None:
    paths = {*(output_directory / name for name in files), *output_directory.glob("handlers/**/*")}
    existing_files = {
        path.relative_to(output_directory).as_posix(): path.read_bytes()
        for path in paths
        if path.is_file()
    }
    existing_digests = {name: compute_blob_id(data) for name, data in existing_files.items()}
    changes = plan_changes(files, existing_digests, existing_files.get(MANIFEST_PATH, b""), force)
    for name in changes.deletions:
        _delete_file(output_directory, name)
    for name, data in changes.writes.items():
        path = output_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # Replace a symlink instead of writing to its target.
        path.write_bytes(data)


def _delete_file(output_directory: Path, name: str) -> None:
    """Delete a file, its cached bytecode, and the directories that become empty."""
    path = output_directory / name
    path.unlink()
    cache_directory = path.parent / "__pycache__"
    for bytecode_path in cache_directory.glob(f"{path.stem}.*.pyc"):
        bytecode_path.unlink()
    # An empty directory would remain importable as a namespace package.
    parents = [output_directory / parent for parent in Path(name).parents[:-1]]
    for directory in (cache_directory, *parents):
        with suppress(OSError):  # The directory is missing or not empty.
            directory.rmdir()
