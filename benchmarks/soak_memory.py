"""Enforces a memory limit on a server process, with a child cgroup or a watchdog thread."""

import os
import shlex
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.servers import SERVE_COMMAND, Server, launch_server
from handlers.memory_budget import BUDGET_FRACTION

CGROUP_ROOT = Path("/sys/fs/cgroup")
WATCHDOG_INTERVAL_S = 0.02


@contextmanager
def launch_limited_server(
    settings: Mapping[str, Any], limit_bytes: int, *, use_cgroup: bool, **launch_options: Any
) -> Iterator[tuple[Server, str]]:
    """Yield a server that is killed above `limit_bytes`, and the name of the mechanism.

    In a cgroup the server must detect its limit. Under the watchdog it is told its memory budget.
    """
    with ExitStack() as stack:
        command, mechanism = SERVE_COMMAND, "watchdog"
        if use_cgroup:
            with suppress(OSError):
                procs_path = stack.enter_context(_create_cgroup(limit_bytes)) / "cgroup.procs"
                script = 'echo $$ > "$0" && exec "$@"'
                command = f"{shlex.join(['sh', '-c', script, str(procs_path)])} {command}"
                mechanism = "cgroup"
        if mechanism == "watchdog":
            settings = {**settings, "memory_budget_bytes": int(BUDGET_FRACTION * limit_bytes)}
        server = stack.enter_context(launch_server(command, settings, **launch_options))
        if mechanism == "watchdog":
            stack.enter_context(_run_watchdog(server.process, limit_bytes))
        yield server, mechanism


def is_process_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def reset_peak_rss(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def read_peak_rss_bytes(pid: int) -> int:
    """Return the peak resident memory since `reset_peak_rss`, or 0 if the process has exited."""
    with suppress(OSError, IndexError):
        return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
    return 0


@contextmanager
def _create_cgroup(limit_bytes: int) -> Iterator[Path]:
    """Create a child of this process's memory cgroup, so that the parent's limits still apply.

    Raises `OSError` if that is not permitted, or if the child has no memory controller.
    """
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = {name: path.lstrip("/") for _, name, path in (line.split(":", 2) for line in lines)}
    if "memory" in paths:  # cgroup v1
        parent, limit_file = CGROUP_ROOT / "memory" / paths["memory"], "memory.limit_in_bytes"
        swap_file, swap_limit_bytes = "memory.memsw.limit_in_bytes", limit_bytes
    else:
        parent, limit_file = CGROUP_ROOT / paths.get("", ""), "memory.max"
        swap_file, swap_limit_bytes = "memory.swap.max", 0
    directory = parent / f"handlers-soak-{os.getpid()}"
    directory.mkdir()
    try:
        with (directory / limit_file).open("r+") as file:  # "r+" never creates a regular file
            file.write(str(limit_bytes))
        if (directory / swap_file).exists():
            (directory / swap_file).write_text(str(swap_limit_bytes))
        yield directory
    finally:
        directory.rmdir()


@contextmanager
def _run_watchdog(process: psutil.Process, limit_bytes: int) -> Iterator[None]:
    stop_event = threading.Event()

    def enforce_limit() -> None:
        with suppress(psutil.NoSuchProcess):
            while not stop_event.wait(WATCHDOG_INTERVAL_S):
                if process.memory_info().rss > limit_bytes:
                    process.kill()

    thread = threading.Thread(target=enforce_limit)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
