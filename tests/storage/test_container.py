import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from pullback._base.errors import DamagedFileError, FormatError
from pullback._storage.container import Format
from pullback._storage.folder import Folder

NOTE = Format("note", version=2)
ARRAYS = {
    "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    "scalar": np.array(2**63, np.uint64),
    "empty": np.zeros((0, 3), bool),
    "half": np.array([1.5], ml_dtypes.bfloat16),
}


@pytest.fixture
def content(tmp_path):
    NOTE.write(tmp_path / "note", {"text": "é"}, ARRAYS)
    return (tmp_path / "note").read_bytes()


def test_content_and_arrays_come_back(content):
    note, arrays = NOTE.read(content, "note")
    assert note == {"text": "é"}
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


def test_a_flipped_bit_anywhere_is_noticed(content):
    for position in range(len(content)):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        with pytest.raises(DamagedFileError):
            NOTE.read(bytes(damaged), "note")


def test_only_this_kind_and_no_newer_version_is_read(content):
    assert Format("note", version=3).read(content, "note")[0] == {"text": "é"}
    with pytest.raises(FormatError, match="holds a note, not a graph"):
        Format("graph", version=2).read(content, "note")
    with pytest.raises(FormatError, match=r"version 2.*up to version 1"):
        Format("note", version=1).read(content, "note")


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def fail(path):
        path.write_bytes(b"half")
        raise OSError("no room")

    folder = Folder(tmp_path)
    folder.write("file", b"old")
    with pytest.raises(OSError, match=r"Cannot write .*file: no room"):
        folder.write_with("file", fail)
    assert (os.listdir(tmp_path), folder.read("file"), folder.read("x")) == (["file"], b"old", None)


def test_a_container_has_the_permissions_of_any_other_file(tmp_path, content):
    (tmp_path / "other").touch()
    assert (tmp_path / "note").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_equal_content_gives_equal_bytes(tmp_path, content):
    for _ in range(20):
        NOTE.write(tmp_path / "again", {"text": "é"}, ARRAYS)
        assert (tmp_path / "again").read_bytes() == content


def test_a_file_is_saved_to_a_path_or_a_store(tmp_path):
    for url in (tmp_path / "new" / "note", f"memory://{tmp_path.name}/note"):
        NOTE.save(url, [1], {})
        assert NOTE.load(url) == ([1], {})


def test_a_missing_or_foreign_file_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no file"):
        NOTE.load(tmp_path / "note")
    for foreign in (b"", b"PK\x03\x04 and so on", safetensors.numpy.save({"x": np.ones(1)})):
        (tmp_path / "note").write_bytes(foreign)
        with pytest.raises(FormatError, match="is no note"):
            NOTE.load(tmp_path / "note")


def test_plain_safetensors_are_read_where_they_are_accepted():
    content, arrays = Format("note", 1, accepts_plain=True).read(
        safetensors.numpy.save({"x": np.ones(1)}), "plain"
    )
    assert (content, arrays["x"].tolist()) == (None, [1])
