"""Jobs of real processes. Starting one is expensive, so each runs many scenarios."""

import ipaddress
import json
import shutil
import signal
import socket
import subprocess
import sys
import types

import pytest

from pullback._cluster.errors import BYSTANDER
from tests.distributed import scenarios
from tests.distributed.jobs import LAUNCH, SCRIPT, assert_alike, finished, launch, results_in, start

ROUNDING = 1e-5
LIKE_ONE = [
    "nine_samples",
    "ignored_labels",
    "weighted_classes",
    "several_terms",
    "evaluation_and_tracking",
    "unreached_parameters",
    "shared_statistics",
    "one_rank_decides",
    "sparse_tables",
    "hand_written",
    "differentiated_mean",
]
NAMES = {
    2: [*LIKE_ONE, "paused", "noisy", "mistakes", "on_a_device", "child_process", "listening"],
    3: [*LIKE_ONE, "paused", "windows", "reductions", "random_draws"],
}
if sys.platform != "linux":
    NAMES[2].remove("listening")


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root, found = tmp_path_factory.mktemp("jobs"), {}
    for count, names in NAMES.items():
        process = launch(count, folder := root / str(count), *names)
        assert (process.returncode, process.stderr) == (0, ""), process.stderr
        found[count] = types.SimpleNamespace(
            folder=folder, output=process.stdout, ranks=results_in(folder)
        )
        assert len(found[count].ranks) == count
    return found


def each(job, name):
    return [results[name] for results in job.ranks]


def check_like_one_process(jobs, name, tmp_path):
    alone = getattr(scenarios, name)(tmp_path)
    for job in jobs.values():
        first, *others = each(job, name)
        assert_alike(first, alone, ROUNDING, name)
        for other in others:
            assert_alike(other, first, 0, name)
    return alone


# One test, so that the jobs run once even where tests are shared out among workers.
def test_jobs_of_two_and_three_ranks(jobs, tmp_path, subtests):
    for name, check in list(globals().items()):
        if name.startswith("check_that_"):
            with subtests.test(name):
                (folder := tmp_path / name).mkdir()
                check(jobs, folder)


def check_that_sparse_tables_train_as_in_one_process(jobs, folder):
    check_like_one_process(jobs, "sparse_tables", folder)


def check_that_an_empty_rank_and_uneven_parts_change_nothing(jobs, folder):
    alone = check_like_one_process(jobs, "nine_samples", folder)
    assert [row["step"] for row in alone["history"]] == [3, 6]


def check_that_ranks_are_weighted_by_the_labels_that_they_count(jobs, folder):
    check_like_one_process(jobs, "ignored_labels", folder)
    check_like_one_process(jobs, "weighted_classes", folder)


def check_that_a_parameter_is_reached_if_it_is_on_any_rank(jobs, folder):
    weights = check_like_one_process(jobs, "unreached_parameters", folder)["weights"]
    assert (weights["rare"] < 0.9).all()
    assert (weights["spare"] == 1).all()


def check_that_each_term_of_a_loss_has_its_own_count(jobs, folder):
    check_like_one_process(jobs, "several_terms", folder)


def check_that_whole_passes_logs_and_trackers_see_each_sample_and_row_once(jobs, folder):
    alone = check_like_one_process(jobs, "evaluation_and_tracking", folder)
    assert [row["step"] for row in alone["rows"]] == [2, 4, 6]
    assert [line.split()[0] for line in alone["notes"].splitlines()] == list("23466")


def check_that_shared_batch_norm_sees_the_whole_batch(jobs, folder):
    check_like_one_process(jobs, "shared_statistics", folder)


def check_that_all_follow_one_ranks_triggers_and_cancels(jobs, folder):
    alone = check_like_one_process(jobs, "one_rank_decides", folder)
    assert alone["step"] == 4
    assert {name for name, _, _ in alone["fired"]} == {"function", "clock", "best"}


def check_that_a_hand_written_loop_equals_one_process(jobs, folder):
    check_like_one_process(jobs, "hand_written", folder)


def check_that_gradients_cross_between_ranks(jobs, folder):
    check_like_one_process(jobs, "differentiated_mean", folder)


