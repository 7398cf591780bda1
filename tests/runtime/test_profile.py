import json
import time

import numpy as np
import pytest

import pullback as pb
from pullback import data, nn, optim, train


def slowly(batches):
    for batch in batches:
        time.sleep(0.01)
        yield batch


def fit():
    pb.random.seed(0)
    model = nn.Sequential(nn.Linear(64, 512), pb.tanh, nn.Linear(512, 16))
    samples = np.ones((768, 64), np.float32), np.zeros((768, 16), np.float32)
    batches = slowly(data.Loader(samples, batch_size=256))
    train.Learner(model, optim.SGD(0.1), nn.mse_loss, batches, progress=False).fit(epochs=1)
    return np.asarray(model[0].weight)


def test_a_profile_accounts_for_layers_data_and_all_the_time(tmp_path):
    with pb.profile() as profile:
        weight = fit()
    np.testing.assert_array_equal(weight, fit())
    rows = {row.name: row for row in profile.rows("layer")}
    # Three steps, each with the first layer's product and that of its weight's gradient.
    first = rows["model.0"]
    assert first.gflops * 1e9 * first.seconds == pytest.approx(3 * 2 * 2 * 256 * 64 * 512)
    assert rows["(waiting for data)"].calls == 3
    assert rows["(waiting for data)"].seconds >= 0.03
    assert sum(row.seconds for row in rows.values()) == pytest.approx(profile.seconds)
    assert any("test_profile.py:" in row.name for row in profile.rows("line"))
    assert "GFLOP/s" in repr(profile)

    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["ph"] for event in events} == {"X"}
    assert 0 <= events[0]["ts"] < events[-1]["ts"] + events[-1]["dur"] <= 1e6 * profile.seconds


def test_a_profile_groups_in_three_ways_only():
    with pb.profile() as profile:
        pass
    with pytest.raises(ValueError, match="'kernel', 'layer', 'line', not 'module'"):
        profile.table("module")
