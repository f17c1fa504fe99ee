"""A cache of compiled constraints that is bounded by bytes, and counted while they are in use."""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from cachetools import LRUCache

from handlers.engine.types import ConstraintMatcher
from handlers.memory_budget import MemoryBudget
from handlers.processing.constraints.tokens import TokenIds
from handlers.processing.output_parser import OutputParser
from handlers.request_scope import RequestScope
from handlers.settings import MIB

MAX_CACHE_BYTES = 256 * MIB
MAX_CACHE_FRACTION = 1 / 16  # of the memory budget's capacity


@dataclass(frozen=True)
class Constraint:
    matcher: ConstraintMatcher | None = None
    choices: tuple[TokenIds, ...] = ()  # without the stop token
    create_parser: Callable[[], OutputParser] | None = None  # None selects the family's parser
    num_bytes: int = 0  # estimated size
    num_sequence_bytes: int = 0  # estimated size of one sequence's copy of `matcher`


@dataclass(eq=False)
class _Lease:
    """Referenced by each request that uses `constraint`. Together they hold one reservation."""

    constraint: Constraint


class ConstraintCache:
    """Thread-safe. Two requests that miss at the same time both compile."""

    def __init__(self, budget: MemoryBudget) -> None:
        max_bytes = min(MAX_CACHE_BYTES, budget.capacity_bytes * MAX_CACHE_FRACTION)
        self._lru: LRUCache[Hashable, Constraint] = LRUCache(
            max_bytes, getsizeof=lambda constraint: constraint.num_bytes
        )
        self._leases: WeakValueDictionary[Hashable, _Lease] = WeakValueDictionary()
        self._lock = threading.Lock()

    def get_or_compile(
        self,
        key: Hashable,
        compile_constraint: Callable[[], Constraint],
        compile_bytes: int,
        scope: RequestScope,
        field: str,
    ) -> Constraint:
        """`compile_bytes` is the peak memory of `compile_constraint`, including its result."""
        with self._lock:
            constraint, lease = self._lru.get(key), self._leases.get(key)
        if lease is None:
            with scope.reserve(
                constraint.num_bytes if constraint else compile_bytes, field
            ) as reservation:
                lease = _Lease(constraint := constraint or compile_constraint())
                reservation.resize(constraint.num_bytes)
                reservation.transfer_to(lease)
            with self._lock:
                lease = self._leases.setdefault(key, lease)
                if constraint.num_bytes <= self._lru.maxsize:
                    self._lru[key] = lease.constraint
        scope.keep_alive(lease)
        return lease.constraint
