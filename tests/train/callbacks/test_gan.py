import json

import pullback as pb
from examples import gan


def test_the_gan_nears_the_ring_and_resumes_to_the_bit(tmp_path):
    unbroken = gan.main(epochs=6, run_dir=str(tmp_path / "unbroken"))
    distances = [row["train/distance"] for row in unbroken.history]
    assert distances[-1] < 0.5 * distances[0]

    gan.main(epochs=2, run_dir=str(tmp_path / "resumed"))
    resumed = gan.main(epochs=6, run_dir=str(tmp_path / "resumed"))
    log = (tmp_path / "resumed" / "log.jsonl").read_text()
    assert [json.loads(line) for line in log.splitlines()] == unbroken.history
    ours, theirs = (pb.leaves(run.objects["generator"]) for run in (resumed, unbroken))
    assert all(ours[path].tolist() == theirs[path].tolist() for path in theirs)
