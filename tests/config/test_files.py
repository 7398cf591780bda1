import pytest

from pullback import config
from pullback.config import ConfigError

TEXT = 'name = "café"\n[optimizer]\ntype = "optim.SGD"\nlr = 0.5\nmomentum = 0.9\n'


def test_paths_in_an_included_file_start_from_that_file(written, tmp_path):
    written('deep = "${here}/x.csv"', "parts/deep.toml")
    written('include = "deep.toml"\nplain = "y.csv"', "parts/base.toml")
    loaded = written('include = ["parts/base.toml"]\nown = "${here}"')
    assert loaded["deep"] == str(tmp_path / "parts/x.csv")
    assert (loaded["plain"], loaded["own"]) == ("y.csv", str(tmp_path))


def test_tables_merge_unless_their_type_changes(written):
    written(TEXT, "base.toml")
    assert written('include = "base.toml"\noptimizer.lr = 0.1')["optimizer"].momentum == 0.9
    adam = written('include = "base.toml"\noptimizer.type = "optim.Adam"')["optimizer"]
    assert (type(adam).__name__, adam.lr) == ("Adam", 1e-3)


def test_a_file_that_is_included_twice_undoes_nothing(written):
    written("x = 0\ny = 0", "base.toml")
    written('include = "base.toml"\nx = 1', "a.toml")
    written('include = "base.toml"\ny = 2', "b.toml")
    loaded = written('include = ["a.toml", "b.toml"]')
    assert (loaded["x"], loaded["y"]) == (1, 2)


def test_a_mistake_names_the_file_that_made_it(written):
    written(TEXT.replace("momentum", "momentun"), "base.toml")
    with pytest.raises(ConfigError, match=r"base\.toml:5, in optimizer\.momentun"):
        written('include = "base.toml"\n[optimizer]\nlr = 1')["optimizer"]
    with pytest.raises(ConfigError, match=r"(?s)read bsae.*run\.toml:2.*mean base\.toml"):
        written('\ninclude = "bsae.toml"')


def test_files_that_include_each_other_are_an_error(written):
    written("", "a.toml")
    written('include = "a.toml"', "b.toml")
    with pytest.raises(ConfigError, match=r"a\.toml -> b\.toml -> a\.toml"):
        written('include = "b.toml"', "a.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_endings_change_nothing(written, encoding, ending):
    loaded = written(TEXT.replace("\n", ending).encode(encoding))
    assert (loaded["name"], loaded["optimizer.lr"]) == ("café", 0.5)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (TEXT.encode("utf-16"), "save it as UTF-8"),
        ("x = 1".encode("utf-16-le"), "save it as UTF-8"),
        (TEXT.encode("cp1252"), "save it as UTF-8"),
        ("x = 1\ny = \u201cz\u201d", r"(?s)run\.toml:2.*LEFT DOUBLE QUOTATION MARK"),
        ("x =\u00a01", "NO-BREAK SPACE"),
        ("x = 1\nlr = 0,5", r"(?s)run\.toml:2.*'lr = 0,5'"),
        ("x = [1,", "end of document"),
        ("#" * (2**20 + 1), "over 1 MiB"),
        ("x = " + "[" * 70 + "]" * 70, "nests over 64"),
        ("include = 3", "names of files"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_gets_its_cause_named(written, content, said):
    with pytest.raises(ConfigError, match=said):
        written(content)


def test_a_folder_is_no_config(tmp_path):
    with pytest.raises(ConfigError, match="Is a directory"):
        config.load(tmp_path)
