"""Workers that are new interpreters give what forked ones, and no workers at all, give."""

import dataclasses
import importlib
import os
import sqlite3
import subprocess
import sys
import textwrap
import warnings

import numpy as np
import pytest

import pullback as pb
from pullback import data
from pullback._base.system import processes
from pullback.data._workers import hashing, spawned


@pytest.fixture(autouse=True)
def without_fork(monkeypatch):
    monkeypatch.setattr(processes, "FORK_IS_SAFE", False)


def values(loader):
    return [x for batch in loader for x in np.asarray(batch).tolist()]


def in_a_worker(function):
    (batch,) = data.Loader(data.map([0], lambda _: function()), 1, workers=1)
    return batch[0] if isinstance(batch, list) else batch.tolist()[0]


SCRIPT = """
import collections, dataclasses, enum, functools, threading
from random import uniform
import numpy as np
from numpy.random import rand
import pullback as pb
from pullback import data
from pullback._base.system import processes

print("main runs")
processes.FORK_IS_SAFE = False
Pair, rng, SCALE = collections.namedtuple("Pair", "x y"), np.random.default_rng(), 1
Side = enum.Enum("Side", "LEFT RIGHT")

class Odd(Exception): pass

@functools.cache
def factorial(n): return n * factorial(n - 1) if n else 1

class Doubling(pb.nn.Module):
    def __init__(self): self.weight = pb.asarray(2.0)
    def __call__(self, x): return self.weight * x

@dataclasses.dataclass
class Samples:
    side: Side = Side.RIGHT
    model = Doubling()
    z = a = np.random.default_rng()
    lock, weights = threading.Lock(), pb.arange(4.0) * 2
    def __len__(self): return 4
    @functools.cached_property
    def offset(self): return self.side.value
    def __getitem__(self, n):
        with self.lock:
            noise = uniform(0, 1) + rand() + rng.random() + self.a.random() + pb.random.uniform()
        return Pair(self.model(noise + self.weights[n]), SCALE * factorial(n) + self.offset)

method, source = Samples.__getitem__, data.map(Samples(), lambda pair: pair._replace(x=-pair.x))
loaders = [data.Loader(source, 2, True, seed=1, workers=n) for n in (1, 0)]
for SCALE in (1, 10):
    ours, alone = ([(type(x), x.x.tolist(), x.y.tolist()) for x in each] for each in loaders)
    assert ours == alone and Samples.__getitem__ is method
    print(sorted(y for batch in ours for y in batch[2]))
print(*[type(x) is Pair for x in data.Loader(iter([Pair(1, 2)] * 2), 1, workers=1)])

def counter(count=0):
    def step(n):
        nonlocal count
        count += 1
        return n and step(n - 1)
    return lambda n: step(n) or count
assert next(iter(data.Loader(data.map([2], counter()), 1, workers=1))).tolist() == [3]

def fail(n):
    print("d\\xe9j\\xe0", n, end=";")
    raise Odd(n)
try:
    list(data.Loader(data.map([7], fail), 1, workers=1))
except Odd as error:
    print("raise Odd(n)" in str(error.__cause__))
"""
# As a notebook does it: the cell has no file, and its lines are in the cache.
AS_A_CELL = """
import linecache, sys
text = sys.stdin.read()
linecache.cache["<cell>"] = len(text), None, text.splitlines(True), "<cell>"
exec(compile(text, "<cell>", "exec"))
"""


def test_a_main_module_with_no_guard_and_no_file_runs_once_and_all_that_it_defines_works():
    command = [sys.executable, "-X", "utf8", "-W", "error", "-c", AS_A_CELL]
    done = subprocess.run(command, input=SCRIPT, capture_output=True, encoding="utf8", timeout=120)
    assert done.stderr == ""
    lines = ["main runs", "[3, 3, 4, 8]", "[12, 12, 22, 62]", "True True", "déjà 7;True"]
    assert done.stdout.splitlines() == lines


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Write and import a module, in a folder that was not on the path when the workers began."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, text):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield write
    for path in tmp_path.glob("*.py"):
        del sys.modules[path.stem]


def test_changes_between_epochs_reach_the_workers_and_theirs_do_not_last(module, start_method):
    settings = module("own_settings", "SIZE = 1")
    text = """
        import sqlite3, own_settings
        SHIFT, CALLS, UNSET, DATABASE = 0, [], object(), sqlite3.connect(":memory:")
        EMPTY = {}
        def helper(x, y=EMPTY): return SHIFT if x is UNSET and y is EMPTY and DATABASE else -1
        class Samples:
            scale = 1
            def __len__(self): return 1
            @property
            def size(self): return own_settings.SIZE
            def __getitem__(self, n):
                CALLS.append(n)
                self.array[1] += 1
                return [self.size, helper(self.unset), self.scale, len(CALLS), *self.array[:2]]
    """
    own = module("own_samples", text)
    source = own.Samples()
    source.array, source.unset = np.zeros(1000), own.UNSET
    loader = data.Loader(source, 1, workers=1)
    assert values(loader) == values(loader) == [[1, 0, 1, 1, 0, 1]]
    settings.SIZE, own.SHIFT, own.Samples.scale, source.array[0] = 2, 3, 4, 5
    assert values(loader) == [[2, 3, 4, 1, 5, 1]]
    own.helper = lambda n: 6
    assert values(loader) == [[2, 6, 4, 1, 5, 1]]
    own.DATABASE.close()


