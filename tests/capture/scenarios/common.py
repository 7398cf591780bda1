"""What the scenarios share."""

import numpy as np

import pullback as pb

CALLS = 7
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def batches(shape=(3,)):
    values = np.random.default_rng(0).normal(size=(CALLS, *shape)).astype(np.float32)
    return [pb.asarray(each) for each in values]
