"""Whole jobs as data: steps that run graphs on a workspace of named tensors.

A graph reads its inputs and its weights from the workspace by name. It writes its outputs and its
changed weights back all at once, and writes nothing if it fails. Weights with the same name are one
tensor for the whole plan, so trace each function with the model under the same name, and `rename` a
second model. Two different values under one name are an error. A value may change its size between
runs along a graph's free axes.

Steps nest up to 32 deep, and up to 256 branches run at once. The limits of graphs apply too.

`pullback run FILE NAME=VALUE ...` runs a saved plan and prints the outputs that are single numbers.
Values are JSON. It warns if the plan reads nothing from the file given as `--workspace`. A module
given with `--allow` may be in the current folder.
"""

from pullback.plan._plan import Plan, load
from pullback.plan._steps import Queue, Step, show
from pullback.plan._workspace import Workspace

__all__ = ["Plan", "Queue", "Step", "Workspace", "load", "show"]
