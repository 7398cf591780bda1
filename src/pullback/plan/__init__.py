"""Whole jobs as data: steps that run graphs on a workspace of named tensors."""

from pullback.plan._plan import Plan, load
from pullback.plan._steps import Queue, Step, show
from pullback.plan._workspace import Workspace

__all__ = ["Plan", "Queue", "Step", "Workspace", "load", "show"]
