import bz2
import csv
import gzip
import lzma
import zipfile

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
    "null padding": CLEAN.replace("oak", "oak\0"),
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
        (CLEAN + "6,-23.75,Total:\n", "row 5 .* is the total of the rows above", {"footer": 1}),
        (CLEAN + "\nSource\nSeen, on, a, Monday\n\n", "Row 7 .* 4 cells", {"footer": 2}),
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
    assert read("a;b\n1.250;2,5\n")["a"].tolist() == [1250]
    with pytest.raises(data.DataError, match=r"(?s)'1\.5', which is not a number.*decimal mark"):
        read("a;b\n1.5;1\n2,5;2\n3,5;3\n")["a"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("cell", ["1.250", '"1,250"'])
def test_three_digits_after_a_mark_beside_whole_numbers_are_ambiguous(read, delimiter, cell):
    text = f"a/b\n{cell}/1\n980/2\n".replace("/", delimiter)
    with pytest.raises(data.DataError, match=r"column 'a' .* may set off decimals or thousands"):
        read(text)
    mark, other = (".", ",") if "." in cell else (",", ".")
    assert read(text, decimal=mark)["a"].tolist() == [1.25, 980]
    assert read(text, decimal=other)["a"].tolist() == [1250, 980]


@pytest.mark.parametrize(
    ("cells", "delimiter", "numbers"),
    [
        (['"52,000.5"', '"1,250"', "7"], ",", [52000.5, 1250, 7]),
        (["52.000,5", "1.250", "7"], ";", [52000.5, 1250, 7]),
        (["1.250.000", "-1.250", "7"], ";", [1250000, -1250, 7]),
        (['"1,25,000"', '"12,34,567"'], ",", [125000, 1234567]),
        (["52\u202f000,5", "1 250"], ";", [52000.5, 1250]),
        (["1'250.5", "2\u2019000"], "\t", [1250.5, 2000]),
        (["\u22121.5", "2e\u22121"], ",", [-1.5, 0.2]),
        (['"2,5"', '"0,125"'], ",", [2.5, 0.125]),
        (["1.250", "3.141"], ",", [1.25, 3.141]),
        (["1.250", "0.125", "2"], ",", [1.25, 0.125, 2]),
    ],
)
def test_numbers_as_each_country_writes_them(read, cells, delimiter, numbers):
    table = read("".join(f"{cell}{delimiter}x\n" for cell in ["a", *cells]))
    assert table["a"].tolist() == numbers


def test_among_decimal_points_a_quoted_comma_makes_a_list(read):
    assert read('x,tags\n2.5,"1,2"\n3.5,"2,3"\n')[0] == {"x": 2.5, "tags": "1,2"}


@pytest.mark.parametrize(
    ("cells", "categories"),
    [
        (["007", "07", "7"], ["007", "07", "7"]),
        (["1.10", "1.1", "10.1", "2.1"], ["1.1", "1.10", "2.1", "10.1"]),
        (["1001", "XY 12", "1002"], ["1001", "1002", "XY 12"]),
        (["1e3", "1000"], ["1000", "1e3"]),
        (
            ["9007199254740993", "9007199254740992", "0.5"],
            ["0.5", "9007199254740992", "9007199254740993"],
        ),
        (["10", "9", "2.5"], [2.5, 9, 10]),
    ],
)
def test_a_cell_keeps_its_text(read, cells, categories):
    whole = read("".join(f"{cell},{row or 'row'}\n" for row, cell in enumerate(["code", *cells])))
    for table in (whole, whole[:1].concat(whole[1:])):
        assert table.text("code").tolist() == cells
        assert table.categories("code") == categories
        for encoded in (table.encode("code"), table.encode("code", categories)):
            assert [str(categories[code]) for code in encoded["code"]] == cells
    assert (
        whole.join(whole.rename({"row": "other"}), "code")["other"].tolist()
        == whole["row"].tolist()
    )


def test_a_join_does_not_guess_whether_two_spellings_are_one_code(read):
    padded, plain = read("id,a\n007,1\n008,2\n"), read("id,b\n7.0,3\n8.0,4\n")
    with pytest.raises(data.DataError, match=r"'007' in one table and '7\.0' in the other"):
        padded.join(plain, "id")
    assert padded.join({"id": [8], "b": [4]}, "id")["a"].tolist() == [2]
    assert read("id,a\n8,2\n").join(plain, "id")["b"].tolist() == [4]


@pytest.mark.parametrize(
    "text",
    [
        "31, red, tall, yes\n45, blue, short, no\n",
        "?, red, tall, 1\n45, blue, short, 0\n",
        "red,tall\nblue,short\nred,short\n",
        "2024-01-31,red\n2024-02-01,blue\n",
        "img_1.jpg,cat\nimg_22.jpg,dog\n",
        "cats/tom.jpg,cat\nf3a9.JPG,dog\nb0c.jpg,cow\n",
        "?,red,tall\n45,blue,short\n22,green,medium\n",
    ],
)
def test_a_first_row_like_the_others_is_not_taken_for_a_header(read, text):
    with pytest.raises(data.DataError, match=r"(?s)no header: row 1.*header=.*names="):
        read(text)
    names = list("abcd")[: text.partition("\n")[0].count(",") + 1]
    assert len(read(text, names=names)) == text.count("\n")


@pytest.mark.parametrize(
    ("name", "text", "rows"),
    [
        ("a.csv", "a|b,c\n1|2,3\n", [{"a|b": "1|2", "c": 3}]),
        ("a.csv", "a;b,c\nx;y,3\n", [{"a;b": "x;y", "c": 3}]),
        ("a.csv", "a;b, kg\nx;2,5\n", [{"a": "x", "b, kg": 2.5}]),
        ("a.csv", "a|b\n1|2\n", [{"a": 1, "b": 2}]),
        ("a.csv", "a|b\n1\n", [{"a|b": 1}]),
        ("a.tsv", 'a\tb\tc\n1\t"x\ny"\t2\n', [{"a": 1, "b": "x\ny", "c": 2}]),
        ("a.psv", "a|b,c\n1|x,y\n", [{"a": 1, "b,c": "x,y"}]),
        ("a.tsv", "a,b,c\td\nx,y,z\t1\n", [{"a,b,c": "x,y,z", "d": 1}]),
        ("a.csv", "town,area,2020\nOslo,3,4\n", [{"town": "Oslo", "area": 3, "2020": 4}]),
        ("a.csv", "Notes\n\na,b\nx,y\n", [{"a": "x", "b": "y"}]),
        ("a.csv", "name\nLee, Ann\nOtt, Bo\n", [{"name": "Lee, Ann"}, {"name": "Ott, Bo"}]),
        ("a.csv", 'a\nx,y\n"p, q"\nu,v,w\n', [{"a": "x,y"}, {"a": "p, q"}, {"a": "u,v,w"}]),
        ("a.csv", "price\n1,5\n2,5\n", [{"price": 1.5}, {"price": 2.5}]),
        ("a.tsv", "tags\na,b\nc,d\n", [{"tags": "a,b"}, {"tags": "c,d"}]),
    ],
)
def test_the_suffix_decides_the_delimiter_and_no_row_is_dropped(tmp_path, name, text, rows):
    (tmp_path / name).write_text(text)
    assert list(data.Table(tmp_path / name)) == rows


def test_a_first_row_that_may_be_a_title_or_a_header_is_asked_about(read):
    text = "tags\na,b\nc,d\n"
    with pytest.raises(data.DataError, match="header=1 or header=2"):
        read(text)
    assert list(read(text, header=1)) == [{"tags": "a,b"}, {"tags": "c,d"}]
    assert list(read(text, header=2)) == [{"a": "c", "b": "d"}]


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("quoting", [csv.QUOTE_NONE, csv.QUOTE_MINIMAL], ids=["raw", "quoted"])
def test_quotes_in_a_tab_separated_file_join_no_rows(tmp_path, quoting, place):
    cells = ['"Well', "plain", 'so it is"', '"No," she said', '"open']
    cells += ["two\nlines", "a\ttab"] * (quoting == csv.QUOTE_MINIMAL)
    rows = [["text", "n"], *([cell, number] for number, cell in enumerate(cells))]
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        quote = None if quoting == csv.QUOTE_NONE else '"'
        writer = csv.writer(file, delimiter="\t", quoting=quoting, quotechar=quote)
        writer.writerows(row[::-1] if place else row for row in rows)
    assert data.Table(tmp_path / "a.tsv").text("text").tolist() == cells


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_a_compressed_file(tmp_path, suffix, module):
    (path := tmp_path / f"a.csv.{suffix}").write_bytes(module.compress(CLEAN.encode()))
    assert list(data.Table(path)) == ROWS
    path.write_bytes(path.read_bytes()[:-12])
    with pytest.raises(data.DataError, match=r"Cannot read .*a\.csv"):
        data.Table(path)


def test_a_zip_file_must_hold_one_table(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("train.csv", CLEAN)
    assert list(data.Table(path)) == ROWS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("test.csv", CLEAN)
    with pytest.raises(data.DataError, match=r"'test\.csv'\] and not one file"):
        data.Table(path)


@pytest.mark.parametrize(
    ("cell", "fault"),
    [
        ("", "is empty"),
        ("NA", "holds 'NA', a missing value,"),
        ("nan", "holds 'nan', a missing value,"),
        ("#DIV/0!", "holds '#DIV/0!', a missing value,"),
        ("inf", "holds 'inf', which is not a number,"),
        ("3 kg", "holds '3 kg', which is not a number,"),
        ("1_0", "holds '1_0', which is not a number,"),
        ('"1,00"', "holds '1,00', which is not a number,"),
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


def test_a_last_row_is_kept_unless_it_is_both_called_a_total_and_one(read):
    assert len(read(CLEAN + "6,-23.75,oak\n")) == len(read(CLEAN + "7,1,total\n")) == 4
    assert len(read(CLEAN + "6,-23.75,total\n", footer=0)) == 4
    assert len(read("op,x\nsum,1\nmax,-1\nsum,2\nmin,-2\nsum,0\n")) == 5


def test_a_curly_apostrophe_makes_a_category_that_looks_like_another(read):
    with pytest.warns(pb.PullbackWarning, match="count as two categories"):
        read("name,n\nO'Neil,1\nO\u2019Neil,2\n").encode("name")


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
        ('a;b\n1;"x\n2;y\n', "(?s)row 2 .*quote"),
    ],
    ids=[
        "empty",
        "header alone",
        "long row",
        "late long row",
        "short row",
        "open quote",
        "early quote",
    ],
)
def test_a_damaged_file_is_refused_with_the_cause(read, text, message):
    with pytest.raises(pb.PullbackError, match=message):
        list(read(text))