def check_that_gradients_are_reduced_on_an_xla_device(jobs, folder):
    alone = scenarios.learner_of(train_data=scenarios.loader(8), valid=None)
    alone.fit(epochs=1)
    for result in each(jobs[2], "on_a_device"):
        assert_alike(result, scenarios.outcome(alone, device="xla-cpu:0"), ROUNDING)


def check_that_a_snapshot_resumes_on_another_number_of_ranks(jobs, folder):
    unbroken = scenarios.paused(folder / "unbroken", steps=12)
    assert [len(each(job, "paused")[0]["history"]) for job in jobs.values()] == [1, 2]
    assert_alike(scenarios.paused(jobs[3].folder, steps=12), unbroken, ROUNDING)


def check_that_a_window_exchanges_gradients_once_and_resumes_from_its_middle(jobs, folder):
    alone = scenarios.windows(folder)
    for result in each(jobs[3], "windows"):
        assert result["count"] == 2
        assert_alike(result["unbroken"], alone["unbroken"], ROUNDING)
        assert_alike(result["seen"], alone["seen"], ROUNDING)
        assert_alike(result["resumed"], result["unbroken"], 0)
    assert_alike(scenarios.windows(jobs[3].folder)["resumed"], alone["unbroken"], ROUNDING)


def check_that_all_reduce_combines_any_tree(jobs, folder):
    for result in each(jobs[3], "reductions"):
        found = result["reduced"]
        for op, of_ranks, of_ones in [("sum", 3, 3), ("min", 0, 1), ("max", 2, 1)]:
            for n in range(3):
                assert found[f"{op}.large.{n}"].tolist() == [of_ranks + of_ones * (n + 0.5)] * 700
            assert found[f"{op}.wide"].tolist() == [of_ranks + of_ones * 2**40] * 300
            assert found[f"{op}.half"].tolist() == [of_ranks]
            assert found[f"{op}.half"].dtype.name == "bfloat16"
            assert found[f"{op}.nothing"].shape == (0, 2)
        assert [found[f"{op}.flag"].item() for op in ("sum", "min", "max")] == [1, False, True]
        assert (found["mean"], found["gradient"]) == (1, 1 + 2 + 3)
        assert found["weighted"] == pytest.approx((1 * 1 + 2 * 2) / 3)


def check_that_a_loader_gives_each_rank_its_part(jobs, folder):
    results = each(jobs[3], "reductions")
    parts = [[[0, 1], [4, 5], [8]], [[2], [6], []], [[3], [7], []]]
    assert [result["parts"] for result in results] == parts
    assert [result["whole"] for result in results] == [[list(range(9))]] * 3


def check_that_ranks_draw_apart_for_samples_and_alike_for_updates(jobs, folder):
    draws = each(jobs[3], "random_draws")
    assert len({x for rank in draws for x in rank["before_batch"]}) == 3 * 2
    assert len({tuple(rank["before_step"]) for rank in draws}) == 1


def check_that_ranks_out_of_step_are_told_how(jobs, folder):
    for shapes, loader, model, drift in each(jobs[2], "mistakes"):
        assert "rank 0 is at the sum of float32 (1,), but rank 1 is at the sum of" in shapes
        assert "9 samples in batches of 4 on rank 0, but 8 samples" in loader
        assert "model.1.bias is float32[8] on rank 0, but missing on rank 1" in model
        assert "different weights, such as model.bias" in drift


def check_that_one_rank_prints_and_writes(jobs, folder):
    assert jobs[3].output.count("train/accuracy") == 2  # A header, and a last line.
    assert "Gloo" not in jobs[3].output
    first, second = each(jobs[2], "noisy")
    log = (jobs[2].folder / "noisy/log.jsonl").read_text().splitlines()
    assert list(map(json.loads, log)) == first["history"] == second["history"]
    assert_alike(first["weights"], second["weights"], 0)  # Running statistics too.
    frozen, *numbers = sorted(x.name[:10] for x in (jobs[2].folder / "noisy/snapshots").iterdir())
    assert frozen.startswith("frozen-")
    assert numbers == [f"run-00000{n}" for n in (1, 2, 3, 4)]  # The three asked for, and the end.


def check_that_a_program_which_a_rank_starts_is_no_rank(jobs, folder):
    assert each(jobs[2], "child_process")[1] == "1\n"


