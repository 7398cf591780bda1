"""Pretrained models against transformers on PyTorch: fine-tuning, sampling, and loading.

Each contestant has a process of its own. `python -m benchmarks.pretrained sampling` runs one part.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks.contest import KEEP_MEMORY, peak_bytes

ENCODER, DECODER = "distilbert/distilbert-base-uncased", "distilbert/distilgpt2"
LOADED = ENCODER, DECODER, "google/vit-base-patch16-224", "microsoft/resnet-50"
SPEED_TARGET, MEMORY_TARGET = 1.2, 1.2
BATCH, LENGTH, STEPS, WARM_UP, RATE = 8, 128, 9, 3, 2e-5
PROMPT, NEW_TOKENS, TOP_K, TEXTS = list(range(1000, 1012)), 64, 40, 4


def batch():
    generator = np.random.default_rng(0)
    mask = np.arange(LENGTH) < generator.integers(LENGTH // 2, LENGTH + 1, (BATCH, 1))
    tokens = generator.integers(1000, 30000, mask.shape) * mask
    return tokens, mask.astype(np.int64), generator.integers(2, size=BATCH)


def median_seconds(work, count, warm_up):
    moments = [time.perf_counter()]
    for _ in range(count):
        work()
        moments.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(moments[warm_up:]))


def torch_classifier():
    import transformers

    return transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER).train()


def pullback_steps(model, logits_of):
    import pullback as pb
    from pullback import nn, optim

    optimizer, (tokens, mask, labels) = optim.AdamW(RATE), map(pb.asarray, batch())

    @pb.compile
    def step(model, tokens, mask, labels):
        loss, grads = pb.value_with_gradient(
            lambda model: nn.cross_entropy(logits_of(model, tokens, mask), labels), model
        )
        optimizer.update(model, grads)
        return loss

    model.train()
    return median_seconds(lambda: float(step(model, tokens, mask, labels)), STEPS, WARM_UP)


def tuning_with_models():
    from pullback import models

    return pullback_steps(models.from_pretrained(ENCODER, classes=2), lambda f, *x: f(*x))


def tuning_with_from_torch():
    import torch

    import pullback as pb

    tokens, mask, _ = map(torch.tensor, batch())
    model = pb.from_torch(torch_classifier(), {"input_ids": tokens, "attention_mask": mask})
    return pullback_steps(model, lambda f, x, mask: f(input_ids=x, attention_mask=mask).logits)


def tuning_with_transformers():
    import torch

    model, (tokens, mask, labels) = torch_classifier(), map(torch.tensor, batch())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)  # As its Trainer does.

    def step():
        model(input_ids=tokens, attention_mask=mask, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, STEPS, WARM_UP)


def sampling_with_models():
    from pullback import models

    model = models.from_pretrained(DECODER)

    def write():
        text = models.generate(model, PROMPT, NEW_TOKENS, top_k=TOP_K, stop=())
        assert len(text) == len(PROMPT) + NEW_TOKENS

    return median_seconds(write, TEXTS, 1) / NEW_TOKENS


def sampling_with_transformers():
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(DECODER)
    options = {"max_new_tokens": NEW_TOKENS, "top_k": TOP_K, "eos_token_id": None}

    def write():
        text = model.generate(torch.tensor([PROMPT]), do_sample=True, **options)[0]
        assert len(text) == len(PROMPT) + NEW_TOKENS

    return median_seconds(write, TEXTS, 1) / NEW_TOKENS


def loading_of(name):
    """Return the memory that loading adds at its peak, the size of the weights, and the time."""
    import huggingface_hub

    import pullback as pb
    from pullback import models

    folder = os.path.dirname(huggingface_hub.hf_hub_download(name, "config.json"))
    huggingface_hub.hf_hub_download(name, "model.safetensors")
    with open("/proc/self/clear_refs", "w") as file:  # The peak starts again from here.
        file.write("5")
    before, start = peak_bytes(), time.perf_counter()
    model = models.from_pretrained(folder)
    seconds, size = time.perf_counter() - start, sum(4 * x.size for x in pb.leaves(model).values())
    return peak_bytes() - before, size, seconds


def apart(function, *arguments):
    command = [sys.executable, "-m", "benchmarks.pretrained", "--call", function.__name__]
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    environment = os.environ | quiet | (KEEP_MEMORY if "transformers" in function.__name__ else {})
    output = subprocess.check_output([*command, *arguments], env=environment)
    return json.loads(output.splitlines()[-1])


def compare(title, peer, contestants):
    theirs = apart(peer)
    print(f"{title}\n  {'transformers':16} {1000 * theirs:8.1f} ms")
    for name, function in contestants.items():
        ours = apart(function)
        speed = f"{theirs / ours:.2f} times as fast; the target is {SPEED_TARGET}"
        print(f"  {name:16} {1000 * ours:8.1f} ms   {speed}", flush=True)


def tuning():
    routes = {"pullback.models": tuning_with_models, "pb.from_torch": tuning_with_from_torch}
    title = f"A step of fine-tuning DistilBERT with AdamW, on {BATCH} texts of {LENGTH} tokens"
    compare(title, tuning_with_transformers, routes)


def sampling():
    title = (
        f"A token of {NEW_TOKENS} that DistilGPT2 samples with top_k={TOP_K}, the prompt included"
    )
    compare(title, sampling_with_transformers, {"pullback.models": sampling_with_models})


def loading():
    print(f"The peak of loading, over the weights; the target is at most {MEMORY_TARGET}")
    for name in LOADED:
        peak, size, seconds = apart(loading_of, name)
        print(f"  {name:36} {peak / size:.2f} times {size / 1e6:.0f} MB, in {seconds:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    else:
        parts = {each.__name__: each for each in (loading, sampling, tuning)}
        for part in sys.argv[1:] or parts:
            parts[part]()
