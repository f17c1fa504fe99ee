"""Tests of the wheel, the bundle and the requirements files, run outside the checkout."""

import importlib.metadata
import json
import re
import runpy
import sys
import tomllib
import zipfile

import pytest

from handlers.families import FAMILIES
from tests.subprocesses import ROOT, run_python

# Importing a module that `sys.modules` maps to None raises ImportError.
BLOCK_IMPORTS = "import sys; sys.modules.update(dict.fromkeys({names!r}))\n"
CLI_SCRIPT = (
    BLOCK_IMPORTS.format(names=["torch", "transformers"]) + "from handlers.cli import app; app()"
)
# Load handler.py as hf-serve does: by path, without its directory on sys.path.
HOST_SCRIPT = """
import json, runpy
directory, body = sys.argv[1:]
handler = runpy.run_path(f"{directory}/handler.py")["EndpointHandler"](directory)
assert sys.modules["handlers"].__file__.startswith(directory)
print(json.dumps(handler(json.loads(body))))
handler.close()
"""


def read_package_names(path):
    return {name.replace("-", "_") for name in re.findall(r"(?m)^[\w-]+", path.read_text())}


def read_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in files}


def test_each_dependency_is_declared_once_and_host_packages_are_local_only():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = [
        re.match(r"[\w-]+", line)[0].replace("-", "_")
        for lines in project["optional-dependencies"].values()
        for line in lines
    ]
    deployed, local = (
        read_package_names(ROOT / "requirements.txt"),
        read_package_names(ROOT / "requirements-local.txt"),
    )
    declared = [*deployed, *local, *optional]
    assert len(declared) == len(set(declared))
    assert {"huggingface_hub", "pillow", "starlette", "torch", "transformers"} <= local
    assert "huggingface_inference_toolkit" not in declared


def test_wheel_and_checkout_write_identical_bundles_without_torch(tmp_path):
    pytest.importorskip("hatch_requirements_txt")
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    [wheel] = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")

    for source, name in ((tmp_path / "site", "from_wheel"), (ROOT, "from_checkout")):
        run_python("-c", CLI_SCRIPT, "bundle", tmp_path / name, cwd=source)

    assert read_files(tmp_path / "from_wheel") == read_files(tmp_path / "from_checkout")
    [metadata] = tmp_path.glob("site/*.dist-info/METADATA")
    required = set(re.findall(r"(?m)^Requires-Dist: ([\w-]+)[^;\n]*$", metadata.read_text()))
    assert {"llguidance", "torch", "typer", "uvicorn"} < required


def test_bundle_runs_with_only_its_own_requirements(tmp_path, tiny_checkpoint, tiny_handler):
    pytest.importorskip("typer")
    directory = tmp_path / "repository"
    run_python(
        "-c", CLI_SCRIPT, "bundle", directory, "--model", tiny_checkpoint("text")[0], cwd=ROOT
    )
    omitted = read_package_names(ROOT / "requirements.txt") - read_package_names(
        directory / "requirements.txt"
    )
    assert "av" in omitted
    body = {"inputs": [{"role": "user", "content": "Hi"}], "parameters": {"max_new_tokens": 6}}

    script = BLOCK_IMPORTS.format(names=[*omitted, "httpx", "tenacity", "typer"]) + HOST_SCRIPT
    settings = {"HANDLERS_DTYPE": "float32", "HANDLERS_KV_CACHE_TOKENS": "1024"}
    stdout = run_python("-c", script, directory, json.dumps(body), cwd=tmp_path, **settings)

    assert json.loads(stdout) == tiny_handler("text")(body)


def write_wheel(directory, name, version, dependencies=()):
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    metadata += "".join(f"Requires-Dist: {dependency}\n" for dependency in dependencies)
    with zipfile.ZipFile(directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\n")


@pytest.fixture(scope="module")
def check_script():
    return runpy.run_path(str(ROOT / ".ci/check_requirements.py"))


@pytest.mark.parametrize(("dependency", "expected"), [("Pillow", True), ("Pillow>=999", False)])
def test_host_check_fails_only_if_a_package_is_replaced(
    check_script, tmp_path, capsys, dependency, expected
):
    # Not importorskip: after pip is imported, importing setuptools fails on Python 3.11.
    if not list(importlib.metadata.distributions(name="pip")):
        pytest.skip("requires pip")
    write_wheel(tmp_path, "pillow", "999")
    write_wheel(tmp_path, "image_plugin", "1", [dependency])
    pip_options = ["--no-index", "--find-links", str(tmp_path)]

    passed = check_script["check_requirements"](
        sys.executable, {"image_plugin": ["plugin"]}, pip_options
    )

    assert passed == expected
    pattern = "pass  plugin\n" if expected else r"FAIL  plugin: pillow \S+ -> 999\n"
    assert re.fullmatch(pattern, capsys.readouterr().out)


def test_host_check_covers_every_family_and_the_repository_requirements(check_script):
    configurations = check_script["collect_requirements"]()
    assert configurations[(ROOT / "requirements.txt").read_text()] == ["all families"]
    assert sum(map(len, configurations.values())) == 2 * (len(FAMILIES) + 1)
    for requirements, labels in configurations.items():
        assert all(("bitsandbytes" in requirements) == ("load_bits" in label) for label in labels)
