"""Machine code lives as long as its programs, and the cache on disk has a size."""

import ctypes
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pullback._backends.cpu import machine_code
from pullback._backends.cpu.machine_code import load
from pullback._backends.cpu.target import host


@pytest.fixture(autouse=True)
def kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def returning(number):
    """A function with a constant in memory, as most kernels have."""
    return f"define double @ENTRY_POINT() nounwind {{ ret double {number}.5 }}"


def call(function):
    return int(ctypes.CFUNCTYPE(ctypes.c_double)(function.address)())


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


def test_a_kernel_is_shared_and_lives_until_its_last_user_goes():
    first = load(map(returning, [1, 2]), host())
    second = load(map(returning, [2, 3]), host())
    assert first[returning(2)] == second[returning(2)]
    library = weakref.ref(first[returning(1)].library)
    del first
    load([returning(4)], host())
    assert [call(second[returning(n)]) for n in (2, 3)] == [2, 3]
    del second
    assert library() is None


@pytest.mark.linux
def test_mappings_grow_neither_with_dead_programs_nor_with_the_kernels_of_one():
    load([returning(0)], host())
    gc.collect()
    before = mappings()
    for number in range(60):
        assert call(*load([returning(number)], host()).values()) == number
    functions = load(map(returning, range(60)), host())
    assert mappings() < before + 20
    assert [call(functions[returning(n)]) for n in range(60)] == list(range(60))


def test_threads_load_and_free_at_once():
    def check(number):
        functions = load(map(returning, [number % 5, number % 3]), host())
        return call(functions[returning(number % 5)]) == number % 5

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(check, range(200)))


def test_the_disk_keeps_the_kernels_that_were_used_last(kernels, monkeypatch):
    def used(*numbers):
        load(map(returning, numbers), host())
        return {kernels / machine_code.name_of(returning(n), host()) for n in numbers}

    monkeypatch.setattr(machine_code, "_MOST_CACHED_BYTES", 4 * 4096)
    used(1, 2, 3, 4)
    (notes := kernels / "notes.txt").write_text("not ours")
    for path in kernels.iterdir():
        os.utime(path, (1, 1))
    assert used(2, 3) | used(5, 6) | {notes} == set(kernels.iterdir())
