import sys

import pytest

from pullback import _cli


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run the command line in this process. Return its exit code and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["pullback", *arguments])
        with pytest.raises(SystemExit) as exit:
            _cli.main()
        return exit.value.code, "".join(capsys.readouterr())

    return command
