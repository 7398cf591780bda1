import collections
import functools
import itertools
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train
from pullback._base.system import processes

WORKERS = [{}, {"workers": 2}, {"workers": 2, "threads": True}]
every_kind = pytest.mark.parametrize("workers", WORKERS, ids=["none", "processes", "threads"])


def lists(batches):
    return [np.asarray(batch).tolist() for batch in batches]


class Squares:
    def __init__(self, count):
        self.count, self.asked = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        return index**2


class Repeatable:
    def __init__(self, function):
        self.function = function

    def __iter__(self):
        return iter(self.function())


def test_arrays_are_cut_in_order_and_keep_their_structure():
    x, y = np.arange(10.0).reshape(5, 2), np.arange(5, dtype=np.uint8)
    loader = data.Loader((x, y), 2)
    assert len(loader) == 3
    assert [lists(batch) for batch in loader][1:] == [[[[4, 5], [6, 7]], [2, 3]], [[[8, 9]], [4]]]
    batch = next(iter(data.Loader({"x": pb.asarray(x), "y": y}, 2)))
    assert {name: each.dtype for name, each in batch.items()} == {"x": pb.float32, "y": pb.uint8}
    pair = collections.namedtuple("pair", "x y")
    assert lists(next(iter(data.Loader(pair(x, [5, 6, 7, 8, 9]), 2))).y) == [5, 6]


@pytest.mark.parametrize("source", [np.full(2, 0.1), [0.1, 0.1], Repeatable(lambda: [0.1, 0.1])])
def test_floats_arrive_as_the_default_float_unless_dtype_says_otherwise(source):
    assert lists(data.Loader(source, 2)) == [[float(np.float32(0.1))] * 2]
    assert lists(data.Loader(source, 2, dtype=pb.float64)) == [[0.1, 0.1]]
    assert lists(data.Loader(source, 2, dtype=pb.bfloat16)) == [[205 / 2048] * 2]
    pb.set_default_float(pb.float64)
    assert lists(data.Loader(source, 2)) == [[0.1, 0.1]]


@pytest.mark.parametrize("source", [np.arange(5), list(range(5)), Repeatable(lambda: range(5))])
def test_drop_last(source):
    assert lists(data.Loader(source, 2, drop_last=True)) == [[0, 1], [2, 3]]
    with pytest.raises(data.DataError, match="5 samples, which makes no batch of 6 with drop_last"):
        list(data.Loader(source, 6, drop_last=True))


def test_each_epoch_is_another_permutation_decided_by_the_seed():
    loader = data.Loader(np.arange(50), 50, shuffle=True, seed=3)
    first, second = lists(loader), lists(loader)
    assert sorted(first[0]) == sorted(second[0]) == list(range(50))
    assert first != second
    assert lists(loader.batches(0)) == first
    assert loader.epoch == 2
    assert lists(data.Loader(list(range(50)), 50, shuffle=True, seed=3)) == first
    loader.seed = 4
    assert lists(loader.batches(0)) != first


def test_the_default_seed_comes_from_pb_random():
    pb.random.seed(5)
    first, second = data.Loader([1], 1).seed, data.Loader([1], 1).seed
    pb.random.seed(5)
    assert data.Loader([1], 1).seed == first != second


@every_kind
@pytest.mark.parametrize("source", [np.arange(20), Squares(20), Repeatable(lambda: range(20))])
@pytest.mark.usefixtures("start_method")
def test_starting_after_batch_4_of_10_gives_exactly_batches_5_to_10(source, workers):
    noisy = data.map(source, lambda x: x + pb.random.uniform())
    shuffle = not isinstance(source, Repeatable)
    for each in (source, noisy):
        unbroken = lists(data.Loader(each, 2, shuffle, seed=1).batches(3))
        assert len(unbroken) == 10
        assert lists(data.Loader(each, 2, shuffle, 1, **workers).batches(3, 4)) == unbroken[4:]


def test_a_seek_loads_no_earlier_sample():
    source = Squares(6)
    assert lists(data.Loader(source, 2).batches(0, start=2)) == [[16, 25]]
    assert source.asked == [4, 5]


