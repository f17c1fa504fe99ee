"""What the sequence groups of one client request share. Scheduling is fair between requests."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass, field

from handlers.engine.sequence import Sequence

_request_ids = itertools.count()


@dataclass(eq=False)
class RequestState:
    id: int = field(default_factory=lambda: next(_request_ids))  # in arrival order
    waiting: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    num_running: int = 0
    # The sorted order of each `GenerationParams.choices` tuple, by the tuple's `id`.
    choice_orders: dict[int, list[int]] = field(default_factory=dict)
