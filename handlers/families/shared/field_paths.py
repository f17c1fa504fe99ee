"""Field paths of media in a request that was converted from a family-specific body."""

from collections.abc import Iterable
from dataclasses import replace

from handlers.request import Request


def rename_sources(request: Request, field_paths: Iterable[str]) -> Request:
    """Assign `field_paths` to the media sources in order, so errors cite the original body."""
    remaining_paths = iter(field_paths)
    return request.map_sources(lambda source: replace(source, field=next(remaining_paths)))
