"""Check that no requirements.txt from `bundle` or `deploy` replaces a package of a host stack.

    python .ci/check_requirements.py HOST_PYTHON [PIP_OPTION ...]

Run it in the development environment. HOST_PYTHON is the interpreter of an environment that
contains only a stack from .ci/stacks. Nothing is installed.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from handlers.cli.bundle import build_requirements
from handlers.families import FAMILIES


def collect_requirements() -> dict[str, list[str]]:
    """Map each distinct requirements.txt to the configurations that produce it."""
    configurations = defaultdict(list)
    for family in (None, *(entry.name for entry in FAMILIES)):
        for quantized in (False, True):
            label = (family or "all families") + (" with load_bits" if quantized else "")
            configurations[build_requirements(family, quantized=quantized)].append(label)
    return configurations


def run_pip(host_python: str, *arguments: str) -> str:
    command = [host_python, "-m", "pip", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout


def find_replaced_packages(
    host_python: str, requirements: str, pip_options: Sequence[str]
) -> list[str]:
    """Describe each installed package that `pip install` would upgrade or downgrade.

    pip gets no constraints, because the platform gives it none.
    """
    installed_versions = {
        canonicalize_name(package["name"]): package["version"]
        for package in json.loads(run_pip(host_python, "list", "--format=json"))
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "requirements.txt")
        path.write_text(requirements, "utf-8")
        options = ["--dry-run", "--quiet", "--report", "-", *pip_options]
        report = json.loads(run_pip(host_python, "install", *options, "-r", str(path)))
    new_versions = {
        canonicalize_name(package["metadata"]["name"]): package["metadata"]["version"]
        for package in report["install"]
    }
    return [
        f"{name} {installed_versions[name]} -> {new_versions[name]}"
        for name in sorted(new_versions.keys() & installed_versions.keys())
    ]


def check_requirements(
    host_python: str, configurations: dict[str, list[str]], pip_options: Sequence[str]
) -> bool:
    """Print the result for each requirements.txt. Return True if none replaces a package."""
    passed = True
    for requirements, labels in configurations.items():
        if replaced := find_replaced_packages(host_python, requirements, pip_options):
            print(f"FAIL  {', '.join(labels)}: {', '.join(replaced)}", flush=True)
            passed = False
        else:
            print(f"pass  {', '.join(labels)}", flush=True)
    return passed


if __name__ == "__main__":
    sys.exit(0 if check_requirements(sys.argv[1], collect_requirements(), sys.argv[2:]) else 1)
