"""The input shapes for which an export holds."""

import contextlib
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter


class Conditions:
    """All that the module's Python and PyTorch's operators asked about sizes, and the answers.

    A free size is taken to be at least 2, so an axis of one element needs another export. They are
    checked in plain Python, which makes them the conditions of our own traces too.
    """

    def __init__(self, inputs: Sequence[torch.Tensor], example: Sequence[Sequence[int]]) -> None:
        sizes: list[Any] = [size for x in inputs for size in x.shape]
        formulas = [x.node.expr if isinstance(x, torch.SymInt) else sympy.S(x) for x in sizes]
        symbols, tests = {x for x in formulas if x.is_Symbol}, []
        if env := next((x.node.shape_env for x in sizes if isinstance(x, torch.SymInt)), None):
            for symbol, bounds in env.var_to_range.items():
                if (size := env.replace(symbol)).free_symbols <= symbols:
                    tests += [size >= bounds.lower] if bounds.lower.is_Integer else []
                    tests += [size <= bounds.upper] if bounds.upper.is_Integer else []
            tests += [env.replace(guard.expr) for guard in env.guards]
        text = PythonPrinter().doprint
        self._example = [size for shape in example for size in shape]
        self._places = {str(x): formulas.index(x) for x in symbols}
        lines = [f"sizes[{n}] == {text(formula)}" for n, formula in enumerate(formulas)]
        lines += dict.fromkeys(map(text, tests))
        # Under this file's name they are our own code's questions, which a free axis may be asked.
        self._tests = [compile(line, __file__, "eval") for line in lines]

    def __call__(self, shapes: Sequence[Sequence[int]]) -> bool:
        sizes = [size for shape in shapes for size in shape]
        names = {**SYMPY_INTERP, "sizes": sizes} | {x: sizes[n] for x, n in self._places.items()}
        with contextlib.suppress(NameError):  # A symbol that is no input's size.
            if all(eval(test, names) for test in self._tests):
                return True
        return sizes == self._example