def test_closures_share_their_variables_and_their_modules_globals(module):
    text = """
        TOTAL = 0
        def add(n):
            global TOTAL
            TOTAL += n
        def make(count=0):
            def step(n):
                nonlocal count
                count += 1
                return n and step(n - 1)
            return lambda: (add(5), step(2)) and [TOTAL, count]
    """
    assert in_a_worker(module("own_closures", text).make()) == [5, 3]


def test_a_module_that_a_function_imports_is_as_the_training_process_has_it(module):
    module("own_size", "SIZE = 1").SIZE = 2
    module("own_shift", "SHIFT = 1").SHIFT = 3
    text = """
        def load():
            import own_size
            from own_shift import SHIFT
            return [own_size.SIZE, SHIFT]
    """
    assert in_a_worker(module("own_importer", text).load) == [2, 3]


def test_sets_of_text_keep_their_order():
    kinds = {f"kind {n}" for n in range(30)}
    held = [kinds, frozenset((x, 1) for x in kinds), kinds]

    def listed():
        held[0].discard("kind 7"), held[0].add("new")
        return repr([[x for x in each if x != "new"] for each in held] + ["new" in list(held[2])])

    assert in_a_worker(listed) == listed()


def test_a_hash_of_text_is_refused_unless_it_is_the_training_process_s(monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Key:
        name: str

    def in_use():
        return [{Key("a"): 1}[Key("a")], hash((2, 3.5)) % 1000]

    monkeypatch.setattr(hashing, "salt", lambda: 0)  # Whatever PYTHONHASHSEED the tests have.
    assert in_a_worker(in_use) == in_use()
    for function in hash, lambda word: hash((word, 1)) % 1000:
        with pytest.raises(data.DataError, match=r"(?s)hash\(.*'ant'.*zlib.crc32"):
            list(data.Loader(data.map(["ant"], function), 1, workers=1))
    salt = int(in_a_worker(lambda: str(str.__hash__("pullback"))))
    monkeypatch.setattr(hashing, "salt", lambda: salt)
    assert int(in_a_worker(lambda: str(hash("pullback")))) == salt


def test_workers_run_the_code_that_is_loaded_whatever_is_on_disk(module):
    own = module("own_code", "def first(): return 1")
    module("own_code", "def first(): return 22\ndef second(): return 3")
    assert in_a_worker(own.first) == 1
    assert in_a_worker(importlib.reload(own).first) == 22
    module("own_code", "def third(): return 4")
    assert in_a_worker(importlib.reload(own).third) == 4


def test_a_worker_lasts_and_takes_the_settings_of_each_epoch(monkeypatch, tmp_path, capsys):
    process = in_a_worker(os.getpid)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OWN_SETTING", "on")
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    pb.set_default_float(pb.float64)

    def settings():
        from PIL import ImageFile

        print("out"), print("err", file=sys.stderr), os.write(1, b"native\n")
        found = os.getcwd(), os.environ["OWN_SETTING"], ImageFile.LOAD_TRUNCATED_IMAGES
        return f"{found} {pb.asarray(0.1).dtype}"

    assert in_a_worker(settings) == f"{os.getcwd(), 'on', True} float64"
    assert capsys.readouterr() == ("out\n", "err\n")
    with pytest.raises(UserWarning, match="an error here"):
        in_a_worker(lambda: warnings.warn("an error here", stacklevel=1))
    assert in_a_worker(os.getpid) == process != os.getpid()


def test_arrays_are_written_once_and_mapped_ones_not_at_all(tmp_path):
    whole = np.arange(2.0**16).reshape(256, 256)
    np.save(tmp_path / "x.npy", whole)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    windows = np.lib.stride_tricks.sliding_window_view(whole.ravel(), 1000)
    views = [whole, whole[::-2, 3:], windows, mapped, mapped[5:].T, np.asarray(mapped[9])[None]]
    source = data.map(range(6), lambda n: views[n][-1, :3])
    loader = data.Loader(source, 2, workers=1)
    assert values(loader) == [x[-1, :3].tolist() for x in views]
    path = spawned._files[loader].path
    assert os.path.getsize(path) == whole.nbytes
    written = os.stat(path).st_mtime_ns
    assert values(loader) and os.stat(path).st_mtime_ns == written
    del loader
    assert not os.path.exists(path)


@pytest.mark.skipif(sys.platform == "win32", reason="A mapped file cannot be replaced there.")
def test_a_mapped_array_that_differs_from_its_file_arrives_as_it_is(tmp_path):
    for name, value in {"replaced": 1, "removed": 2, "private": 0, "new": 9}.items():
        np.save(tmp_path / name, np.full(500, value))
    modes = {"replaced": "r", "removed": "r", "private": "c"}
    arrays = [np.load(tmp_path / f"{name}.npy", mode) for name, mode in modes.items()]
    os.replace(tmp_path / "new.npy", tmp_path / "replaced.npy")
    os.remove(tmp_path / "removed.npy")
    arrays[2][7] = 3
    assert in_a_worker(lambda: [x[7] for x in arrays]) == [1, 2, 3]


class Rows:
    def __init__(self):
        self.handles = {"main": sqlite3.connect(":memory:")}

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return index


def test_what_cannot_be_sent_is_named():
    rows = Rows()
    message = r"(?s)source\.handles\.main, a Connection.*__getstate__.*threads=True"
    with pytest.raises(data.DataError, match=message):
        list(data.Loader(data.map(rows, abs), 1, workers=1))
    rows.handles["main"].close()
