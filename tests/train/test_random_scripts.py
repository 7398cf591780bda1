import random

import pytest

import pullback as pb
from tests.train.random_scripts import GENTLER, KILLS, files_of, interrupt_until_done, run_script

pytestmark = pytest.mark.posix


@pytest.mark.parametrize("seed", range(8))
def test_an_interrupted_script_ends_at_the_unbroken_weights_history_and_files(tmp_path, seed):
    only_kills, folder = seed % 2 == 0, tmp_path / "interrupted"
    ways = KILLS[:2] + GENTLER * (not only_kills)  # A gentle stop adds a snapshot.
    with pb.eager():  # Compiling would take most of the time. `make soak` compiles.
        run_script(seed, tmp_path / "unbroken")
        assert interrupt_until_done(seed, folder, random.Random(seed), ways, most=4)
    assert files_of(folder, only_kills) == files_of(tmp_path / "unbroken", only_kills)
