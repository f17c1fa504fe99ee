"""Structural rules of the source tree, checked on its syntax trees without importing it.

Each check takes a module and yields the nodes that violate its rule.
"""

import ast
from dataclasses import dataclass
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE_DIRECTORIES = ("handlers", "benchmarks", "tests")

# Highest first. A module may import its own layer and the layers after it.
LAYERS = (
    "cli",
    "server",
    "families",
    "base",
    "processing",
    "request",
    "engine",
    "worker",
    "models",
    "layers",
    "checkpoint",
    "media",
    "smoke_tests",
    "startup",
    "request_scope",
    "memory_budget",
    "heap_trimmer",
    "resources",
    "settings",
    "errors",
)
COMPOSITION_ROOT = "handlers/__init__.py"  # connects the layers, so it may import and call them
DEVICE_DIRECTORIES = ("handlers/layers/backends/", "handlers/worker/")
DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


@dataclass(frozen=True)
class Module:
    path: str  # relative to the repository root
    tree: ast.Module

    @property
    def name(self):
        return self.path.removesuffix(".py").replace("/", ".")

    def iter_imports(self):
        """Yield (node, absolute name) for each import, including lazy and type-only ones."""
        package = self.name.rpartition(".")[0]
        for node in ast.walk(self.tree):
            match node:
                case ast.Import(names=aliases):
                    yield from ((node, alias.name) for alias in aliases)
                case ast.ImportFrom(module=module, names=aliases, level=level):
                    parent = resolve_name("." * level + (module or ""), package)
                    yield from ((node, f"{parent}.{alias.name}") for alias in aliases)
                case ast.Call(
                    func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    yield node, resolve_name(name, package)


@cache
def parse_modules():
    paths = sorted(path for name in SOURCE_DIRECTORIES for path in (ROOT / name).rglob("*.py"))
    return [
        Module(path.relative_to(ROOT).as_posix(), ast.parse(path.read_bytes())) for path in paths
    ]


def get_layer_index(name):
    """Return the index in `LAYERS` of a dotted name in `handlers`, or -1 for the package root."""
    layer = [*name.split("."), ""][1]
    return LAYERS.index(layer) if layer in LAYERS else -1


def find_upward_imports(module):
    if not module.path.startswith("handlers/") or module.path == COMPOSITION_ROOT:
        return
    for node, name in module.iter_imports():
        is_internal = name.partition(".")[0] == "handlers"
        if is_internal and get_layer_index(name) < get_layer_index(module.name):
            yield node


def find_code_in_package_init(module):
    if not module.path.endswith("/__init__.py") or module.path == COMPOSITION_ROOT:
        return
    for node in module.tree.body:
        match node:
            case ast.Expr(value=ast.Constant(value=str())) | ast.ImportFrom():
                pass
            case ast.Assign(targets=[ast.Name(id="__all__")], value=ast.List()):
                pass
            case _:
                yield node


def find_device_branches(module):
    if not module.path.startswith("handlers/") or module.path.startswith(DEVICE_DIRECTORIES):
        return
    for node, name in module.iter_imports():
        if is_device_module(name):
            yield node
    for node in ast.walk(module.tree):
        match node:
            case ast.Attribute(attr=name) if name in [f"is_{type}" for type in DEVICE_TYPES]:
                yield node
            case ast.Attribute(attr="type", value=owner) if "device" in ast.unparse(owner):
                yield node
            case ast.Attribute() if is_device_module(ast.unparse(node)):
                yield node
            case (
                ast.Compare() | ast.MatchValue() | ast.Call(func=ast.Attribute(attr="startswith"))
            ) if any(map(is_device_literal, ast.walk(node))):
                yield node


def is_device_module(name):
    parts = name.replace("torch.backends.", "torch.").split(".")
    return len(parts) > 1 and parts[0] == "torch" and parts[1] in DEVICE_TYPES


def is_device_literal(node):
    return isinstance(node, ast.Constant) and str(node.value).partition(":")[0] in DEVICE_TYPES


def find_torch_imports_in_engine(module):
    if module.path.startswith("handlers/engine/"):
        yield from (node for node, name in module.iter_imports() if "torch" in name.split("."))


# For each check: (path, source) pairs that violate it.
VIOLATIONS = {
    find_upward_imports: [
        ("handlers/base.py", "from handlers.server.app import App"),
        ("handlers/engine/scheduler.py", "import handlers.request.body"),
        ("handlers/media/item.py", "from handlers import checkpoint"),
        ("handlers/media/item.py", "from handlers import RequestError"),
        ("handlers/layers/linear.py", "from ..models import llama"),
        ("handlers/layers/__init__.py", "from ..models.llama import LlamaMLP"),
        ("handlers/worker/loader.py", "def load():\n    from handlers.engine import Engine"),
        ("handlers/request/body.py", "if TYPE_CHECKING:\n    from handlers.base import Handler"),
        ("handlers/base.py", "importlib.import_module('handlers.families')"),
    ],
    find_code_in_package_init: [
        ("handlers/media/__init__.py", "def load_image(): ..."),
        ("handlers/cli/__init__.py", "app = typer.Typer()"),
        ("benchmarks/__init__.py", "register_models()"),
    ],
    find_device_branches: [
        ("handlers/models/llama.py", "size = 8 if x.is_cuda else 1"),
        ("handlers/engine/engine.py", "size = SIZES[config.device.type]"),
        ("handlers/base.py", "size = 8 if torch.cuda.is_available() else 1"),
        ("handlers/base.py", "size = 8 if torch.backends.mps.is_available() else 1"),
        ("handlers/base.py", "from torch.cuda import is_available"),
        ("handlers/layers/linear.py", "is_host = name in ('cpu', 'meta')"),
        ("handlers/families/text/handler.py", "is_gpu = settings.device.startswith('cuda:')"),
        ("handlers/base.py", "match name:\n    case 'cuda': ..."),
    ],
    find_torch_imports_in_engine: [
        ("handlers/engine/scheduler.py", "import torch"),
        ("handlers/engine/groups/sampling.py", "def sample():\n    from torch.nn import Module"),
        ("handlers/engine/engine.py", "from handlers.worker.sampler import torch"),
    ],
}


def test_every_top_level_module_has_a_layer():
    names = {
        module.name.split(".")[1]
        for module in parse_modules()
        if module.path.startswith("handlers/")
    }
    assert names - {"__init__"} == set(LAYERS)


@pytest.mark.parametrize("check", VIOLATIONS)
def test_source_tree_has_no_violation(check):
    violations = [
        f"{module.path}:{node.lineno}: {ast.unparse(node).splitlines()[0]}"
        for module in parse_modules()
        for node in check(module)
    ]
    assert violations == []


@pytest.mark.parametrize(
    ("check", "path", "source"),
    [(check, *example) for check, examples in VIOLATIONS.items() for example in examples],
)
def test_check_detects_violation(check, path, source):
    assert list(check(Module(path, ast.parse(source))))
