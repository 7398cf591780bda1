"""`vmap`, and the rules by which it rewrites a graph."""

from pullback._transforms.batching import control, rules  # noqa: F401
