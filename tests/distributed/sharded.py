"""Small jobs with `shard=True`, which run like those of `scenarios.py`, on `xla-cpu`."""

import gc
import os
import pickle
import sys
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

import pullback as pb
from pullback import data, distributed, models, nn, optim, train
from pullback._backends import buffer, sharding
from pullback._cluster import meetings
from pullback._cluster.errors import RankError
from pullback._storage.folder import Folder
from tests.distributed.scenarios import NO_PLOT, RANK, Accident, arrays, outcome

_source = np.random.default_rng(0)
TOKENS, LABELS = _source.integers(0, 67, (13, 2)), _source.integers(0, 65, 13)
SAMPLE = np.arange(63 * 67, dtype=np.float32).reshape(63, 67)


def loader(count=13, **options):
    return data.Loader((TOKENS[:count], LABELS[:count]), batch_size=6, **options)


def learner_of(train_data, *layers, optimizer=None, **options):
    """Of the large weights, the first divides over neither 2 ranks nor 3, and the next over 2."""
    pb.random.seed(RANK)
    first = nn.Embedding(67, 65), nn.Flatten(), nn.Linear(130, 64)
    model = nn.Sequential(*first, *layers, pb.tanh, nn.Linear(None, 65))
    optimizer = optimizer or optim.SGD(0.1, momentum=0.9)
    options = {"progress": False, "shard": True} | options
    return train.Learner(model, optimizer, nn.cross_entropy, train_data, **options)


def everything(folder):
    """Batches of 6 and 1, with all that must work unchanged. Only rank 0 shows progress."""
    folder = folder / "everything"
    callbacks = [train.ClipGradients(0.5), train.WeightAverage(0.5), train.KeepBest(), NO_PLOT]
    learner = learner_of(
        loader(7, shuffle=True, seed=1),
        nn.LayerNorm(64),
        nn.Dropout(0.2),
        valid=loader(6),
        metrics=[train.accuracy, train.F1(), train.ConfusionMatrix()],
        callbacks=[*callbacks, train.StopOnNaN()],
        run_dir=folder,
        progress=True,
    )
    learner.fit(epochs=2)
    predicted = np.asarray(learner.predict(loader(6)))
    nn.save_weights(learner.model, folder / "saved.safetensors")
    files = {}
    for name in ("best", "saved"):
        nn.load_weights(learner.model, folder / f"{name}.safetensors")
        files[name] = arrays(learner.model)
    return outcome(learner, predicted=predicted, files=files)


class RemoteStore(LocalFileSystem):
    """To a run this is an object store, which several processes can reach."""

    protocol = "store"

    def __init__(self):
        super().__init__(auto_mkdir=True)

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("store://"))


def paused(folder, steps=None):
    """Each job goes on from where one with another number of ranks stopped, inside a window."""
    stop_at = steps or {2: 3, 3: 5}[distributed.world_size()]

    def stop(learner):
        raise train.CancelFit

    is_time = lambda event, learner: 2 * learner.epoch + learner.batch == stop_at  # noqa: E731
    callbacks = [NO_PLOT, train.when(is_time, stop)]
    fsspec.register_implementation("store", RemoteStore, clobber=True)
    options = {
        "accumulate": 2,
        "run_dir": f"store://{folder.parent}/paused",
        "callbacks": callbacks,
        "progress": True,
    }
    learner = learner_of(loader(12, seed=1), nn.BatchNorm(64), **options)
    learner.fit(epochs=4)
    return outcome(learner)


def pretrained(folder, checkpoint=None):
    """Adapters on a checkpoint's frozen weights. All ranks read what a slow rank 0 has written."""
    pb.random.seed(0)
    model = models.from_pretrained(checkpoint or folder.parent / "checkpoint")
    nn.add_lora(model, rank=2, layers=["*down_proj"])
    batches = data.Loader((TOKENS[:4], TOKENS[4:8]), batch_size=4)
    callbacks = [train.KeepBest("train/loss", restore=False), NO_PLOT]
    options = {"shard": True, "progress": False, "callbacks": callbacks, "run_dir": folder / "lora"}
    learner = train.Learner(model, optim.SGD(1.0), nn.cross_entropy, batches, **options)
    learner.fit(steps=1)
    write = Folder.write_with
    with mock.patch.object(Folder, "write_with", lambda *given: time.sleep(0.2) or write(*given)):
        models.save_pretrained(model, folder / "tuned")
        saved = arrays(models.from_pretrained(folder / "tuned"))
        nn.save_weights(model, folder / "tuned.safetensors", layout="torch")
        nn.load_weights(model, folder / "tuned.safetensors")
    return outcome(learner, saved=saved)


