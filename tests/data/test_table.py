import duckdb
import numpy as np
import pandas as pd
import pytest

import pullback as pb
from pullback import data

PEOPLE = {"id": [3, 1, 2, 1], "age": [30.5, 10, 20, 11], "town": ["Oslo", "Rome", "Oslo", "Bern"]}
PAY = {"id": [1, 3, 3, 9], "pay": [100, 300, 301, 900]}
people = data.Table(PEOPLE)


def test_columns_rows_and_the_matrix():
    assert (len(people), people.columns) == (4, ["id", "age", "town"])
    assert people[-1] == {"id": 1, "age": 11, "town": "Bern"}
    assert people[people["age"] > 15].text("town").tolist() == ["Oslo", "Oslo"]
    expected = np.array([[10, 1], [20, 2]], np.float32)
    np.testing.assert_array_equal(np.asarray(people[["age", "id"]][1:3]), expected, strict=True)


def test_transforms_return_new_tables():
    table = people.assign(half=lambda t: t["age"] / 2, more=lambda t: t["half"] + 1)
    table = table.encode("town").drop("age", "half").rename({"id": "key"})
    assert table[1] == {"key": 1, "town": 2, "more": 6}
    assert people.categories("town") == ["Bern", "Oslo", "Rome"]
    assert people[:2].encode("town", ["Rome", "Oslo"])["town"].tolist() == [1, 0]
    people["age"][0] = 0
    assert people[0] == {"id": 3, "age": 30.5, "town": "Oslo"}


@pytest.mark.parametrize("how", ["inner", "left"])
def test_joins_agree_with_pandas(how):
    expected = pd.DataFrame(PEOPLE).merge(pd.DataFrame(PAY), on="id", how=how).fillna(-1)
    joined = people.join(data.Table(PAY), on="id", how=how).fill_missing(-1)
    assert list(joined) == expected.to_dict("records")


def test_a_join_on_text_and_several_columns():
    other = data.Table({"town": ["Bern", "Rome"], "id": [1, 2], "note": ["yes", "no"]})
    assert list(people.join(other, on=["id", "town"])[["age", "note"]]) == [
        {"age": 11, "note": "yes"}
    ]


def test_concat_matches_columns_by_name_and_errors_name_the_original_row(tmp_path):
    (tmp_path / "more.csv").write_text("pay,id\n7,5\n,6\n")
    table = data.Table(PAY).concat(data.Table(tmp_path / "more.csv"))[::-1]
    assert table["id"].tolist() == [6, 5, 9, 3, 3, 1]
    with pytest.raises(data.DataError, match=r"'pay' is empty in row 3 of .*more\.csv"):
        table["pay"]


def test_tables_that_were_encoded_apart_are_put_together_by_name():
    first, second = people[:2].encode("town"), people[2:].encode("town")
    assert first.concat(second)["town"].tolist() == [0, 1, 0, 2]  # Oslo, Rome, Oslo, Bern.
    joined = first[["town", "age"]].join(second[["town", "id"]], on="town")
    assert list(joined) == [{"town": 0, "age": 30.5, "id": 2}]


def test_missing_cells_can_be_dropped_or_filled_but_mistakes_cannot():
    table = data.Table({"x": [1, None, "NA", 4], "y": ["a", "b", "NA", None]})
    assert list(table.drop_missing()) == [{"x": 1, "y": "a"}]
    assert table.drop_missing("y").text("y").tolist() == ["a", "b", "NA"]
    assert table.fill_missing(0.5)["x"].tolist() == [1, 0.5, 0.5, 4]
    assert table.fill_missing("z").text("y").tolist() == ["a", "b", "NA", "z"]
    with pytest.raises(data.DataError, match="'2o', which is not a number"):
        data.Table({"x": [1, "2o", 3]}).drop_missing().fill_missing(0)["x"]


def test_a_filling_that_the_dtype_cannot_hold_widens_it():
    table = data.Table({"x": np.ma.array([1, 2], np.uint8, mask=[False, True])})
    assert table.fill_missing(-1)["x"].tolist() == [1, -1]


def test_a_data_frame_keeps_names_that_differ_in_case():
    assert data.Table(pd.DataFrame({"x": [1], "X": [2]}))[0] == {"x": 1, "X": 2}


