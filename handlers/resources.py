"""The memory and CPU limits of this process, from its cgroups (v1 and v2) and the machine."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

PROC_DIRECTORY = Path("/proc/self")
# For cgroup v2 and v1: the limit file, the usage file, and the reclaimable part in `memory.stat`.
MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def get_memory_limit() -> int:
    """Return the bytes that this process may use: the lowest cgroup limit, or the machine's."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _iter_memory_usage())])


def get_available_memory() -> int:
    """Return the bytes that can still be allocated. The page cache counts as available."""
    unused = (max(limit - usage, 0) for limit, usage in _iter_memory_usage())
    return min([psutil.virtual_memory().available, *unused])


def get_untouched_memory() -> int:
    """Return the bytes that this process has allocated but not yet written. 0 except on Linux."""
    info = psutil.Process().memory_info()
    return max(info.data - (info.rss - info.shared), 0) if psutil.LINUX else 0


def get_cpu_limit() -> int:
    """Return the number of usable CPUs: the affinity mask, or a lower cgroup quota rounded up."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for directory in _iter_cgroup_directories("cpu"):
        values = _read_words(directory / "cpu.max") or [
            *_read_words(directory / "cpu.cfs_quota_us"),
            *_read_words(directory / "cpu.cfs_period_us"),
        ]
        if len(values) == 2 and values[0].isdigit():  # no quota is "max" or "-1"
            limits.append(math.ceil(int(values[0]) / int(values[1])))
    return max(min(limits), 1)


def _iter_memory_usage() -> Iterator[tuple[int, int]]:
    """Yield (limit, unreclaimable usage) in bytes for each cgroup that has a memory limit."""
    for directory in _iter_cgroup_directories("memory"):
        for limit_name, usage_name, cache_keys in MEMORY_FILES:
            limit = "".join(_read_words(directory / limit_name))
            if limit.isdigit():
                words = _read_words(directory / "memory.stat")
                stats = dict(zip(words[::2], words[1::2], strict=False))
                usage = int("".join(_read_words(directory / usage_name)) or 0)
                cache_bytes = sum(int(stats.get(key, 0)) for key in cache_keys)
                yield int(limit), max(usage - cache_bytes, 0)


def _iter_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the cgroup of this process for `controller`, and each visible ancestor."""
    paths = {}  # by file system type
    for line in _read_text(PROC_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read_text(PROC_DIRECTORY / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point, file_system, options = fields[3], fields[4], fields[-3], fields[-1]
        has_controller = file_system == "cgroup2" or controller in options.split(",")
        if file_system in paths and has_controller:
            # A container may mount only its own subtree of the hierarchy.
            own_path = paths[file_system]
            parts = own_path.relative_to(root).parts if own_path.is_relative_to(root) else ()
            yield from (Path(mount_point, *parts[:depth]) for depth in range(len(parts) + 1))


def _read_words(path: Path) -> list[str]:
    return _read_text(path).split()


def _read_text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
