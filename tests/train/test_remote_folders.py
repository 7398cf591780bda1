import tempfile

import fsspec
import pytest

import pullback as pb
from pullback import train
from pullback._storage import lease, uploads
from pullback._storage.folder import Folder
from tests.train.toy import at, at_step, classifier, fitted, outcome, scalar_learner


def resumed_step(url):
    return fitted(classifier(url), epochs=0).step


@pytest.fixture
def s3_url(monkeypatch):
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    options = {
        "key": "dummy",
        "secret": "dummy",
        "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
        "client_kwargs": {"region_name": "eu-west-1"},
    }
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    try:
        fsspec.filesystem("s3").mkdir(bucket := f"bucket-{server.get_host_and_port()[1]}")
        yield f"s3://{bucket}/runs/a"
    finally:
        server.stop()


@pytest.mark.parametrize("store", ["put_only_url", "s3_url"])
@pytest.mark.draws
def test_logs_snapshots_and_resume_work_in_an_object_store(request, store):
    url = request.getfixturevalue(store)
    snapshots = train.Snapshots(train.Every(steps=4), keep=2)
    classifier(url, snapshots).fit(steps=14)
    steps = []
    spy = at("after_step", lambda learner: steps.append(learner.step))
    resumed = fitted(classifier(url, snapshots, spy), epochs=2)
    assert (steps[0], outcome(resumed)) == (15, outcome(fitted(classifier(), epochs=2)))
    folder = Folder(url)
    assert folder.names() == ["curves.png", "log.jsonl", "snapshots"]
    assert (len(folder.names("snapshots")), len(folder.read("log.jsonl").splitlines())) == (2, 2)

    classifier(url, resume=False).fit(steps=1)
    assert (resumed_step(url), resumed_step(f"{url}/earlier-1")) == (1, 20)


@pytest.fixture
def move_to_host(tmp_path, monkeypatch):
    """Each host has its own temporary folder, and so its own lock."""
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.02)

    def move(name):
        (tmp_path / name).mkdir(exist_ok=True)
        monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))

    move("first")
    return move


@pytest.mark.parametrize("store", ["put_only_url", "s3_url"])
def test_a_second_host_is_refused_but_only_during_fit(request, store, move_to_host):
    url = request.getfixturevalue(store)

    def second_host(_):
        move_to_host("second")
        with pytest.raises(pb.PullbackError, match="another run is using it"):
            scalar_learner([1], run_dir=url).fit(5)

    first = scalar_learner([1], callbacks=[at("after_batch", second_host, at_step(1))], run_dir=url)
    first.fit(2)
    assert float(fitted(scalar_learner([1], run_dir=url), epochs=3).model.w) == 1 - 3


def test_a_dead_host_is_succeeded_and_a_stalled_one_writes_no_more(
    put_only_url, move_to_host, monkeypatch
):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.05)
    monkeypatch.setattr(lease.Lease, "_renew", lambda self: None)
    stalled, successor = Folder(put_only_url), Folder(put_only_url)
    with stalled.locked():
        move_to_host("second")
        with successor.locked():
            successor.write("file", b"new")
        with pytest.raises(pb.PullbackError, match="taken over"):
            stalled.write_with("file", lambda path: path.write_bytes(b"old"))
    assert successor.read("file") == b"new"


def test_the_lease_of_a_crash_on_this_host_causes_no_wait(put_only_url, move_to_host, monkeypatch):
    with monkeypatch.context() as crash:
        crash.setattr(Folder, "remove", lambda *_: None)
        with (folder := Folder(put_only_url)).locked():
            pass
    assert folder.names(hidden=True) == [".1.lock"]
    monkeypatch.setattr(lease.time, "sleep", None)
    with folder.locked():
        assert folder.names(hidden=True) == [".2.lock"]


@pytest.mark.filterwarnings("ignore:.*unreachable.*tried again")
def test_training_goes_on_through_an_outage_and_snapshots_follow(put_only_url, outage):
    is_on, was_met = outage
    mend = at("after_epoch", lambda _: (was_met.wait(60), is_on.clear()), at_step(5))
    series = train.Snapshots(keep=2), train.Snapshots(train.At(epochs=1), keep=None)
    scalar_learner([1], callbacks=[mend, *series], run_dir=put_only_url).fit(6)
    names = Folder(put_only_url).names("snapshots")
    assert was_met.is_set() and [name.split("-")[-1][0] for name in names] == ["1", "5", "6"]


@pytest.mark.filterwarnings("ignore:.*unreachable.*tried again")
def test_a_store_that_stays_away_is_an_error_that_says_where_the_snapshot_is(
    put_only_url, outage, move_to_host, monkeypatch, tmp_path
):
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 0.05)
    with pytest.raises(OSError, match=r"(?s)unreachable.*It is kept at") as raised:
        scalar_learner([1], run_dir=put_only_url).fit(1)
    (kept,) = tmp_path.glob("first/*/run-*")
    assert str(kept) in str(raised.value)
    outage[0].clear()
    Folder(put_only_url).write(f"snapshots/{kept.name}", kept.read_bytes())
    assert fitted(scalar_learner([1], run_dir=put_only_url), epochs=0).step == 1
