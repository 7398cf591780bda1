"""DistilGPT2 and examples/gpt2.py against the transformers library, with the real weights."""

from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

import pullback as pb
from examples import gpt2
from pullback import models, nn
from tests.helpers import counting

NAME = "distilbert/distilgpt2"


def test_distilgpt2_has_the_reference_logits_writes_as_it_does_and_learns():
    """One test, so that one worker loads the models."""
    model, tokenizer = models.from_pretrained(NAME), models.Tokenizer(NAME)
    reference = transformers.GPT2LMHeadModel.from_pretrained(NAME).eval()
    prompt = tokenizer.encode("In the morning, the two sisters walked down to the")
    with torch.no_grad():
        logits = reference(torch.tensor([prompt])).logits.numpy()
        written = reference.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
    with counting() as counted:
        assert abs(np.asarray(model(pb.asarray([prompt]))) - logits).max() < 1e-3
    assert (counted.compiled_runs, counted.interpreted_runs) == (1, 0)

    writing = models.stream(model, prompt, 12, top_k=1)
    first = [next(writing), next(writing)]
    with counting() as counted:
        assert [*prompt, *first, *writing] == written[0].tolist()
    assert (counted.traces, counted.compilations) == (0, 0)
    assert (counted.compiled_runs, counted.interpreted_runs) == (10, 0)

    tokens = np.array([tokenizer.encode(topics["lambda"])[:17]])
    before = float(nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]))
    gpt2.fine_tune(model, tokens[0].tolist(), steps=5, context=16)
    assert float(nn.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])) < 0.7 * before
