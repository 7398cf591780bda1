"""What depends on the operating system. Other systems' rules are tested here by their logic."""

import ast
import io
import re
import sys
from pathlib import Path

import pytest

import pullback as pb
from pullback import train
from pullback._base.extras import install_command
from pullback._base.system import files, machine, paths, processes
from pullback._cluster import meetings
from tests.train.toy import at, scalar_learner

PACKAGE = Path(pb.__file__).parent
# What some system lacks, or does in another way.
NOT_PORTABLE = re.compile(
    r"""sys\.platform|os\.name\b|os\.(fork|register_at_fork|kill|setsid|sched_|sysconf|get[ug]id)
    |os\.(open\((?!os\.devnull)|fsync|rename|replace|link|symlink|uname|pread|pwrite)|\b_at_fork|preexec_fn
    |start_new_session|signal\.(alarm|setitimer|pthread_|SIG(?!INT\b|TERM\b|_))|MADV_|\.madvise
    |time\.(CLOCK_|clock_)|ctypes\.(CDLL|WinDLL|windll|c_u?long\b)|["']/(proc|sys|dev|tmp)\b
    |(import|from)\ (fcntl|resource|termios|pwd|pty|msvcrt|_winapi|winreg)\b""",
    re.VERBOSE,
)


@pytest.fixture(scope="module")
def sources():
    return {x.relative_to(PACKAGE).as_posix(): x.read_text("utf-8") for x in PACKAGE.rglob("*.py")}


def test_only_one_package_depends_on_the_system(sources):
    users = {name: found[0] for name, x in sources.items() if (found := NOT_PORTABLE.search(x))}
    assert "_base/system/files.py" in users
    assert {name: x for name, x in users.items() if not name.startswith("_base/system/")} == {}


def test_no_text_file_has_the_systems_own_encoding(sources):
    def lacks_encoding(call):
        name = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        texts = [x.value for x in call.args if isinstance(x, ast.Constant)]
        if {"utf-8", "ascii"} & {*texts} or "encoding" in [x.arg for x in call.keywords]:
            return False
        is_builtin = isinstance(call.func, ast.Name) and name == "open"
        modes = [x for x in texts if re.fullmatch(r"[rwaxbt+]{1,3}", str(x))] or ["r"] * is_builtin
        return name in ("read_text", "write_text") or (
            name == "open" and "b" not in [*modes, "b"][0]
        )

    calls = [
        (name, node)
        for name, text in sources.items()
        if re.search(r"open\(|_text\(", text)
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call)
    ]
    assert [f"{name}:{call.lineno}" for name, call in calls if lacks_encoding(call)] == []


def test_nothing_says_to_install_the_name_that_is_not_ours(sources):
    assert install_command("onnx") == 'pip install "onnx>=1.18"'
    assert "pullback" not in install_command("pretrained")
    examples = Path(__file__).parents[2].glob("examples/*.*")
    texts = {**sources, **{x.name: x.read_text("utf-8") for x in examples}}
    assert [name for name, x in texts.items() if re.search(r"install \W*pullback", x)] == []


@pytest.mark.parametrize(
    ("mask", "spans_groups", "cores"),
    [(0xFF, True, 8), (0xFF, False, 4), (0b11, True, 1), (0b110, False, 2)],
)
def test_cores_on_windows_follow_groups_and_affinity(mask, spans_groups, cores):
    every = [(group, 0b11 << 2 * core) for group in (0, 1) for core in range(4)]
    assert machine._windows_cores(every, 1, mask, spans_groups) == cores


@pytest.mark.parametrize(
    ("levels", "cores"),
    [({"Performance": 8, "Efficiency": 2}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, 10)],
)
def test_apples_efficiency_cores_are_left_out(levels, cores):
    values = {"hw.physicalcpu": bytes([10, 0, 0, 0]), "hw.nperflevels": bytes([len(levels)])}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = f"{name}\0".encode()
        values[f"hw.perflevel{level}.physicalcpu"] = bytes([count, 0, 0, 0])
    assert machine._apple_cores(lambda name: values.get(name, b"")) == cores


def test_this_machine_has_cores_and_memory():
    assert 1 <= machine.cores() <= machine.host_cores() <= 4096
    assert 2**28 < machine.memory() < 2**48


@pytest.mark.parametrize(
    ("location", "folder", "name"),
    [
        (r"C:\runs\a.safetensors", "C:/runs/", "a.safetensors"),
        (r"\\host\share\a", "//host/share/", "a"),
        ("C://a", "C://", "a"),
        (r"s3://bucket/odd\name", "s3://bucket/", r"odd\name"),
    ],
)
def test_a_path_of_windows_is_split_at_either_slash(location, folder, name, monkeypatch):
    monkeypatch.setattr(paths, "_IS_WINDOWS", True)
    assert paths.split(location) == (folder, name)
    assert paths.is_remote(location) == location.startswith("s3")


def test_names_that_windows_would_misread_are_refused(monkeypatch):
    monkeypatch.setattr(paths, "_IS_WINDOWS", True)
    for name in ("12:30", "lr=?", "aux", "NUL.safetensors", "com1", "run.", "run "):
        with pytest.raises(ValueError, match=re.escape(f"does not allow the name {name!r}")):
            paths.require_valid(name)
    for name in ("..", ".hidden", "auxiliary", "a.con", "lr=0.1, wide", "été"):
        paths.require_valid(name)


def test_a_long_path_of_windows_takes_the_form_without_a_limit():
    long = "x" * 200
    assert paths._unlimited(r"C:\runs") == r"C:\runs"
    assert paths._unlimited(rf"C:\{long}") == rf"\\?\C:\{long}"
    assert paths._unlimited(rf"\\host\share\{long}") == rf"\\?\UNC\host\share\{long}"


@pytest.mark.parametrize(("is_windows", "tries"), [(True, 4), (False, 1)])
def test_only_windows_tries_a_refused_file_again(is_windows, tries, monkeypatch):
    def refuse():
        calls.append(1)
        raise PermissionError(13, "Access is denied", "a")

    calls = []
    monkeypatch.setattr(files, "_IS_WINDOWS", is_windows)
    monkeypatch.setattr(files, "_PAUSES", [0] * 3)
    with pytest.raises(PermissionError) as raised:
        files.patiently(refuse)
    assert (len(calls), "may have it open" in str(raised.value)) == (tries, is_windows)


def test_a_name_outside_the_code_page_of_a_pipe_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    reporting = at("after_loss", lambda _: train.report(λ=1.0))
    scalar_learner([1], callbacks=[reporting], progress=True).fit(epochs=1)
    assert rb"\u03bb" in pipe.buffer.getvalue()


def test_several_ranks_are_refused_where_they_cannot_meet(monkeypatch):
    monkeypatch.setattr(processes, "CAN_BE_RANKS", False)
    with pytest.raises(pb.PullbackError, match="cannot train together on Windows"):
        meetings.link.__wrapped__()
