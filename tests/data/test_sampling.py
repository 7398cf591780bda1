"""Weighted draws, batches of similar lengths, concatenation and graphs."""

import numpy as np
import pytest
from PIL import Image

import pullback as pb
from pullback import data, nn, optim, train
from tests.helpers import assert_equal, values_of

LENGTHS = np.random.default_rng(0).integers(1, 200, 1003)
RAGGED = [(np.full(length, index), index) for index, length in enumerate(LENGTHS)]


def indices_of(samples):
    return np.array([index for _, index in samples])


def rows(batches):
    return [batch.tolist() for batch in batches]


def test_samples_are_drawn_in_proportion_to_their_weights_and_each_epoch_repeats():
    weights = np.tile([0, 1e300, 3e300, 0], 2500)
    loader = data.Loader(np.arange(10_000), 1000, shuffle=True, seed=1, weights=weights)
    first, second = rows(loader), rows(loader)
    shares = np.bincount(np.ravel(first) % 4, minlength=4) / 10_000
    assert shares[0] == shares[3] == 0 and abs(shares[1] - 0.25) < 0.015
    assert first != second and rows(loader.batches(1, start=3)) == second[3:]


@pytest.mark.parametrize("measure", [len, lambda sample: len(sample[0])])
def test_a_function_groups_as_its_lengths_do(measure):
    def batches(group_by):
        return rows(data.Loader(RAGGED[:100], 8, True, 1, group_by=group_by, collate=indices_of))

    assert batches(measure) == batches(LENGTHS[:100])


def test_grouped_batches_hold_each_sample_once_with_little_padding():
    loader = data.Loader(RAGGED, 16, shuffle=True, group_by=LENGTHS, collate=indices_of)
    first, second = rows(loader), rows(loader)
    assert sorted(np.concatenate(first)) == list(range(1003)) and len(first[-1]) == 1003 % 16
    longest = [LENGTHS[batch].max() for batch in first]
    assert np.dot(longest, list(map(len, first))) < 1.06 * LENGTHS.sum()  # Ungrouped, it is 1.9.
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.4
    assert len({frozenset(x) for x in first} & {frozenset(x) for x in second}) < 5
    assert rows(loader.batches(1, start=7)) == second[7:]


def test_unshuffled_groups_are_sorted_and_predictions_are_still_in_the_sources_order():
    x = np.array([[3.0], [1.0], [2.0], [0.0]])
    grouped = data.Loader((x, x), 2, group_by=x[:, 0])
    assert [inputs.tolist() for inputs, _ in grouped] == [[[0], [1]], [[2], [3]]]
    weighted = data.Loader((x, x), 2, shuffle=True, weights=[1, 0, 0, 0])
    learner = train.Learner(nn.Identity(), optim.SGD(), nn.mse_loss)
    for loader in (grouped, weighted):
        assert learner.predict(loader).tolist() == x.tolist()


class Stop(Exception):
    pass


@pytest.mark.parametrize("stop", [3, 9])
def test_a_run_that_changes_its_weights_and_batch_size_within_an_epoch_resumes(tmp_path, stop):
    x = np.random.default_rng(0).normal(size=(24, 2))

    def run(folder, stop=None):
        pb.random.seed(0)
        loader = data.Loader((x, x), 4, shuffle=True, weights=np.ones(24), group_by=x[:, 0])

        class Mining(train.Callback):
            def before_batch(self, learner):
                if learner.step == stop:
                    raise Stop

            def after_batch(self, learner):
                learner.train.weights[learner.step] = 9
                learner.train.batch_size = 4 if learner.step < 2 else 2

        callbacks = [Mining(), train.Snapshots(train.Every(steps=1))]
        model = nn.Linear(2, 2)
        options = {"callbacks": callbacks, "run_dir": tmp_path / folder}
        train.Learner(model, optim.SGD(0.1), nn.mse_loss, loader, **options).fit(epochs=2)
        return values_of(model)

    with pytest.raises(Stop):
        run("broken", stop)
    assert run("broken") == run("whole")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, 1, 1], "shuffle": False}, "pass shuffle=True"),
        ({"weights": [1, 2]}, r"each of the 3 samples(.|\n)*class_weights\[labels\]"),
        ({"weights": [1, -1, 1]}, "negative"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, np.inf, 1]}, "inf for sample 1"),
        ({"group_by": "length"}, "must give numbers"),
        ({"group_by": lambda x: [1, 2]}, "one number for each"),
        ({"source": iter("abc"), "group_by": len, "shuffle": False}, "A stream has no indices"),
    ],
)
def test_bad_weights_and_lengths_are_named(options, message):
    with pytest.raises(pb.PullbackError, match=message):
        data.Loader(**{"source": np.arange(3), "batch_size": 2, "shuffle": True} | options)


