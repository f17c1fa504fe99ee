"""Limits from mock cgroup hierarchies."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from handlers import resources
from handlers.memory_budget import create_memory_budget
from handlers.settings import Settings

GIB = 2**30


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROC_DIRECTORY", tmp_path)
    memory = SimpleNamespace(total=64 * GIB, available=48 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)

    def write_files(cgroup, mounts, files):
        mountinfo = "\n".join(
            f"1 0 0:1 {root} {tmp_path / directory} rw shared:1 - {file_system} none {options}"
            for root, directory, file_system, options in mounts
        )
        for name, value in (files | {"cgroup": cgroup, "mountinfo": mountinfo}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    return write_files


def get_limits():
    return resources.get_memory_limit(), resources.get_available_memory(), resources.get_cpu_limit()


def test_machine_limits_apply_without_cgroups(mock_cgroups):
    assert get_limits() == (64 * GIB, 48 * GIB, 16)


def test_v2_uses_the_lowest_limit_of_nested_cgroups(mock_cgroups):
    files = {
        "v2/pod/memory.max": 8 * GIB,
        "v2/pod/memory.current": 5 * GIB,
        "v2/pod/memory.stat": f"anon {3 * GIB}\ninactive_file {GIB}\nactive_file {GIB}",
        "v2/pod/cpu.max": "max 100000",
        "v2/pod/app/memory.max": "max",
        "v2/pod/app/cpu.max": "250000 100000",
    }
    mock_cgroups("0::/pod/app", [("/", "v2", "cgroup2", "rw")], files)
    assert get_limits() == (8 * GIB, 5 * GIB, 3)


def test_v1_reads_a_mounted_subtree(mock_cgroups):
    files = {
        "memory/memory.limit_in_bytes": 2**63 - 4096,
        "memory/app/memory.limit_in_bytes": 4 * GIB,
        "memory/app/memory.usage_in_bytes": 2 * GIB,
        "memory/app/memory.stat": f"total_inactive_file {GIB}",
        "cpu/cpu.cfs_quota_us": 50_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "cpu/app/cpu.cfs_quota_us": -1,
        "cpu/app/cpu.cfs_period_us": 100_000,
    }
    mounts = [("/pod", "memory", "cgroup", "rw,memory"), ("/pod", "cpu", "cgroup", "cpu,cpuacct")]
    mock_cgroups("2:memory:/pod/app\n1:cpu,cpuacct:/pod/app", mounts, files)
    assert get_limits() == (4 * GIB, 3 * GIB, 1)


def test_budget_follows_the_limit_unless_it_is_set(mock_cgroups):
    resident_bytes = psutil.Process().memory_info().rss
    mock_cgroups(
        "0::/", [("/", "v2", "cgroup2", "rw")], {"v2/memory.max": resident_bytes + 4 * GIB}
    )
    assert GIB < create_memory_budget(Settings()).capacity_bytes < 2 * GIB
    assert create_memory_budget(Settings(), kv_cache_bytes=3 * GIB).capacity_bytes < GIB
    assert create_memory_budget(Settings(memory_budget_bytes=123)).capacity_bytes == 123


@pytest.mark.skipif(not psutil.LINUX, reason="needs the Linux data segment size")
def test_empty_tensor_counts_as_untouched_memory():
    baseline_bytes = resources.get_untouched_memory()
    kv_cache = torch.empty(GIB, dtype=torch.uint8)
    added_bytes = resources.get_untouched_memory() - baseline_bytes
    assert added_bytes == pytest.approx(kv_cache.nbytes, rel=0.05)
