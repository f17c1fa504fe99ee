"""Discovers the family modules of this package."""

import pkgutil
from importlib import import_module
from pathlib import Path

_MODULE_NAMES = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
FAMILIES = sorted(_MODULE_NAMES - {"common", "registry"})


def get_tiny_module(family):
    return import_module(f"{__package__}.{family}")
