"""Piper's `en_US-ljspeech-medium` voice, against onnxruntime."""

import numpy as np
from huggingface_hub import hf_hub_download

import pullback as pb
from tests.onnx.runtime import run

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def test_the_voice_matches_without_noise_and_varies_with_it():
    path = hf_hub_download("rhasspy/piper-voices", VOICE)
    model = pb.onnx.load(path)
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 2]])

    def inputs(noise):  # The scales are of the sound's noise, the length, and the durations' noise.
        return phonemes, np.array([phonemes.size]), np.float32([noise, 1, 0])

    (expected,), quiet = run(path, *inputs(0)), np.asarray(model(*inputs(0)))
    assert quiet.shape == expected.shape
    assert abs(quiet - expected).max() < 1e-3 * abs(expected).max()
    noisy = np.asarray(model(*inputs(0.667)))
    assert abs(noisy - quiet).max() > 0.1 * abs(quiet).max()
    assert 0.3 < noisy.std() / quiet.std() < 3
