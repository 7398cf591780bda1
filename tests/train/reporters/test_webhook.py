import http.server
import json
import socket
import threading
import time

import pytest

import pullback as pb
from pullback import train
from tests.train.callbacks.toy import Crash, learner_with

SECRET = "a-secret-token"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.may_answer.wait()
            server.times.append(time.monotonic())
            if server.busy and "finished" in body["text"]:
                self.send_response(429)
                self.send_header("Retry-After", server.busy.pop())
                return self.end_headers()
            server.posts.append((self.path, self.headers["Content-Type"], body))
            server.lines += body["text"].splitlines()
            self.send_response(server.status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.posts, server.lines, server.status = [], [], 200
        server.times, server.busy = [], []
        server.may_answer = threading.Event()
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def test_the_start_each_epoch_and_the_end_are_posted(server, tmp_path):
    learner = learner_with(train.Webhook(server.url, title="Toy"), run_dir=tmp_path)
    learner.fit(epochs=2)
    assert server.lines == [
        "Toy: started at epoch 0, step 0",
        *(
            f"Toy: epoch {row['epoch']}, step {row['step']}, train/loss {row['train/loss']:.4f}, "
            f"valid/loss {row['valid/loss']:.4f}"
            for row in learner.history
        ),
        "Toy: finished at epoch 2, step 8",
    ]
    assert {post[:2] for post in server.posts} == {(f"/{SECRET}", "application/json")}
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not any(SECRET.encode() in path.read_bytes() for path in files)


def test_a_trigger_chooses_the_steps(server):
    learner_with(train.Webhook(server.url, train.Every(steps=4))).fit(epochs=2)
    assert [line.split(",")[0] for line in server.lines[1:-1]] == [
        "Training: step 4",
        "Training: step 8",
    ]


def test_an_error_is_posted_as_plain_text(server):
    def fail(learner):
        raise Crash("<!channel> *a* & b")

    with pytest.raises(Crash):
        learner_with(train.Webhook(server.url), train.when(train.Once(), fail)).fit(epochs=1)
    assert server.lines[-1].endswith("step 1 by Crash: &lt;!channel&gt; *a* &amp; b")
    assert server.posts[-1][2]["mrkdwn"] is False


def test_training_does_not_wait_for_the_server(server):
    server.may_answer.clear()
    release = train.when(train.At(epochs=3), lambda _: server.may_answer.set())
    learner_with(release, train.Webhook(server.url, timeout=600)).fit(epochs=3)
    assert len(server.lines) == 5
    assert len(server.posts) < 5


@pytest.mark.parametrize(("header", "least"), [("1", 1), ("Wed, 21 Oct 2015 07:28:00 GMT", 0)])
def test_a_post_that_is_answered_429_is_sent_again_when_the_server_allows(server, header, least):
    server.busy = [header]
    learner_with(train.Webhook(server.url)).fit(epochs=1)
    assert [line.split()[1] for line in server.lines] == ["started", "epoch", "finished"]
    assert server.times[-1] - server.times[-2] >= least


def test_the_end_of_a_fit_does_not_wait_an_hour_for_the_server(server):
    server.busy = ["3600"]
    assert "429" in failed_posts(server.url)


def failed_posts(url, **options):
    learner = learner_with(train.Webhook(url, **options))
    with pytest.warns(pb.PullbackWarning) as caught:
        learner.fit(epochs=3)
    assert learner.epoch == 3
    (warning,) = caught
    assert SECRET not in str(warning.message)
    return str(warning.message)


@pytest.mark.parametrize("status", [302, 404, 500])
def test_a_refusing_server_gives_one_warning(server, status):
    server.status = status
    assert f"answered {status}" in failed_posts(server.url)


@pytest.mark.parametrize(("listens", "cause"), [(False, "refused"), (True, "timed out")])
def test_a_dead_server_gives_one_warning(listens, cause):
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}/{SECRET}"
        assert cause in failed_posts(url, timeout=0.2 if listens else 10)


@pytest.mark.parametrize("url", [None, "", f"hooks/{SECRET}", "https://", "http://["])
def test_what_is_not_a_web_address_is_refused(url):
    with pytest.raises(pb.PullbackError, match="must start with https://") as caught:
        train.Webhook(url)
    assert SECRET not in str(caught.value)
