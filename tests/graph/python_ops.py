"""Builders that the tests' files name."""

import numpy as np

import pullback as pb


@pb.graph.builder
def scaled_sine(factor):
    return pb.graph.PythonOp(
        lambda x: factor * np.sin(x), lambda seed, y, x: seed * factor * np.cos(x)
    )


@pb.graph.builder
def rows_of(table):
    """A reader: row `position` of a table, and whether that was the last."""
    return pb.graph.PythonOp(
        lambda position: (table[position], position == len(table) - 1),
        like=lambda position: (0.0, False),
    )


def not_a_builder():
    raise SystemExit("A file must not be able to call this.")