def test_parquet(tmp_path):
    path = tmp_path / "it's [1].parquet"
    rows = "(1, 2.50, 'a', true, DATE '2020-01-02'), (NULL, 3.25, 'b', false, NULL)"
    duckdb.sql(f'FROM (VALUES {rows}) t(n, "the ""price""", s, flag, day)').write_parquet(str(path))
    table = data.Table(path)
    assert table.drop("day")[0] == {"n": 1, 'the "price"': 2.5, "s": "a", "flag": True}
    with pytest.raises(data.DataError, match="'n' is empty in row 2"):
        table["n"]
    with pytest.raises(data.DataError, match=r"'2020-01-02.*not a number"):
        table["day"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(data.DataError, match=r"Cannot read .*parquet"):
        data.Table(path)


def test_a_data_frame_with_nullable_and_categorical_columns():
    frame = pd.DataFrame(PEOPLE).astype({"id": "Int64", "town": "category"})
    assert list(data.Table(frame)) == frame.to_dict("records")
    frame.loc[2, ["id", "age"]] = None
    for source in (frame, (frame[["age"]], np.zeros(4))):
        with pytest.raises(data.DataError, match="is empty in row 3 of the data frame"):
            data.Loader(source, 2)


def test_a_loader_of_float64_gets_a_tables_numbers_unrounded():
    ((inputs,),) = data.Loader((data.Table({"x": [0.1]}),), 1, dtype=pb.float64)
    assert np.asarray(inputs).tolist() == [[0.1]]


@pytest.mark.usefixtures("start_method")
def test_a_table_is_a_source_of_dicts_or_one_field_of_a_tuple():
    (batch,) = data.Loader(people.drop("town"), 4)
    assert np.asarray(batch["age"]).tolist() == PEOPLE["age"]
    ((inputs, targets),) = data.Loader((people[["age", "id"]], people["id"]), 4)
    assert (inputs.shape, inputs.dtype, targets.dtype) == ((4, 2), pb.float32, pb.int64)
    ((towns, ids),) = data.Loader(data.map(people, lambda x: (x["town"], x["id"])), 4, workers=1)
    assert (towns, np.asarray(ids).tolist()) == (PEOPLE["town"], PEOPLE["id"])


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: people["agee"], KeyError, "Did you mean 'age'"),
        (lambda: people[4], IndexError, "Index 4 is out of range for 4 rows"),
        (lambda: np.asarray(people), ValueError, r"table\.encode\('town'\)"),
        (lambda: people.assign(x=[1]), ValueError, "one value for each of 4 rows"),
        (lambda: people.assign(x=[1, 2, np.nan, 4])["x"], ValueError, "'x' is empty in row 3"),
        (lambda: people.assign(x=[1, np.inf, 3, 4])["x"], ValueError, "'x' holds inf"),
        (lambda: people.encode("town", ["Oslo"]), ValueError, "'Rome' in row 2"),
        (lambda: data.Table({"x": ["1"]})["x"], ValueError, "stored as text"),
        (lambda: data.Table(pd.DataFrame(columns=["x", "x"])), ValueError, "same name"),
        (lambda: people.rename({"id": "age"}), ValueError, "same name"),
        (lambda: people.drop(*PEOPLE), ValueError, "at least one column"),
        (lambda: people.fill_missing(np.nan), ValueError, "finite number"),
        (lambda: people.join(people, "id"), ValueError, r"Both tables .*'age', 'town'"),
        (lambda: people.join(PAY, "id", "left")["pay"], ValueError, "row 4: the join found no"),
        (lambda: people.join({"id": [1, None]}, "id"), ValueError, "'id' is empty in row 2"),
        (lambda: people.concat(PAY), ValueError, r"\['age', 'pay', 'town'\]"),
        (lambda: data.Table("absent.csv"), FileNotFoundError, "no file at absent.csv"),
        (lambda: data.Table(PAY, decimal=","), ValueError, "Only a CSV file takes decimal"),
        (lambda: data.Table([1, 2]), TypeError, "needs a path"),
    ],
)
def test_errors_name_the_cause(action, error, message):
    with pytest.raises(error, match=message) as caught:
        action()
    assert isinstance(caught.value, pb.PullbackError)


@pytest.mark.parametrize("other", ["ROSÉ", "rose\u0301", "rosé.", "\uff52osé"])
def test_categories_that_look_alike_are_kept_apart_with_a_warning(other):
    table = data.Table({"wine": ["rosé", other, "red"], "letter": ["a", "A", "."]})
    with pytest.warns(pb.PullbackWarning, match="'wine' has both .* two categories"):
        assert len(table.categories("wine")) == 3
    assert table.categories("letter") == [".", "A", "a"]
