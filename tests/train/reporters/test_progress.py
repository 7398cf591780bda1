import os
import re
import sys
from pathlib import Path

import pexpect
import pyte
import pytest
from jupyter_client.manager import run_kernel

from pullback import train
from pullback.train._reporters import progress, text
from tests.train.callbacks.toy import BATCHES, Crash, Scores, crash_at, learner_with

ROOT = Path(__file__).parents[3]

# Each batch takes 40 seconds of a made-up clock.
SCRIPT = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from pullback import train
from pullback.train._reporters import progress
from tests.train.callbacks.toy import learner_with

clock = [0]
progress.monotonic = lambda: clock[0]

def meddle(event, learner):
    if event == "before_batch":
        clock[0] += 40
        train.report(**{{"<b>[red]": 1}})
        if learner.training and learner.step == 6:
            print("mine [/bold] :smile:", flush=True)
            if sys.stdin.isatty():
                sys.stdin.readline()

learner_with(meddle, train.PrintedTable(["valid/loss"]), progress=True).fit(epochs=2)
"""
TABLE = [["epoch", "step", "valid/loss"], ["1", "4"], ["mine", "[/bold]", ":smile:"], ["2", "8"]]


def assert_is_the_table(lines):
    assert len(lines) == len(TABLE)
    assert [line.split()[: len(row)] for line, row in zip(lines, TABLE, strict=True)] == TABLE


@pytest.fixture
def slow_batches(monkeypatch):
    """A callback that makes each batch take 40 seconds."""
    clock = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: clock[0])

    def tick(event, learner):
        clock[0] += 40 * (event == train.Event.BEFORE_BATCH)

    return tick


def test_a_pipe_gets_plain_lines_with_the_rate_and_the_time_left(slow_batches, capsys):
    learner = learner_with(slow_batches, progress=True)
    learner.valid = None
    learner.fit(epochs=2)
    output = capsys.readouterr().out
    assert not re.search(r"[\r\x1b]", output)
    assert "epoch 1/2 train  2/4  4:00 left  40.0 s/batch  loss " in output
    loss = learner.history[-1]["train/loss"]
    assert f"epoch 2/2 train  4/4  0:00 left  40.0 s/batch  loss {loss:.4f}\n" in output


def test_the_time_left_follows_a_goal_in_steps(slow_batches, capsys):
    learner = learner_with(slow_batches, progress=True)
    learner.fit(steps=3)
    *_, line, _, last = capsys.readouterr().out.splitlines()
    assert line.startswith("epoch 1 step 2/3 train  2/4  0:40 left")
    assert last == f"step 3, within epoch 1:  train/loss {learner.recent()['train/loss']:.4f}"


def test_the_time_left_counts_validation_and_forgets_a_slow_start(slow_batches, capsys):
    def slow_start(event, learner):
        if learner.epoch == 0:
            slow_batches(event, learner)

    learner_with(slow_batches, slow_start, progress=True).fit(epochs=6)
    # An epoch of eight batches takes 320 seconds, and one and three quarters are left.
    assert "epoch 5/6 train  1/4  9:20 left" in capsys.readouterr().out


def test_a_stream_has_a_time_left_from_its_second_epoch(slow_batches, capsys):
    class Stream:
        def __iter__(self):
            return iter(BATCHES)

    run = train.Run({}, callbacks=[slow_batches])
    for _ in run.batches(Stream(), epochs=3):
        pass
    output = capsys.readouterr().out
    assert "epoch 1/3 train  2  40.0 s/batch\n" in output
    assert "epoch 2/3 train  2  4:00 left  40.0 s/batch\n" in output


def test_the_table_is_aligned_and_goes_on_after_a_resume(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "monotonic", lambda: 0)

    def script(step):
        callbacks = Scores(1e-7, -12345.6, 0.5), crash_at(step)
        learner_with(*callbacks, progress=True, run_dir=tmp_path).fit(epochs=3)

    with pytest.raises(Crash):
        script(9)
    script(None)
    lines = [x for x in capsys.readouterr().out.splitlines() if re.match(r"epoch| +\d", x)]
    assert [line.split()[0] for line in lines] == ["epoch", "1", "2", "epoch", "3"]
    assert [line.split()[4] for line in lines[:3]] == ["cost", "1.00e-07", "-1.23e+04"]
    assert len({len(line) for line in lines}) == 1


def test_a_quiet_run_prints_nothing(slow_batches, capsys):
    learner_with(slow_batches, train.EarlyStopping(patience=1, min_delta=99)).fit(epochs=3)
    assert tuple(capsys.readouterr()) == ("", "")


def test_control_characters_in_names_are_spelt_out():
    assert text.named_numbers({"a\x1b[2J\né": 1}) == [r"a\x1b[2J\né 1"]


@pytest.mark.parametrize("width", [50, 120])
def test_a_terminal_shows_one_line_below_the_output_and_removes_it(width):
    screen = pyte.Screen(width, 24)
    feed = pyte.Stream(screen).feed

    def shown():
        return [line.rstrip() for line in screen.display if line.strip()]

    environment = {key: x for key, x in os.environ.items() if key not in ("COLUMNS", "LINES")}
    with pexpect.spawn(
        sys.executable,
        ["-c", SCRIPT],
        env=environment | {"TERM": "xterm", "PYTHONUTF8": "1"},
        dimensions=(24, width),
        encoding="utf-8",
        echo=False,
        timeout=300,
    ) as child:
        child.expect(
            r"(?s)mine.*2/4(.*red\] 1.0000)?" if width < 100 else r"(?s)mine.*red\] 1.0000"
        )
        feed(child.before + child.after)
        assert len(shown()) == 4
        assert shown()[-1].startswith("epoch 2/2 train ━━━━━━━━────────  2/4")
        assert width < 100 or "<b>[red] 1.0000" in shown()[-1]
        child.sendline()
        feed(child.read())
    assert child.exitstatus == 0
    assert_is_the_table(shown())
    assert not screen.cursor.hidden


@pytest.mark.filterwarnings("ignore::DeprecationWarning:jupyter_client")
def test_a_notebook_gets_one_output_that_is_updated_and_then_emptied(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    messages = []
    with run_kernel(startup_timeout=300) as kernel:
        reply = kernel.execute_interactive(SCRIPT, output_hook=messages.append, timeout=300)
    assert reply["content"]["status"] == "ok"

    def contents(kind):
        return [message["content"] for message in messages if message["msg_type"] == kind]

    assert_is_the_table("".join(each["text"] for each in contents("stream")).splitlines())
    (display,), (*updates, last) = contents("display_data"), contents("update_display_data")
    assert all(each["transient"] == display["transient"] for each in [*updates, last])
    page = updates[1]["data"]["text/html"]
    assert page.startswith('<progress value="0.500"')
    assert "40.0 s/batch" in page and "&lt;b&gt;[red]" in page
    assert last["data"] == {"text/plain": ""}
