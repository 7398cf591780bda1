import tomllib
import traceback
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import pullback as pb
from pullback import config
from pullback.config import ConfigError
from pullback.train._reporters import webhook

CONFIGS = Path(__file__).parents[2] / "configs"
LINE = """\
seed = 0
epochs = 2
run_dir = "run"
progress = false
model = { type = "nn.Linear", args = [1, 1], bias = false, weight_init = { import = "pb.zeros" } }
optimizer = { type = "optim.SGD", lr = 0.25 }
loss = { import = "nn.mse_loss" }
train = { type = "data.Loader", source = { type = "tuple", args = ["${xy}"] }, batch_size = 1 }
xy = [{ type = "pb.asarray", args = [[[1.0]]] }, { type = "pb.asarray", args = [[[8.0]]] }]
"""


def weight_of(learner):
    return float(learner.model.weight[0, 0])


def saved(name):
    return tomllib.loads(Path("run", name).read_text())


def test_a_search_trains_each_override_afresh(written):
    base = written(LINE).override({"run_dir": None})
    # Each step takes w to w + 2 lr (8 - w).
    weights = [weight_of(base.override({"optimizer.lr": lr}).train()) for lr in (0.25, 0.125)]
    assert weights == [6, 3.5]


def test_the_resolved_config_repeats_the_run_without_its_sources(written):
    written(LINE, "base.toml")
    first = written('include = "base.toml"').override({"optimizer.lr": 0.125}).train()
    Path("base.toml").unlink()
    again = config.load("run/resolved.toml", {"run_dir": "other"}).train()
    assert again.history == first.history and weight_of(again) == 3.5


def test_each_config_that_a_run_has_trained_under_is_kept(written):
    written(LINE).train()
    assert weight_of(config.load("run.toml", {"epochs": 3}).train()) == 7
    assert saved("resolved.toml")["epochs"] == 3
    assert saved("resolved-earlier/until-step-2.toml")["epochs"] == 2

    with pytest.raises(ValueError, match="no longer fits"):
        config.load("run.toml", {"model.args.1": 2, "epochs": 4}).train()
    config.load("run.toml", {"resume": False, "epochs": 1}).train()
    assert [saved(x)["epochs"] for x in ("earlier-1/resolved.toml", "resolved.toml")] == [3, 1]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("optimizer =", "optimiser =", r"(?s)run\.toml:6.*Did you mean 'optimizer'"),
        ("seed =", "sede =", "Did you mean 'seed'"),
        ("epochs = 2", "", "'epochs' or 'steps'"),
        ("epochs = 2", 'epochs = "two"', r"(?s)'two'.*run\.toml:2"),
        ('{ import = "nn.mse_loss" }', '"mse_loss"', r'(?s)toml:7.*{ import = "nn.mse_loss" }'),
        ("optimizer = {", 'optimizer = "SGD" # {', '{ type = "optim.SGD" }'),
    ],
)
def test_a_mistake_at_the_top_level_is_found_before_anything_is_written(written, old, new, said):
    with pytest.raises(ConfigError, match=said):
        written(LINE.replace(old, new)).train()
    assert not Path("run").exists()


def test_an_entry_that_nothing_reads_is_a_warning_and_overriding_it_an_error(written):
    spare = written(LINE + "rate = 0.1").override({"run_dir": None})
    with pytest.warns(pb.PullbackWarning, match=r"'rate' \(run\.toml:10"):
        spare.train()
    with pytest.raises(ConfigError, match="no effect"):
        spare.override({"rate": 1}).train()


def accuracy(name, **overrides):
    learner = config.load(CONFIGS / name, {"run_dir": None, "progress": False, **overrides}).train()
    return learner.history[-1]["valid/accuracy"]


def test_the_config_for_digits_learns():
    assert accuracy("digits.toml", epochs=3, width=16) > 0.85


def test_the_config_for_a_table_learns_its_sample_and_takes_other_files(tmp_path):
    assert accuracy("table.toml") > 0.9
    rows = [f"row {n};{'ab'[n % 2]};{1000 + 50 * (n % 2) + n % 7};{n % 3}" for n in range(300)]
    (file := tmp_path / "own.csv").write_text("\n".join(["id;kind;mass;noise", *rows]))
    assert accuracy("table.toml", file=file, target="kind", ignore=["id"], epochs=3) == 1


def test_the_config_for_images_tells_red_from_green(tmp_path):
    generator = np.random.default_rng(0)
    for n in range(20):
        pixels = generator.integers(0, 80, (10 + n, 12, 3), np.uint8)
        pixels[..., n % 2] += 150
        (folder := tmp_path / ["red", "green"][n % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{n}.png")
    assert accuracy("images.toml", folder=tmp_path, size=8, batch_size=4, epochs=4) == 1


HOOK = "http://127.0.0.1:9/T0/s3cr3t"


@pytest.mark.parametrize(
    "entries",
    [
        f'callbacks = [{{ type = "train.Webhook", url = "{HOOK}-1" }}]',
        f'callbacks = [{{ type = "train.Webhook", args = ["${{hook}}"] }}]\nhook = "{HOOK}-2"',
        'callbacks = [{ type = "train.Webhook", url = "http://127.0.0.1:9/${x}" }]\nx = "s3cr3t"',
    ],
    ids=["in place", "by reference", "in parts"],
)
def test_a_webhooks_url_is_not_saved_and_the_saved_config_goes_on(written, entries, monkeypatch):
    posts = []
    monkeypatch.setattr(webhook, "_send", lambda url, *_: posts.append(url))
    base = written(LINE + entries)
    assert "s3cr3t" not in str(base)
    base.train()
    assert posts and all("s3cr3t" in url for url in posts)
    posts.clear()
    with pytest.warns(pb.PullbackWarning, match="lacks the webhook's URL"):
        assert config.load("run/resolved.toml", {"epochs": 3}).train().epoch == 3
    assert not posts
    files = [path for path in Path("run").rglob("*") if path.is_file()]
    assert not [path for path in files if b"s3cr3t" in path.read_bytes()]


@pytest.mark.parametrize(
    "entries",
    [
        f'callbacks = [{{ type = "train.Webhook", url = "{HOOK}-3 }}]',
        f'callbacks = [{{ type = "train.Webhook", url = "{HOOK}-4", trigger = "{HOOK}-4" }}]',
        'valid = { type = "int", args = ["ftp://me:s3cr3t@127.0.0.1/data"] }',
    ],
)
def test_an_error_in_a_config_shows_no_secret(written, entries):
    with pytest.raises(ConfigError) as caught:
        written(LINE + entries).train()
    assert "s3cr3t" not in "".join(traceback.format_exception(caught.value))


def test_a_stores_password_is_not_saved_and_is_asked_for_again(written):
    text = LINE.replace('"run"', '"ftp://me:${word}@127.0.0.1:9/run"') + 'word = "s3cr3t"'
    shown = str(written(text))
    assert "s3cr3t" not in shown
    with pytest.raises(ConfigError, match="secret left out"):
        written(shown).train()
