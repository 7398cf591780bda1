"""The input shapes for which an export holds."""

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from pullback._graph.sizes import larger, smaller

_FUNCTIONS = SYMPY_INTERP | {
    "min": lambda *sizes: functools.reduce(smaller, sizes),
    "max": lambda *sizes: functools.reduce(larger, sizes),
}
# Where PyTorch works out the shape and the strides of an operator's result.
_INFERENCE = re.compile(r"_subclasses.fake_impls\.py|_prims_common.__init__\.py| _broadcast_shapes")


def _only_rules_out_one(guard: Any) -> bool:
    """Such a guard changes no operator of the export, and our own ops check their shapes."""
    test = getattr(guard.expr, "canonical", guard.expr)
    is_about_one = (getattr(test, "rel_op", None), *test.args[1:]) in (
        ("!=", 1),
        (">", 1),
        (">=", 2),
    )
    return is_about_one and bool(_INFERENCE.search(str(guard.sloc)))


class Conditions:
    """All that the module's Python and PyTorch's operators asked about sizes, and the answers.

    They are checked in plain Python, which makes them the conditions of our own traces too.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], example: Sequence[Sequence[int]]) -> None:
        sizes: list[Any] = [size for x in inputs for size in x.shape]
        formulas = [x.node.expr if isinstance(x, torch.SymInt) else sympy.S(x) for x in sizes]
        symbols, tests = {x for x in formulas if x.is_Symbol}, []
        if env := next((x.node.shape_env for x in sizes if isinstance(x, torch.SymInt)), None):
            for symbol, bounds in env.var_to_range.items():
                if (size := env.replace(symbol)).free_symbols <= symbols and size.is_integer:
                    tests.append(size >= max(bounds.lower, 1))
                    tests += [size <= bounds.upper] if bounds.upper.is_Integer else []
            tests += [env.replace(x.expr) for x in env.guards if not _only_rules_out_one(x)]
        text = PythonPrinter().doprint
        self._example = [size for shape in example for size in shape]
        self._places = {str(x): formulas.index(x) for x in symbols}
        lines = [f"sizes[{n}] == {text(formula)}" for n, formula in enumerate(formulas)]
        lines += dict.fromkeys(map(text, tests))
        # Under this file's name they are our own code's questions, which a free axis may be asked.
        self._tests = [compile(line, __file__, "eval") for line in lines]

    def __call__(self, shapes: Sequence[Sequence[int]]) -> bool:
        sizes = [size for shape in shapes for size in shape]
        names = {**_FUNCTIONS, "sizes": sizes} | {x: sizes[n] for x, n in self._places.items()}
        with contextlib.suppress(NameError):  # A symbol that is no input's size.
            if all(eval(test, names) for test in self._tests):
                return True
        return sizes == self._example
