"""Arrays that NumPy has made of a table's are matched by name too, or else refused."""

import numpy as np
import pytest

from pullback import data
from pullback.data import _provenance
from pullback.data._matching import matched
from tests.helpers import assert_close

random = np.random.default_rng(0)
COLUMNS = {name: random.normal(size=100) for name in ("age", "pay", "height")}
COLUMNS["kind"] = random.choice(["ant", "bee", "cat"], 100)
TRAINING = data.Table(COLUMNS).encode("kind")
WITHOUT_BEES = data.Table(COLUMNS)[COLUMNS["kind"] != "bee"]
ORDER = ["pay", "height", "age"]

EXACT = {
    "astype": lambda x: x.astype(np.float64),
    "copy": np.array,
    "slice": lambda x: x[5:40],
}
CHANGED = {
    "scaled": lambda x: (x - x.mean(0)) / x.std(0),
    "scaled slice": lambda x: 2 * x[-30:].astype(np.float64) + 1,
    "negated": lambda x: -x,
    "few rows": lambda x: x[:3],
    "shuffled and scaled": lambda x: random.permutation(x)[:50] / 3,
    "new axis": lambda x: x[..., None, None],
}


@pytest.fixture(autouse=True)
def no_earlier_tables(monkeypatch):
    monkeypatch.setattr(_provenance, "_sketches", {})


def batch_of(valid, training):
    (batch,) = matched(data.Loader(valid, 100), data.Loader(training, 100))
    return batch


@pytest.mark.parametrize("name", EXACT)
def test_unchanged_values_get_the_training_datas_order_and_codes(name):
    change, valid = EXACT[name], WITHOUT_BEES.encode("kind")
    x, y = batch_of(
        (change(np.asarray(valid[ORDER])), change(valid["kind"])),
        (change(np.asarray(TRAINING.drop("kind"))), change(TRAINING["kind"])),
    )
    assert_close(x, change(np.asarray(valid.drop("kind"))))
    assert y.tolist() == change(np.where(WITHOUT_BEES.text("kind") == "cat", 2, 0)).tolist()


@pytest.mark.parametrize("name", CHANGED)
@pytest.mark.parametrize("changed", ["valid", "training"])
def test_changed_values_in_another_order_or_with_other_codes_are_refused(name, changed):
    def both(valid, training):
        arrays = {"valid": valid, "training": training}
        return [CHANGED[name](x) if changed == key else x for key, x in arrays.items()]

    with pytest.raises(data.DataError, match=r"table\[training.columns\]"):
        batch_of(*both(np.asarray(WITHOUT_BEES[ORDER]), np.asarray(TRAINING.drop("kind"))))
    with pytest.raises(data.DataError, match=r"training.categories"):
        batch_of(*both(WITHOUT_BEES.encode("kind")["kind"], TRAINING["kind"]))


@pytest.mark.parametrize("name", CHANGED)
def test_so_are_two_changed_arrays_of_which_one_is_recognised(name):
    valid, training = np.asarray(WITHOUT_BEES[ORDER]), np.asarray(TRAINING.drop("kind"))
    with pytest.raises(data.DataError, match=r"table\[training.columns\]"):
        batch_of(CHANGED["scaled"](valid), CHANGED[name](training))


@pytest.mark.parametrize("name", ["scaled", "shuffled and scaled"])
@pytest.mark.parametrize("other", [["pay", "height", "kind"], ORDER], ids=["features", "order"])
def test_two_parts_of_one_table_are_not_refused_for_another_that_was_read(name, other):
    x, _ = np.asarray(TRAINING.drop("kind")), np.asarray(TRAINING[other])
    valid, training = CHANGED[name](x[:30]), CHANGED["shuffled and scaled"](x[30:])
    assert_close(batch_of(valid, training), valid)


def test_a_test_set_that_is_loaded_after_the_fit_is_still_traced():
    x, test = np.asarray(TRAINING.drop("kind")), np.asarray(WITHOUT_BEES[ORDER])[::3]
    training = data.Loader(x[::2], 100)
    matched(None, training)
    with pytest.raises(data.DataError, match="two tables that differ"):
        matched(data.Loader(test, 100), training)


def test_columns_that_are_sliced_from_one_matrix():
    valid, training = (
        np.asarray(WITHOUT_BEES.encode("kind")[[*ORDER, "kind"]]),
        np.asarray(TRAINING),
    )
    x, y = batch_of(*[(x[:, :-1], x[:, -1].astype(int)) for x in (valid, training)])
    assert_close(x, valid[:, [2, 0, 1]])
    assert y.tolist() == (2 * valid[:, -1]).tolist()


def test_arrays_that_agree_or_come_from_elsewhere_are_left_alone():
    training, valid = np.asarray(TRAINING.drop("kind")) * 2, np.asarray(WITHOUT_BEES[ORDER])
    for agreeing in (valid[:, [2, 0, 1]] * 2, np.asarray(WITHOUT_BEES.drop("kind")) * 2):
        assert_close(batch_of(agreeing, training), agreeing)
    unrelated = random.normal(size=(20, 3))
    assert_close(batch_of(unrelated, random.normal(size=(20, 3))), unrelated)
