import sys
from pathlib import Path

import pytest

from pullback import config


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Write a config to the current folder, and load it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def written(text, name="run.toml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return config.load(name)

    return written
