import http.server
import json
import threading
import traceback

import fsspec
import numpy as np
import pytest
import safetensors.numpy

import pullback as pb
from pullback import nn
from pullback._base.errors import DamagedFileError
from pullback._base.redaction import redacted
from tests.train.test_remote_folders import s3_url  # noqa: F401

SECRET = "s3cr3t%2Fword"


def weights(size):
    return safetensors.numpy.save({"w": np.arange(size, dtype=np.float32)})


def loaded(url, size=3):
    nn.load_weights(model := {"w": pb.zeros(size)}, url)
    return model["w"].tolist()


@pytest.fixture
def host(monkeypatch):
    """Like `python -m http.server`, it ignores Range. It answers with the status in the path."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(self.path[1:4]))
            self.end_headers()
            self.wfile.write(weights(3))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_weights_load_from_a_server_that_ignores_range(host):
    assert loaded(f"http://{host}/200.safetensors?sig={SECRET}") == [0, 1, 2]


def test_a_file_that_another_process_wrote_after_a_listing_is_read(s3_url):  # noqa: F811
    ours, theirs = (fsspec.filesystem("s3", **x) for x in ({}, {"skip_instance_cache": True}))
    theirs.pipe_file(f"{s3_url}/old", weights(1))
    for name in ("old", "new"):
        ours.ls(s3_url)
        theirs.pipe_file(f"{s3_url}/{name}", weights(3))
        assert loaded(f"{s3_url}/{name}") == [0, 1, 2]


def test_float8_weights_are_not_called_damaged(tmp_path):
    index = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [3], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "w").write_bytes(len(index).to_bytes(8, "little") + index + bytes(3))
    with pytest.raises(pb.PullbackError, match=r"(?s)'w' .* F8_E4M3.*float8") as caught:
        loaded(tmp_path / "w")
    assert not isinstance(caught.value, DamagedFileError)


@pytest.mark.parametrize(
    "form",
    [
        "http://me:{secret}@{host}/403",
        "http://{host}/403?X-Amz-Signature={secret}&x=1",
        "http://{host}/404?sig={secret}",
        "http://{host}/200?token={secret}",
        "unknown://me:{secret}@{host}/file",
    ],
)
def test_no_error_or_cause_shows_the_secret_in_a_url(host, form):
    with pytest.raises(pb.PullbackError, match=host) as caught:
        loaded(form.format(secret=SECRET, host=host), size=4)
    error = caught.value
    while error:
        assert "s3cr3t" not in repr(error) + "".join(traceback.format_exception(error))
        error = error.__cause__ or error.__context__


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at sftp://me:a@b@host/x@y.", "at sftp://me:REDACTED@host/x@y."),
        ("s3://KEY:ab/cd@bucket/run", "s3://KEY:REDACTED@bucket/run"),
        ("No https://h/w?sv=1&sig=a%2B&se=2: 403", "No https://h/w?sv=1&sig=REDACTED&se=2: 403"),
        ("'https://hooks.slack.com/services/T/B/x'", "'https://hooks.slack.com/REDACTED'"),
        ("https://host:8080/@me/w?download=true", None),
        ("abfs://container@account.dfs.core.windows.net/run", None),
        ("hf://me/model@main/w.safetensors", None),
    ],
)
def test_only_secrets_are_redacted(text, expected):
    assert redacted(text) == (expected or text)
