import functools
import gzip
import hashlib
import http.server
import re
import struct
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pooch
import pytest

from examples import (
    characters,
    digits,
    fashion_mnist,
    graph_network,
    hamiltonian,
    heat,
    rare_positives,
    recommender,
    spring,
    sweep,
    table,
)
from pullback import data
from tests.helpers import counting


def idx(values):
    shape = struct.pack(f">{values.ndim}I", *values.shape)
    return bytes([0, 0, 8, values.ndim]) + shape + values.astype(np.uint8).tobytes()


def printed(pattern, capsys):
    return [float(x) for x in re.search(pattern, capsys.readouterr().out).groups()]


@pytest.mark.draws
def test_digits_reaches_97_percent_and_writes_a_plot(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    digits.main()
    assert Path("runs/digits/curves.png").read_bytes().startswith(b"\x89PNG")
    assert printed(r"Held-out accuracy: (\S+)", capsys)[0] >= 0.97


def test_the_spring_that_was_observed_is_found_by_compiled_steps(capsys):
    with counting() as counts:
        spring.main()
    found = printed(r"Stiffness (\S+) .* damping (\S+)", capsys)
    assert found == pytest.approx([12, 0.8], abs=0.05)
    assert (counts.compiled_runs, counts.compilations <= 2) == (201, True)


def test_l_bfgs_takes_the_physics_informed_network_close_to_the_exact_solution(capsys):
    heat.main()
    adam, finished = printed(r"(?s)Adam.*?error (\S+).*L-BFGS.*error (\S+)", capsys)
    assert finished < min(0.01, adam / 4)


def test_the_chains_draw_from_the_exact_posterior(capsys):
    hamiltonian.main()
    rows = re.findall(r"(\S+) \+- (\S+) \(exactly (\S+) \+- (\S+)\)", capsys.readouterr().out)
    mean, spread, exact_mean, exact_spread = np.array(rows, float).T
    assert len(rows) == 3 and (abs(mean - exact_mean) < 0.05 * exact_spread).all()
    np.testing.assert_allclose(spread, exact_spread, rtol=0.03)


def test_two_percent_of_positives_are_ranked_first(capsys, tmp_path):
    rare_positives.main(["--run-dir", str(tmp_path)])
    precision, auroc = printed(r"Test average precision: (\S+), AUROC (\S+)", capsys)
    assert precision >= 0.8 and auroc >= 0.99


def test_a_sweep_goes_on_with_its_study_and_prunes_trials_that_lag(capsys, tmp_path):
    for trials in ("2", "7"):
        sweep.main(["--trials", trials, "--epochs", "3", "--folder", str(tmp_path)])
    pruned, accuracy = printed(r"(\d+) of 7 trials were pruned.\n.*accuracy (\S+)", capsys)
    epochs = [len(path.read_text().splitlines()) for path in tmp_path.glob("trial-*/log.jsonl")]
    assert len(epochs) == 7 and epochs.count(2) == pruned > 0 and accuracy > 0.9


ERRORS = r"RMS error of \w+: (\S+) \(always guessing the mean: (\S+)\)"


def test_the_sample_table_is_predicted_better_than_by_its_mean(capsys):
    table.main([])
    error, baseline = printed(ERRORS, capsys)
    assert error < 0.85 * baseline


def test_a_table_from_a_path_learns_a_linear_law(tmp_path, capsys):
    rows = [f"{3 * a - b + 100};{a};{b};1;x" for a in range(20) for b in range(20)]
    (path := tmp_path / "law.csv").write_text("\n".join(["A title", "y;a;b;one;note", *rows]))
    table.main([str(path), "--target", "y", "--drop", "note"])
    error, baseline = printed(ERRORS, capsys)
    assert error < 0.1 * baseline


def test_a_bad_table_ends_the_script_with_a_message(tmp_path):
    (path := tmp_path / "gap.csv").write_text("a,y\n1,2\n,3\n")
    result = subprocess.run([sys.executable, table.__file__, path], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("Column 'a' is empty in row 3")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Four small files in Fashion-MNIST's format: black images of class 0, and white of class 1."""
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "not installed")
    monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
    (folder := tmp_path / "files").mkdir()
    labels = np.arange(4) % 2
    images = 255 * labels[:, None, None] * np.ones((28, 28))
    for name in fashion_mnist.SHA256:
        (folder / name).write_bytes(gzip.compress(idx(images if "images" in name else labels)))
    return folder


@pytest.fixture
def requests(folder, monkeypatch):
    """Serve the folder in place of GitHub, and list the paths that are asked for."""
    paths = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            paths.append(self.path)

    sums = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}
    handler = functools.partial(Handler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(fashion_mnist, "SHA256", sums)
        monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield paths
        server.shutdown()


def test_fashion_files_are_read_as_scaled_images_and_labels(folder):
    images, labels = fashion_mnist.read_part(folder, "train")
    assert (images.shape, images.dtype) == ((4, 28, 28, 1), np.float32)
    assert images.mean(axis=(1, 2, 3)).tolist() == labels.tolist() == [0, 1, 0, 1]


def test_fashion_prefers_debians_files_and_keeps_no_run_folder_unless_asked(
    folder, requests, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", folder)
    monkeypatch.chdir(tmp_path)
    fashion_mnist.main([])
    assert re.search(r"Test accuracy: [01]\.\d+\n.*compilations", capsys.readouterr().out)
    assert (requests, list(tmp_path.iterdir())) == ([], [folder])
    fashion_mnist.main([str(folder), "--run-dir", "run"])
    assert (tmp_path / "run" / "log.jsonl").is_file()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b"<html>", "Not a gzipped file"),
        (gzip.compress(idx(np.zeros(4)))[:-9], "ended before"),
        (gzip.compress(idx(np.zeros((4, 1)))), "not an IDX file"),
        (gzip.compress(idx(np.zeros(4))[:-1]), r"3 values for the shape \(4,\)"),
        (gzip.compress(idx(np.zeros(5))), "5 labels"),
        (gzip.compress(idx(np.full(4, 10))), "up to 10"),
    ],
    ids=["missing", "web page", "cut archive", "wrong axes", "cut values", "too many", "class 10"],
)
def test_a_missing_or_damaged_fashion_file_is_named(folder, content, message):
    (path := folder / "t10k-labels-idx1-ubyte.gz").unlink()
    if content:
        path.write_bytes(content)
    with pytest.raises(data.DataError, match=f"t10k.*{message}"):
        fashion_mnist.main([str(folder)])


