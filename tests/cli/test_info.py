import re

import numpy as np
import pytest


def test_it_shows_the_settings_in_force(command, monkeypatch, tmp_path):
    (tmp_path / "kernel").write_bytes(bytes(2048))
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PULLBACK_THREADS", "7")
    code, printed = command("info")
    fields = dict(re.split("  +", line) for line in printed.splitlines())
    assert code == 0 and fields["numpy"] == np.__version__
    assert fields["threads"].startswith("7 ") and fields["devices"].startswith("cpu")
    assert fields["vector width"] in ("128 bits", "256 bits", "512 bits")
    assert fields["cache"] == f"{tmp_path} (2 KiB)"


@pytest.mark.parametrize("name", ["train", "inspect", "compare", "info", "run"])
def test_each_command_has_help_and_refuses_an_unknown_option(command, name):
    assert name in command("--help")[1]
    assert command(name, "--help")[0] == 0
    assert command(name, "--unknown")[0] == 2
