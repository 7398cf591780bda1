"""Arrays that were computed from tables are refused if they disagree, and only then."""

import numpy as np
import pandas as pd
import pytest

import pullback as pb
from pullback import data
from pullback.data._matching import matched

random = np.random.default_rng(0)
COLUMNS = {name: random.normal(size=300) for name in ("age", "pay", "height")}
COLUMNS["kind"] = random.choice(["ant", "bee", "cat"], 300)
TRAINING = data.Table(COLUMNS)[:200].encode("kind")
WITHOUT_BEES = data.Table(COLUMNS)[200:][COLUMNS["kind"][200:] != "bee"]
RIGHT, WRONG = ["age", "pay", "height"], ["pay", "height", "age"]
OWN_CODES, SAME_CODES = (
    WITHOUT_BEES.encode("kind"),
    WITHOUT_BEES.encode("kind", ["ant", "bee", "cat"]),
)


def pair(table, names):
    return np.asarray(table[names]), table["kind"]


def picked(table, names, rows):
    return tuple(x[rows] for x in pair(table, names))


def stacked(table, names):
    return np.stack([table[name] for name in names], axis=1), np.array(table["kind"])


def through_pandas(table, names):
    frame = pd.DataFrame({name: table[name] for name in table.columns})
    return frame[names].to_numpy(), frame["kind"]


def scaled(table, names):
    x, y = stacked(table, names)
    return (x - x.mean(0)) / x.std(0), y


def from_one_matrix(table, names):
    whole = np.asarray(table[[*names, "kind"]])
    return whole[:, :-1], whole[:, -1].astype(int)


WAYS = {
    "converted": lambda *given: tuple(x.astype(np.float64) for x in pair(*given)),
    "tensors": lambda *given: tuple(map(pb.asarray, pair(*given))),
    "sliced": lambda *given: picked(*given, slice(5, 40)),
    "shuffled": lambda table, names: picked(table, names, random.permutation(len(table))),
    "negated": lambda *given: (-pair(*given)[0][..., None], pair(*given)[1][:, None]),
    **{x.__name__: x for x in (stacked, through_pandas, scaled, from_one_matrix)},
}


def check(valid, training):
    loader = data.Loader(valid, 100)
    assert matched(loader, data.Loader(training, 100)) is loader


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("computed", ["valid", "training", "both"])
def test_another_order_or_other_codes_are_refused_until_they_are_mended(way, computed):
    ours, theirs = (WAYS[way] if computed in (x, "both") else pair for x in ("valid", "training"))
    training = theirs(TRAINING, RIGHT)
    with pytest.raises(data.DataError, match=r"0 holds 'pay' in this data, but 'age' in the"):
        check(ours(SAME_CODES, WRONG), training)
    with pytest.raises(data.DataError, match=r"1 stands for 'cat' in this data, but for 'bee'"):
        check(ours(OWN_CODES, RIGHT), training)
    check(ours(SAME_CODES, RIGHT), training)


def test_arrays_that_were_mended_by_hand_are_not_refused():
    x, y = pair(OWN_CODES, WRONG)
    check((x[:, [2, 0, 1]], np.array([0, 2])[y]), pair(TRAINING, RIGHT))


def test_a_window_that_slides_over_the_columns_is_not_refused():
    days = np.asarray(data.Table({f"day {n}": random.normal(size=50) for n in range(6)}))
    with pytest.warns(pb.PullbackWarning, match="holds 'day 1' in this data.* window that slides"):
        check((days[:, 1:5], days[:, 5]), (days[:, :4], days[:, 4]))
    with pytest.raises(data.DataError, match="0 holds 'day 2' in this data"):
        check(days[:, [2, 1, 3, 4]], days[:, :4])


def test_categories_that_are_all_new_are_not_refused():
    def labels(kinds):
        return data.Table({"kind": random.choice(kinds, 150)}).encode("kind")["kind"] == 1

    with pytest.warns(pb.PullbackWarning, match="no category in common"):
        check(labels(["<=50K.", ">50K."]), labels(["<=50K", ">50K"]))
    with pytest.raises(data.DataError, match="1 stands for 'cat' in this data, but for 'bee'"):
        check(labels(["ant", "cat"]), labels(["ant", "bee"]))


def test_the_codes_of_a_scaled_column_are_checked():
    def inputs(table):
        return (np.asarray(table) - 1) / 4

    with pytest.raises(data.DataError, match="0 stands for 'cat' in this data, but for 'bee'"):
        check(inputs(OWN_CODES), inputs(TRAINING))
    check(inputs(SAME_CODES), inputs(TRAINING))


def test_sorted_labels_and_a_late_slice_of_a_long_table_are_recognised():
    def table(kinds):
        columns = {name: random.normal(size=6000) for name in RIGHT}
        return data.Table(columns | {"kind": np.repeat(kinds, 6000 // len(kinds))}).encode("kind")

    with pytest.raises(data.DataError, match="1 stands for 'cat'"):
        valid = picked(table(["ant", "cat"]), RIGHT, slice(5500, None))
        check(valid, stacked(table(["ant", "bee", "cat"]), RIGHT))


def test_a_table_of_two_rows_is_recognised_by_its_values():
    with pytest.raises(data.DataError, match="0 holds 'pay' in this data"):
        check(stacked(SAME_CODES[:2], WRONG), stacked(TRAINING, RIGHT))


def test_values_that_agree_by_chance_prove_nothing():
    grid = np.indices((6, 6, 6)).reshape(3, -1)
    columns = dict(zip(RIGHT, grid, strict=True))
    x, other = np.asarray(data.Table(columns)), np.asarray(data.Table(columns)[WRONG])
    with pytest.warns(pb.PullbackWarning, match="in another order"):
        check(random.permutation(other[:, [2, 0, 1]])[:100], x)


def test_arrays_that_cannot_be_recognised_get_a_warning_only_beside_tables_that_differ():
    def disguised(table, names):
        return random.permutation(np.asarray(table[names])) / 3

    training = disguised(TRAINING, RIGHT)
    check(disguised(OWN_CODES, RIGHT), training)
    with pytest.warns(pb.PullbackWarning, match=r"in another order.*table\[training.columns\]"):
        check(disguised(OWN_CODES, WRONG), training)
    with pytest.warns(pb.PullbackWarning, match=r"with other codes.*training.categories"):
        check(*(random.permutation(x["kind"]) for x in (OWN_CODES, TRAINING)))
    check(random.normal(size=(20, 2)), random.normal(size=(20, 2)))