def sample_learner(run_dir, weight):
    """`sharded-version-1/` has the snapshots of two ranks after `fit(steps=1)`, from `SAMPLE`."""
    model = nn.Linear(63, 67, bias=False)
    model.weight, model.kept = pb.asarray(weight), nn.Linear(63, 67, bias=False)
    model.kept.weight = pb.asarray(-weight)
    model.kept.freeze()
    batches = data.Loader((np.ones((2, 63), np.float32), np.zeros(2)), batch_size=2)
    options = {"shard": True, "progress": False, "run_dir": run_dir}
    options["callbacks"] = [NO_PLOT] if run_dir else []
    return train.Learner(model, optim.SGD(1.0), lambda y, _: y.sum(1).mean(), batches, **options)


def noisy(folder):
    callbacks = [accident := Accident(folder), train.Snapshots(train.Every(steps=2), 3), NO_PLOT]
    pb.random.seed(1)
    learner = learner_of(
        loader(12, shuffle=True, seed=1),
        nn.Dropout(0.3),
        nn.Linear(64, 64).freeze(),
        optimizer=optim.Adam(0.01),
        callbacks=callbacks,
        run_dir=folder / "noisy",
        progress=True,
    )
    learner.fit(epochs=4)
    return outcome(learner, total=accident.total)


def held(folder):
    """The bytes of state that a rank holds, and the most that its host ever has of it."""
    import jax

    def on_device():
        gc.collect()
        parts = (part.data for x in jax.live_arrays() for part in x.addressable_shards)
        return sum({x.unsafe_buffer_pointer(): x.nbytes for x in parts}.values())

    def model_of():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(16)))

    def trained(model, **options):
        batches = data.Loader((np.ones((4, 512), np.float32),) * 2, batch_size=4)
        learner = train.Learner(model, optim.Adam(), nn.mse_loss, batches, shard=True, **options)
        learner.fit(steps=2 if "run_dir" in options else 1)
        return learner

    found, options = {}, {"progress": False, "callbacks": [NO_PLOT], "run_dir": folder / "held"}
    distributed.all_reduce(0).item()
    before = on_device()
    learner = trained(model_of(), **options)
    found["state"] = on_device() - before
    nn.save_weights(learner.model, path := folder / "held.safetensors")
    del learner
    for how in ("created", "loaded", "resumed"):
        gc.collect()
        tracemalloc.start()
        model = model_of()
        if how == "loaded":
            nn.load_weights(model, path)
        found[f"{how} on the device"] = on_device() - before
        learner = trained(model, **(options if how == "resumed" else {"progress": False}))
        found[how] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        del learner, model
    return found | {"most on the host": buffer._pool.peak}


def mistakes(folder):
    def message_of(action):
        try:
            action()
        except pb.PullbackError as error:
            return str(error)

    with pb.device("cpu"):
        native = message_of(lambda: learner_of(loader()))
    own = [(TOKENS[RANK : RANK + 6], LABELS[:6])]
    apart = {"run_dir": folder / f"own-{RANK}"}
    weight = sharding.shard(pb.asarray(np.ones((64, 64)))._node.value, "xla-cpu:0")
    try:
        meetings.gather("printing") if RANK else weight.view()
    except RankError as error:
        alone = str(error)
    (trained := sample_learner(None, SAMPLE)).fit(steps=1)
    rows = np.full((2, 63), RANK, np.float32)
    (on_device := pb.asarray(rows) + 1).tolist()
    return {
        "native": native,
        "own inputs": [
            message_of(lambda x=x: trained.model(x).tolist()) for x in (pb.asarray(rows), on_device)
        ],
        "same inputs": np.asarray(trained.model(pb.asarray(rows - RANK + 1))),
        "own batches": message_of(lambda: learner_of(own).fit(epochs=1)),
        "own folders": message_of(lambda: learner_of(loader(), **apart).fit(epochs=1)),
        "alone": alone,
    }


def data_parallel(folder):
    """Batches of 6 and 3 without sharding, and what the steps of the second epoch launch."""
    from pullback._backends.xla.executable import Launch

    launches, call = [], Launch.__call__

    def noted(launch):
        launches[-1].append(type(launch._executable).__name__)
        return call(launch)

    class Noting(train.Callback):
        def before_batch(self, learner):
            launches.append([])

        def after_batch(self, learner):
            launches.append([])

    learner = learner_of(loader(9), shard=False, callbacks=[Noting()], metrics=[train.accuracy])
    learner.fit(epochs=1)
    with mock.patch.object(Launch, "__call__", noted):
        launches[:] = [[]]
        learner.fit(epochs=2)
    return {"outcome": outcome(learner), "launches": launches[1::2]}


if __name__ == "__main__":
    assert os.environ["PULLBACK_DEVICE"] == "xla-cpu"
    gc.set_threshold(20_000)  # JAX makes many objects and little garbage.
    _folder, *_names = sys.argv[1:]
    _results = {name: globals()[name](Path(_folder)) for name in _names}
    Path(_folder, f"rank-{RANK}.pickle").write_bytes(pickle.dumps(_results))
