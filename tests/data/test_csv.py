import numpy as np
import pytest

import pullback as pb
from pullback import data

CLEAN = "size,weight,kind\n1,2.5,oak\n2,-30.25,élm\n3,4,oak\n"
ROWS = [
    {"size": 1, "weight": 2.5, "kind": "oak"},
    {"size": 2, "weight": -30.25, "kind": "élm"},
    {"size": 3, "weight": 4, "kind": "oak"},
]
SEMICOLONS = CLEAN.replace(",", ";")
SAVED_AS = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte order mark": "\ufeff" + CLEAN,
    "mixed line ends": CLEAN.replace("oak\n", "oak\r\n"),
    "no last line end": CLEAN.strip(),
    "title": "Trees\n\n" + CLEAN,
    "padded title": "Trees,,\nSeen on,Monday,\n,,\n" + CLEAN,
    "title with a comma": "Trees, by size\n" + SEMICOLONS,
    "separator line": "sep=;\n" + SEMICOLONS,
    "empty rows": "\n" + CLEAN.replace("oak\n", "oak\n\n,,\n  \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "exponents": CLEAN.replace("2.5", "+2.5E+00"),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        path = tmp_path / "it's [1].csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return data.Table(path, **options)

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    table = read(SAVED_AS[form])
    assert list(table) == ROWS
    assert (table["size"].dtype, table["weight"].dtype) == (np.int64, np.float64)


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (CLEAN.encode("cp1252"), "not utf-8 text", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "not utf-8 text", {"encoding": "utf-16"}),
        (CLEAN.partition("\n")[2], "no header: row 1", {"names": list(ROWS[0])}),
        (CLEAN.replace("weight", "size"), "two columns", {"names": list(ROWS[0]), "header": 1}),
        ("Trees,2,3\n" + CLEAN, "no header: row 1", {"header": 2}),
    ],
)
def test_a_file_that_needs_an_option_says_so(read, text, message, options):
    with pytest.raises(data.DataError, match=message):
        read(text)
    assert list(read(text, **options)) == ROWS


def test_a_mark_that_may_set_off_thousands_is_not_guessed(read):
    with pytest.raises(data.DataError, match="'1,250' may set off decimals or thousands"):
        read("a;b\n1,250;2\n")
    assert read("a;b\n1,250;2\n", decimal=",")["a"].tolist() == [1.25]
    with pytest.raises(data.DataError, match=r"(?s)'1\.250', which is not a number.*thousands"):
        read("a;b\n1.250;2,5\n")["a"]


@pytest.mark.parametrize(
    ("cell", "fault"),
    [
        ("", "is empty"),
        ("NA", "holds 'NA', a missing value,"),
        ("nan", "holds 'nan', a missing value,"),
        ("inf", "holds 'inf', which is not a number,"),
        ("3 kg", "holds '3 kg', which is not a number,"),
        ("1_0", "holds '1_0', which is not a number,"),
        ('"1,000"', "holds '1,000', which is not a number,"),
        ("1e39", r"holds 1e\+39, beyond float32,"),
    ],
)
def test_a_bad_cell_names_its_column_and_row_wherever_it_is_used(read, cell, fault):
    table = read(CLEAN.replace("-30.25", cell)).drop("kind")
    for use in (np.asarray, list, lambda x: x[1:]["weight"], lambda x: data.Loader(x, 1)):
        with pytest.raises(data.DataError, match=f"'weight' {fault} in row 3 of .*csv"):
            use(table)
    assert table[[0, 2]]["weight"].tolist() == [2.5, 4]


def test_a_fraction_far_down_a_column_of_integers_is_not_rounded(read):
    assert read("a,b\n" + "1,2\n" * 50_000 + "1.5,2\n")["a"][-1] == 1.5


def test_quotes_hold_delimiters_and_lines_and_names_are_only_text(read):
    table = read('"x""; --",,"a,b"\n1,TRUE,"two\nlines, ""quoted"""\n2,false,NA\n')
    assert list(table) == [
        {'x"; --': 1, "column 2": 1, "a,b": 'two\nlines, "quoted"'},
        {'x"; --': 2, "column 2": 0, "a,b": "NA"},
    ]


def test_one_column(read):
    assert read("a\n1\n2\n")["a"].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows below its header"),
        (CLEAN + "4,5,5,oak\n", "Row 5 of .* has 4 cells, but the header has 3"),
        (CLEAN + "4,5,oak\n" * 300 + "4,5,oak,6,7,8\n", "Row 305 .* 6 cells"),
        ("Trees\n\n" + CLEAN + "\n4\n", "'weight' is empty in row 8"),
        (CLEAN + '4,5,"oak\n5,6,elm\n', "(?s)row 5 .*quote"),
    ],
    ids=["empty", "header alone", "long row", "late long row", "short row", "open quote"],
)
def test_a_damaged_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(pb.PullbackError, match=message):
        list(read(text))