@every_kind
def test_a_stream_of_7_gives_3_batches_in_each_epoch_and_has_no_length(workers):
    loader = data.Loader(Repeatable(lambda: range(7)), 3, **workers)
    assert lists(loader) == lists(loader) == [[0, 1, 2], [3, 4, 5], [6]]
    assert loader
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_a_learner_makes_6_updates_and_2_validations_of_a_stream_of_7_in_2_epochs():
    stream = Repeatable(lambda: (([1.0], [2.0]) for _ in range(7)))
    loaders = {"train": data.Loader(stream, 3), "valid": data.Loader(stream, 3)}
    learner = train.Learner(nn.Linear(1, 1), optim.SGD(lr=0.1), loss=nn.mse_loss, **loaders)
    learner.fit(epochs=2)
    assert [(row["step"], "valid/loss" in row) for row in learner.history] == [(3, True), (6, True)]


@every_kind
def test_a_generator_that_is_empty_in_epoch_2_is_an_error(workers):
    loader = data.Loader(data.map((x for x in range(4)), abs), 3, **workers)
    assert lists(loader) == [[0, 1, 2], [3]]
    with pytest.raises(data.DataError, match="only once"):
        list(loader)


@every_kind
@pytest.mark.usefixtures("start_method")
def test_an_endless_generator_goes_on_where_it_was_left(workers):
    loader = data.Loader(itertools.count(), 2, **workers)
    assert lists(itertools.islice(loader.batches(0), 20))[-1] == [38, 39]
    assert lists(itertools.islice(loader.batches(0, start=20), 2)) == [[40, 41], [42, 43]]
    with pytest.raises(data.DataError, match="cannot go back"):
        next(loader.batches(0, start=1))


DRAWS = {
    "python": lambda _: random.random(),
    "numpy": lambda _: np.random.rand(),
    "pullback": lambda _: pb.random.normal(dtype=pb.float64),
}


def two_epochs(source, batch_size=2, **workers):
    loader = data.Loader(source, batch_size, seed=7, dtype=pb.float64, **workers)
    return [x for _ in range(2) for batch in lists(loader) for x in batch]


@pytest.mark.parametrize("source", [range(8), Repeatable(lambda: range(8))])
@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.usefixtures("start_method")
def test_8_samples_in_2_epochs_draw_16_numbers_whatever_the_workers(name, source):
    source = data.map(source, DRAWS[name])
    draws = two_epochs(source, workers=2)
    assert len(set(draws)) == 16
    assert two_epochs(source) == two_epochs(source, batch_size=3) == draws
    if name == "pullback":
        assert two_epochs(source, workers=2, threads=True) == draws
    else:
        with pytest.warns(pb.PullbackWarning, match="without its threads"):
            assert two_epochs(source, workers=2, threads=True) == draws


@pytest.mark.usefixtures("start_method")
def test_a_pytorch_data_set_draws_afresh_in_a_worker():
    torch = pytest.importorskip("torch")
    source = data.map(
        torch.utils.data.TensorDataset(torch.ones(8)), lambda x: x[0] * torch.rand(())
    )
    draws = two_epochs(source, workers=1)
    assert len(set(draws)) == 16
    assert two_epochs(source) == draws


@pytest.mark.parametrize("name", DRAWS)
@pytest.mark.usefixtures("start_method")
def test_what_a_stream_draws_depends_on_the_seed_and_the_epoch(name):
    source = Repeatable(lambda: (float(DRAWS[name](x)) for x in range(8)))
    draws = two_epochs(source)
    assert len(set(draws)) == 16
    assert two_epochs(source, batch_size=3, workers=2) == draws


MODULE_LEVEL = np.random.default_rng()


class Noisy:
    def __init__(self, make, draw="random", is_lazy=False):
        self.make, self.draw, self.parts = make, draw, {"own": None if is_lazy else make()}

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.parts["own"] = self.parts["own"] or self.make()
        return getattr(self.parts["own"], self.draw)()


def with_torchs_generator():
    torch = pytest.importorskip("torch")
    own = torch.Generator()
    return data.map(range(8), lambda _: torch.rand((), generator=own))