def check_that_one_host_listens_on_loopback_only(jobs, folder):
    if sys.platform != "linux":
        pytest.skip("It reads /proc.")
    first, second = ([*map(ipaddress.ip_address, x)] for x in each(jobs[2], "listening"))
    assert len(first) >= 2 and second  # The coordinator, and Gloo in each rank.
    assert {str(getattr(x, "ipv4_mapped", x)) for x in first + second} == {"127.0.0.1"}


def check_that_a_job_which_is_stopped_and_killed_ends_at_the_unbroken_result(jobs, folder):
    accidents = {"ACCIDENTS": "SIGTERM@2 SIGKILL@4"}
    stopped = launch(2, folder, "noisy", **accidents)
    assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
    restarted = launch(2, folder, "noisy", options=["--max-restarts", 1], **accidents)
    assert restarted.returncode == 0, restarted.stderr
    assert "rank 1 was ended by signal 9" in restarted.stderr
    assert "Rank 0 has lost contact" in restarted.stderr
    resumed = [line[-7:] for line in restarted.stdout.splitlines() if line.startswith("Resuming")]
    assert resumed == ["step 2.", "step 3."]
    unbroken = each(jobs[2], "noisy")
    assert unbroken[0]["total"] != unbroken[1]["total"]
    assert_alike([results["noisy"] for results in results_in(folder)], unbroken, 0)
    logs = [(x / "noisy/log.jsonl").read_text() for x in (folder, jobs[2].folder)]
    assert logs[0] == logs[1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_when_a_rank_raises_all_fail_by_themselves_under_torchruns_variables(tmp_path):
    job = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
    job |= {"MASTER_PORT": str(free_port() - 1), "ACCIDENTS": "raise@3"}
    command = sys.executable, SCRIPT, tmp_path, "noisy"
    ranks = [start(*command, **job, RANK=n, LOCAL_RANK=n) for n in "01"]
    first, second = map(finished, ranks)
    assert (first.returncode, second.returncode) == (BYSTANDER, 1)
    assert "ZeroDivisionError: a fault in rank one" in second.stderr
    assert "rank 1 raised ZeroDivisionError: a fault in rank one" in first.stderr


def test_a_rank_that_leaves_early_is_named(tmp_path):
    process = launch(2, tmp_path, "leaves_early")
    assert process.returncode == 3
    assert "rank 1 is at the end of its script" in process.stderr
    assert "pullback launch: rank 1 failed with exit code 3" in process.stderr


# Both namespaces are new, and end with these processes. Neither is the machine's own.
TWO_HOSTS = """
set -e
mkfifo "$FOLDER/made" "$FOLDER/wired"
unshare --net sh -ec '
    echo $$ > "$FOLDER/made"; read _ < "$FOLDER/wired"
    ip link set dev lo up; ip address add 192.0.2.2/24 dev far; ip link set dev far up
    exec "$@"' - "$@" --host-rank 1 "$SCRIPT" "$FOLDER" nine_samples listening &
read other < "$FOLDER/made"
ip link add name near type veth peer name far netns "$other"
ip link set dev lo up; ip address add 192.0.2.1/24 dev near; ip link set dev near up
echo > "$FOLDER/wired"
"$@" --host-rank 0 "$SCRIPT" "$FOLDER" nine_samples listening
wait $!
"""


def test_a_job_crosses_two_network_namespaces(tmp_path):
    isolated = ["unshare", "--map-root-user", "--net"]
    trial = [*isolated, "ip", "link", "add", "name", "near", "type", "veth", "peer", "name", "far"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("This machine does not allow network namespaces with a veth pair.")
    command = [*LAUNCH, "-n", 1, "--hosts", 2, "--coordinator", "192.0.2.1:29400"]
    places = {"FOLDER": str(tmp_path), "SCRIPT": str(SCRIPT)}
    process = finished(start(*isolated, "sh", "-c", TWO_HOSTS, "-", *command, **places))
    assert process.returncode == 0, process.stderr
    alone, ranks = scenarios.nine_samples(tmp_path), results_in(tmp_path)
    for results, host in zip(ranks, ["192.0.2.1", "192.0.2.2"], strict=True):
        assert_alike(results["nine_samples"], alone, ROUNDING)
        assert {address[-4:] for address in results["listening"]} == {socket.inet_aton(host)}
