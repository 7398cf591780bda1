"""Files that are open, and names that are long or odd, which Windows treats in its own way."""

import os
import threading
from pathlib import Path

import numpy as np
import pytest

import pullback as pb
from pullback import nn
from pullback._base.system import files
from pullback._storage.container import Format
from pullback._storage.folder import Folder
from pullback.train._resume.store import Store, name_of
from tests.train.toy import at, classifier, fitted, outcome

NOTE = Format("note", version=1)


def test_a_file_that_we_have_open_or_mapped_can_be_removed_and_its_name_used_again(tmp_path):
    folder = Folder(tmp_path)
    NOTE.save(tmp_path / "a", None, {"x": np.arange(3)})
    with folder.fetch("a") as file:
        _, arrays = NOTE.map(tmp_path / "a")
        folder.remove("a")
        assert folder.names() == []
        folder.write("a", b"new")
        assert (file.read(9)[8:], arrays["x"].tolist()) == (b"{", [0, 1, 2])
    del arrays
    with folder.locked():
        assert set(os.listdir(tmp_path)) - {".lock"} == {"a"}


@pytest.mark.parametrize("how", ["write", "write_from"])
def test_no_byte_is_taken_for_a_line_break_or_the_end_of_a_text(tmp_path, how):
    folder, data = Folder(tmp_path), b"one\r\ntwo\n\x1a"
    folder.write("a", data) if how == "write" else folder.write_from("a", 0, data)
    assert folder.read("a") == (tmp_path / "a").read_bytes() == data


def test_a_folder_moves_with_a_file_that_we_have_open(tmp_path):
    folder = Folder(tmp_path)
    folder.write("inner/a", b"1")
    with folder.fetch("inner/a") as file:
        folder.move_aside(["inner"], "earlier")
        assert file.read() == folder.read("earlier-1/inner/a") == b"1"
    assert folder.names() == ["earlier-1"]


def test_weights_are_saved_over_the_file_that_they_came_from(tmp_path):
    first, second = nn.Linear(2, 3), nn.Linear(2, 3)
    nn.save_weights(first, path := tmp_path / "weights.safetensors")
    nn.load_weights(second, path)
    second.bias += 1
    nn.save_weights(second, path)
    nn.load_weights(first, path)
    assert first.bias.tolist() == second.bias.tolist()


@pytest.mark.parametrize("name", ["é λ 名", "/".join(["x" * 90] * 3)], ids=["foreign", "long"])
def test_a_run_resumes_in_a_folder_of_any_name(tmp_path, name):
    classifier(tmp_path / name).fit(epochs=1)
    learner = fitted(
        classifier(tmp_path / name, at("before_epoch", (epochs := []).append)), epochs=2
    )
    assert (outcome(learner), len(epochs)) == (outcome(fitted(classifier(), epochs=2)), 1)


def test_a_file_url_names_a_local_folder(tmp_path):
    Folder(tmp_path.as_uri()).write("a", b"1")
    assert (tmp_path / "a").read_bytes() == b"1"


@pytest.mark.windows
def test_a_drive_is_no_scheme_and_its_root_is_not_its_working_folder():
    assert Folder("C://runs").local_path == Path(r"C:\runs")
    assert Folder("Z:/").local_path == Path("Z:\\")


@pytest.mark.windows
def test_a_time_with_colons_is_refused_as_a_name(tmp_path):
    with pytest.raises(pb.PullbackError, match="without colons"):
        classifier(tmp_path / "12:30")
    with pytest.raises(pb.PullbackError, match="without colons"):
        nn.save_weights(nn.Linear(2, 3), tmp_path / "at 12:30.safetensors")


@pytest.mark.windows
def test_a_write_waits_for_another_reader_and_then_says_why_it_failed(tmp_path, monkeypatch):
    (folder := Folder(tmp_path)).write("a", b"1")
    threading.Timer(0.05, (tmp_path / "a").open("rb").close).start()
    folder.write("a", b"2")
    monkeypatch.setattr(files, "_PAUSES", [0])
    with (tmp_path / "a").open("rb"), pytest.raises(OSError, match="may have it open"):
        folder.write("a", b"3")
    assert folder.read("a") == b"2"


@pytest.mark.windows
def test_a_snapshot_that_another_program_holds_stops_no_run_and_goes_later(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PAUSES", [0])
    store = Store(Folder(tmp_path))
    names = [name_of("run", number, number) for number in (1, 2, 3)]

    def write(number):
        store.write(names[number], {}, {}, stale=names[:number][-1:])
        store.wait()
        return store.names()

    write(0)
    with (tmp_path / "snapshots" / names[0]).open("rb"):
        assert write(1) == names[:2]
    assert write(2) == names[2:]