def test_arrays_data_sets_and_streams_are_concatenated():
    x, y = data.concat((np.ones((2, 3)), [0, 1]), (np.zeros((1, 3)), [2]))
    assert (x[:, 0].tolist(), y.tolist()) == ([1, 1, 0], [0, 1, 2])
    joined = data.concat([0, 1], [], data.map(np.arange(3), lambda n: n + 2))
    assert rows(data.Loader(joined, 3)) == [[0, 1, 2], [3, 4]] and joined[-1] == 4
    loader = data.Loader(data.concat([0, 1], iter([2])), 2)
    assert rows(loader) == [[0, 1], [2]]
    with pytest.raises(data.DataError, match=r"Source 1 .* is empty"):
        rows(loader)


def test_concatenation_matches_columns_and_classes_by_name(tmp_path):
    one = data.Table({"a": [1, 2], "b": [3, 4], "kind": ["ant", "cat"]}).encode("kind")
    two = data.Table({"kind": ["cat"], "b": [6], "a": [5]}).encode("kind")
    x, y = data.concat(*[(table.drop("kind"), table["kind"]) for table in (one, two)])
    assert (x.tolist(), y.tolist()) == ([[1, 3], [2, 4], [5, 6]], [0, 1, 1])
    for path in ("one/ant", "one/cat", "two/bee", "two/cat"):
        (tmp_path / path).mkdir(parents=True)
        Image.new("L", (2, 2)).save(tmp_path / path / "a.png")
    folders = [data.ImageFolder(tmp_path / name) for name in ("one", "two")]
    whole = data.concat(*folders)
    assert [whole.classes[whole[n][1]] for n in range(4)] == ["ant", "cat", "bee", "cat"]
    with pytest.raises(data.DataError, match="bee"):
        data.concat(*[data.map(each, data.Resize(4), field=0) for each in folders])


GRAPHS = [
    {"nodes": [[1.0], [2.0]], "edges": [[0, 1]], "costs": [7], "centre": [0, 1], "labels": 1},
    {"nodes": [[3.0]], "edges": [], "costs": [], "centre": [2, 3], "labels": 0},
    {
        "nodes": [[4.0], [5.0]],
        "edges": [[1, 0], [1, 1]],
        "costs": [8, 9],
        "centre": [4, 5],
        "labels": 1,
    },
]


def test_graphs_are_joined_with_their_edges_renumbered():
    (batch,) = data.Loader(GRAPHS, 3, collate=data.join_graphs(per_graph="centre"))
    assert values_of(batch) == {
        "nodes": [[1], [2], [3], [4], [5]],
        "edges": [[0, 1], [4, 3], [4, 4]],
        "costs": [7, 8, 9],
        "centre": [[0, 1], [2, 3], [4, 5]],
        "labels": [1, 0, 1],
        "graph_ids": [0, 0, 1, 2, 2],
        "node_counts": [2, 1, 2],
    }
    assert batch["costs"].dtype == pb.int64
    graph, targets = data.join_graphs()([(each, [1, 2]) for each in GRAPHS])
    assert_equal(graph["edges"], batch["edges"])
    assert targets.shape == (3, 2)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ({"nodes": [1, 2], "edges": [[0, 2]]}, "names node 2, but its graph has 2"),
        ({"nodes": [1, 2], "edges": [[0, 1, 1], [1, 0, 1]]}, "Transpose"),
        ({"x": [1, 2], "edges": []}, r"a dict of \['x', 'edges'\]"),
    ],
)
def test_a_bad_graph_is_named(graph, message):
    with pytest.raises(pb.PullbackError, match=message):
        data.join_graphs()([graph])


def test_a_generator_that_the_run_spawns_from_resumes(tmp_path):
    def run(folder, stop=None):
        class Spawner(train.Callback):
            def __init__(self):
                self.parent, self.draws = np.random.default_rng(0), []

            def before_batch(self, learner):
                if learner.step == stop:
                    raise Stop
                self.draws.append(self.parent.spawn(1)[0].random())

        loader, callbacks = data.Loader((np.ones((4, 1)),) * 2, 1), [Spawner()]
        options = {"callbacks": callbacks, "run_dir": tmp_path / folder}
        pb.random.seed(0)
        train.Learner(nn.Linear(1, 1), optim.SGD(), nn.mse_loss, loader, **options).fit(epochs=2)
        return callbacks[0].draws

    with pytest.raises(Stop):
        run("broken", 5)
    assert run("broken") == [x.random() for x in np.random.default_rng(0).spawn(8)]
