import os

import pytest

from pullback._base import machine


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
    assert (machine.cores(), machine.host_cores()) == (cores, 4)
