import compileall
import json
import re
from pathlib import Path

import pytest

from handlers.cli.bundle import MANIFEST_PATH, build_requirements, compute_blob_id
from handlers.families import FAMILIES

ROOT = Path(__file__).parents[2]


def read_package_names(directory):
    return set(re.findall(r"(?m)^[\w-]+", (directory / "requirements.txt").read_text()))


def read_tree(directory):
    """Map each relative path, except bytecode caches, to its contents, or None for a directory."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None
        for path in directory.rglob("*")
        if "__pycache__" not in path.parts
    }


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "magma"}')
    return tmp_path


def test_bundle_contains_only_the_family_requirements(run_cli, repository):
    assert run_cli("bundle", repository).exit_code == 0
    assert read_package_names(ROOT) - read_package_names(repository) == {
        "sentencepiece",
        "soxr",
        "tiktoken",
    }
    assert (repository / "handler.py").read_bytes() == (ROOT / "handler.py").read_bytes()
    assert list(repository.glob("handlers/server/playground/*.html"))
    assert not list(repository.rglob("*.pyc")) and not (repository / "handlers/cli").exists()


@pytest.mark.parametrize("family", [entry.name for entry in FAMILIES])
def test_every_family_keeps_the_shared_requirements(family):
    package_names = set(re.findall(r"(?m)^[\w-]+", build_requirements(family)))
    assert {"cachetools", "llguidance", "pydantic", "setuptools"} <= package_names


def test_bundle_without_model_contains_all_requirements(run_cli, tmp_path):
    assert "HANDLERS_MODEL" in run_cli("bundle", tmp_path / "new").stderr
    assert read_package_names(tmp_path / "new") == read_package_names(ROOT)
    assert {name for family in FAMILIES for name in family.requirements} < read_package_names(ROOT)


def test_unmanaged_and_modified_files_require_force(run_cli, repository):
    (repository / "user.txt").write_text("torch==1.0")
    (repository / "requirements.txt").symlink_to(repository / "user.txt")

    result = run_cli("bundle", repository)
    assert result.exit_code == 1 and "requirements.txt: already exists" in result.stderr
    assert not (repository / "handler.py").exists()
    assert run_cli("bundle", repository, "--force").exit_code == 0
    assert (
        "timm" in read_package_names(repository)
        and (repository / "user.txt").read_text() == "torch==1.0"
    )

    (repository / "handlers/base.py").write_text("edited")
    assert "handlers/base.py: already exists" in run_cli("bundle", repository).stderr
    assert (repository / "handlers/base.py").read_text() == "edited"


def test_update_changes_only_managed_files(run_cli, repository):
    run_cli("bundle", repository)
    manifest = json.loads((repository / MANIFEST_PATH).read_text())
    for name in ("handlers/stale.py", "handlers/base.py", "notes.txt"):
        (repository / name).write_bytes(b"old")
        manifest[name] = compute_blob_id(b"old")
    (repository / MANIFEST_PATH).write_text(json.dumps(manifest))
    (repository / "handlers/custom.py").write_text("custom")

    assert run_cli("bundle", repository).exit_code == 0
    assert not (repository / "handlers/stale.py").exists()
    assert (repository / "handlers/base.py").read_bytes() == (
        ROOT / "handlers/base.py"
    ).read_bytes()
    assert (repository / "handlers/custom.py").exists() and (repository / "notes.txt").exists()


def test_bundle_rejects_its_own_source_directory(run_cli, repository, monkeypatch):
    monkeypatch.setattr("handlers.cli.bundle.PACKAGE_DIRECTORY", repository / "handlers")
    assert "contains this program's source" in run_cli("bundle", repository, "--force").stderr


def test_updated_previous_bundle_equals_new_bundle(run_cli, tmp_path, previous_bundle):
    updated_directory, new_directory = tmp_path / "updated", tmp_path / "new"
    for name, data in previous_bundle.items():
        (updated_directory / name).parent.mkdir(parents=True, exist_ok=True)
        (updated_directory / name).write_bytes(data)
    assert compileall.compile_dir(updated_directory, quiet=1)
    assert (updated_directory / "handlers/pipeline").is_dir()

    assert run_cli("bundle", updated_directory).exit_code == 0
    assert run_cli("bundle", new_directory).exit_code == 0

    assert read_tree(updated_directory) == read_tree(new_directory)
    assert not (updated_directory / "handlers/pipeline").exists()


def test_unmanaged_package_that_shadows_a_module_requires_force(run_cli, repository):
    package_directory = repository / "handlers/errors"
    package_directory.mkdir(parents=True)
    (package_directory / "__init__.py").write_text("edited")

    assert "handlers/errors/__init__.py: already exists" in run_cli("bundle", repository).stderr
    assert (package_directory / "__init__.py").exists()
    assert run_cli("bundle", repository, "--force").exit_code == 0
    assert not package_directory.exists()
