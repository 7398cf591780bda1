"""The inference time of an imported MiniLM, beside onnxruntime's, in alternating rounds.

python -m benchmarks.onnx_inference [--rounds 7]
"""

import argparse
import statistics
import time

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import pullback as pb
from pullback._backends.cpu.threads import team

SHAPES = [(1, 16), (1, 128), (8, 64), (32, 128)]
TOKENS_IN_A_ROUND = 4096


def model_file():
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def inputs_of(batch, length):
    tokens = np.random.default_rng(0).integers(1000, 30000, (batch, length))
    mask = np.ones_like(tokens)
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": 0 * mask}


def median_time(function, calls):
    time.sleep(0.2)  # The other runtime's threads spin for a while before they sleep.
    function()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def compare(model, session, shape, rounds):
    inputs = inputs_of(*shape)
    runs = [lambda: np.asarray(model(**inputs)), lambda: session.run(None, inputs)[0]]
    difference = abs(runs[0]() - runs[1]()).max()
    assert difference < 1e-4, difference
    calls = max(3, TOKENS_IN_A_ROUND // np.prod(shape))
    ours, theirs = np.array([[median_time(run, calls) for run in runs] for _ in range(rounds)]).T
    ratios = ours / theirs
    print(
        f"| {shape[0]} x {shape[1]} | {1e3 * np.median(ours):.1f} | {1e3 * np.median(theirs):.1f} "
        f"| {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) | {difference:.0e} |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = team().size
    session = onnxruntime.InferenceSession(model_file(), options)
    model = pb.compile(pb.onnx.load(model_file()))
    print("| Batch x tokens | Pullback, ms | onnxruntime, ms | Ratio | Greatest difference |")
    print("|---|---|---|---|---|")
    for shape in SHAPES:
        compare(model, session, shape, rounds)


if __name__ == "__main__":
    main()
