import os

import pytest

from pullback._base.system import machine

pytestmark = pytest.mark.linux


@pytest.mark.parametrize(
    ("allowed", "quota", "cores"),
    [
        (range(8), "max", 4),
        ({0, 4}, "max", 1),
        ({0, 1, 5}, "max", 2),
        (range(8), "250", 3),
        ({8, 9}, "max", 2),
    ],
)
def test_the_threads_of_one_core_count_once(tmp_path, monkeypatch, allowed, quota, cores):
    for number in range(8):
        (folder := tmp_path / f"cpu{number}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(f"{number % 4},{number % 4 + 4}\n")
    (tmp_path / "cpu.max").write_text(f"{quota} 100\n")
    for name in ("_PROCESSORS", "_CGROUP"):
        monkeypatch.setattr(machine, name, tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert (machine.cores(), machine.host_cores()) == (cores, 4 if quota == "max" else 3)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/job/step", {"job/cpu.max": "200 100", "job/step/cpu.max": "max 100"}),
        ("0::/job/step", {"cpu.max": "600 100", "job/step/cpu.max": "150 100"}),
        (
            "4:cpu,cpuacct:/job",
            {"cpu/job/cpu.cfs_quota_us": "200", "cpu/job/cpu.cfs_period_us": "100"},
        ),
    ],
)
def test_a_nested_cgroups_limits_count(tmp_path, monkeypatch, own, files):
    files |= {"own": f"{own}\n9:memory:/job", "memory/job/memory.limit_in_bytes": "4096"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    for name in ("_PROCESSORS", "_CGROUP"):
        monkeypatch.setattr(machine, name, tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert (machine.cores(), machine.memory.__wrapped__()) == (2, 4096)