HOLDERS = {
    "generator": lambda: Noisy(np.random.default_rng),
    "random state": lambda: Noisy(np.random.RandomState),
    "random state of another kind": lambda: Noisy(lambda: np.random.RandomState(np.random.PCG64())),
    "python": lambda: data.subset(Noisy(random.Random), range(8)),
    "made at first use": lambda: Noisy(np.random.default_rng, is_lazy=True),
    "global": lambda: data.map(range(8), lambda _: MODULE_LEVEL.random()),
    "method": lambda: data.map([1.0] * 8, np.random.default_rng().normal),
    "partial": lambda: data.map([1.0] * 8, functools.partial(random.Random().uniform, 0)),
    "default": lambda: data.map(range(8), lambda _, own=random.Random(): own.random()),  # noqa: B008
    "pytorch": with_torchs_generator,
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.usefixtures("start_method")
def test_a_data_sets_own_generator_is_seeded_for_each_sample(holder):
    make = HOLDERS[holder]
    draws = two_epochs(make(), workers=1)
    assert len(set(draws)) == 16
    assert two_epochs(make(), batch_size=3) == draws
    assert lists(data.Loader(make(), 2, seed=7, dtype=pb.float64).batches(1, 3)) == [draws[-2:]]
    with pytest.warns(pb.PullbackWarning, match="without its threads"):
        assert two_epochs(make(), workers=2, threads=True) == draws


def endless_noise(own=None):
    own = own or np.random.default_rng(5)
    while True:
        yield own.random()


ITERATORS = {
    "argument": lambda: endless_noise(random.Random(5)),
    "local": endless_noise,
    "expression": lambda: (MODULE_LEVEL.random() for _ in itertools.count()),
    "nested": lambda: (x for x in endless_noise()),
    "map": lambda: map(abs, iter(np.random.default_rng(5).random, None)),
}


@pytest.mark.parametrize("kind", ITERATORS)
def test_so_is_one_inside_an_iterator_that_a_data_set_draws_from(kind):
    def source():
        noise = ITERATORS[kind]()
        return data.map(range(8), lambda _: next(noise))

    draws = two_epochs(source(), batch_size=3)
    assert len(set(draws)) == 16
    assert lists(data.Loader(source(), 2, seed=7, dtype=pb.float64).batches(1, 3)) == [draws[-2:]]
    if processes.FORK_IS_SAFE:  # A running generator cannot be pickled.
        assert two_epochs(source(), workers=2) == draws


def test_a_streams_own_generator_is_seeded_for_each_epoch_and_left_as_it_was():
    before = MODULE_LEVEL.bit_generator.state
    source = Repeatable(lambda: MODULE_LEVEL.random(8))
    draws = two_epochs(source)
    assert len(set(draws)) == 16
    assert lists(data.Loader(source, 8, seed=7, dtype=pb.float64).batches(1)) == [draws[8:]]
    assert MODULE_LEVEL.bit_generator.state == before


@pytest.mark.parametrize("name", ["python", "numpy"])
def test_with_threads_a_late_draw_repeats_or_is_an_error(name):
    source = data.map(range(24), lambda x: DRAWS[name](x) if x == 15 else float(x))

    def beside_a_loop_that_draws(**workers):
        random.seed(1), np.random.seed(1)
        return [(x.tolist(), DRAWS[name](0)) for x in data.Loader(source, 2, seed=7, **workers)]

    with pytest.warns(pb.PullbackWarning, match="without its threads"):
        assert beside_a_loop_that_draws(workers=2, threads=True) == beside_a_loop_that_draws()
    with pytest.raises(data.DataError, match="sample 14 draws from a generator"):
        list(data.Loader(source, 2, workers=2, threads=True))


def test_a_draw_of_the_loop_is_not_blamed_on_the_threads():
    loading, drawn = threading.Event(), threading.Event()

    def slow(index):
        return index if index != 3 or (loading.set() or drawn.wait(60)) else -1

    batches = iter(data.Loader(data.map(range(12), slow), 1, workers=2, threads=True))
    first = [next(batches), next(batches)]
    assert loading.wait(60)
    random.random(), drawn.set()
    assert lists([*first, *batches]) == [[index] for index in range(12)]


def test_a_pytorch_stream_with_a_length_is_iterated():
    class Counting(pytest.importorskip("torch").utils.data.IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    loader = data.Loader(Counting(), 2)
    assert (len(loader), lists(loader)) == (2, [[0, 1], [2]])


class Rotating:
    """Like a shuffled stream of Hugging Face's."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(np.roll(np.arange(3), self.epoch))


@every_kind
@pytest.mark.usefixtures("start_method")
def test_a_source_is_told_each_epoch(workers):
    loader = data.Loader(data.map(Rotating(), abs), 3, **workers)
    assert lists(loader) + lists(loader) == [[0, 1, 2], [2, 0, 1]]
    assert lists(loader.batches(2)) == [[1, 2, 0]]


def test_a_stream_may_seed_itself():
    def fixed():
        random.seed(1)
        return (random.random() for _ in range(8))

    expected = random.Random(1)
    assert two_epochs(Repeatable(fixed)) == [expected.random() for _ in range(8)] * 2


@pytest.mark.filterwarnings("ignore:This loader runs without its threads")
@every_kind
@pytest.mark.parametrize("name", DRAWS)
def test_loading_leaves_the_training_loops_generators_alone(name, workers):
    def draws_between(batches):
        for seed in (random.seed, np.random.seed, pb.random.seed):
            seed(3)
        return [[float(draw(0)) for draw in DRAWS.values()] for _ in batches]

    stream = Repeatable(lambda: (float(DRAWS[name](x)) for x in range(8)))
    for source in (range(8), stream):
        loader = data.Loader(data.map(source, DRAWS[name]), 2, **workers)
        assert draws_between(loader) == draws_between(range(4))


@pytest.mark.parametrize(
    ("source", "options", "error", "message"),
    [
        ((np.zeros(3), np.zeros(4)), {}, ValueError, r"they have \[3, 4\]"),
        ((np.zeros(3), 1.0), {}, TypeError, "a sample in each row"),
        (np.ma.masked_equal([1, 2], 2), {}, ValueError, "under its mask"),
        ((), {}, ValueError, "empty"),
        (np.zeros((0, 2)), {}, ValueError, "0 samples"),
        ("train.csv", {}, TypeError, "data.Table"),
        (print, {}, TypeError, "__iter__"),
        (iter([1]), {"shuffle": True}, ValueError, "cannot be shuffled"),
        ([1], {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ([1], {"workers": -1}, ValueError, "workers must be at least 0"),
        ([1], {"dtype": pb.int32}, TypeError, "for floats"),
        ([1], {"collate": "pad"}, TypeError, "must be a function"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, options, error, message):
    with pytest.raises(error, match=message) as caught:
        data.Loader(source, **{"batch_size": 2, **options})
    assert isinstance(caught.value, pb.PullbackError)


def test_importing_pullback_loads_no_library_of_the_extra():
    script = "import sys, pullback; print({'duckdb', 'PIL', 'pandas', 'sklearn'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("module", "reader"), [("duckdb", data.Table), ("PIL.Image", data.ImageFolder)]
)
def test_a_missing_extra_names_the_install_command(module, reader, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r'pip install "duckdb>[^"]*" "pillow>'):
        reader(__file__)


@pytest.mark.parametrize("order", ["C", "F"])
def test_shuffled_rows_stay_whole_in_any_layout_of_memory(order):
    x = np.arange(12, dtype=np.float32).reshape(6, 2).copy(order)
    for rows, numbers in data.Loader((x, np.arange(6)), 4, shuffle=True):
        assert rows.tolist() == [[2 * n, 2 * n + 1] for n in numbers.tolist()]


def test_a_batch_of_arrays_costs_few_calls():
    batches = iter(data.Loader((np.zeros((8, 3)), np.arange(8)), 2, shuffle=True))
    next(batches)
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(event))
    try:
        next(batches)
    finally:
        sys.setprofile(None)
    assert calls.count("call") <= 22