def test_fashion_is_downloaded_once_and_again_if_damaged(folder, requests):
    cache = fashion_mnist.download()
    (cache / "t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    fashion_mnist.download()
    assert requests[4:] == ["/t10k-labels-idx1-ubyte.gz"]
    for path in folder.iterdir():
        assert (cache / path.name).read_bytes() == path.read_bytes()


def test_a_wrong_or_failed_download_is_refused(folder, requests, tmp_path):
    (path := folder / "t10k-labels-idx1-ubyte.gz").write_bytes(b"changed")
    with pytest.raises(data.DataError, match=r"Cannot download .*t10k-labels.*SHA256"):
        fashion_mnist.main([])
    assert not list((tmp_path / "cache").rglob(path.name))
    path.unlink()
    with pytest.raises(data.DataError, match=r"Cannot download .*t10k-labels.*404"):
        fashion_mnist.main([])


def test_the_character_lstm_learns_real_text_in_compiled_code(capsys):
    with counting() as counted:
        characters.main(["--steps", "100", "--width", "32"])
    bits, baseline = printed(r"a character: (\S+) \(from frequencies alone: (\S+)\)", capsys)
    assert bits < 0.85 * baseline
    assert counted.compiled_runs >= 100
    assert counted.compilations < 20


def test_the_recommender_comes_close_to_the_noise(capsys):
    recommender.main()
    assert recommender.NOISE < printed(r"RMS error: (\S+)", capsys)[0] < 0.34


def test_the_graph_network_finds_which_nodes_are_near(capsys):
    graph_network.main()
    assert printed(r"Held-out accuracy: (\S+)", capsys)[0] > 0.98
