"""The graph that users hold: a program with its weights."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._graph.ops import foreign
from pullback._graph.sizes import is_size
from pullback._graph.types import TensorType
from pullback._storage.container import Format, Location
from pullback._tensor import printing
from pullback._tensor.applying import apply, assign
from pullback._tensor.creation import as_tensor
from pullback._tensor.tensor import Operand, Tensor
from pullback.graph import _drawing, _surgery
from pullback.graph._attributes import require
from pullback.graph._program import Program, ambient_state
from pullback.graph._reader import ProgramReader
from pullback.graph._text import text_of
from pullback.graph._tracing import record
from pullback.graph._writer import ProgramWriter
from pullback.nn._module import Module

FORMAT = Format("graph", version=2)

Names = str | Sequence[str]


class Graph(Module):
    """A traced function, with the tensors that it captured in `weights`. It needs no source.

    It is called, differentiated and trained like any module. Make one with `trace` or `load`.

    It can also be pickled. A notebook draws a graph of up to 400 values. `cut`, `rename` and
    `append` each return a new graph with its own copy of the weights.
    """

    def __init__(self, program: Program, weights: Mapping[str, Tensor]) -> None:
        self._program = program
        self.weights = {name: copy.copy(weights[name]) for name in program.weights}

    @property
    def inputs(self) -> dict[str, TensorType]:
        """The shape and dtype of each input, by name. A free axis has its name for a size."""
        return {name: _written(self._program.types[name]) for name in self._program.inputs}

    @property
    def outputs(self) -> dict[str, TensorType]:
        """The shape and dtype of each output, by name. A size that varies is given as text."""
        return self._program.named([_written(node.type) for node in self._program.body.outputs])[0]

    @property
    def _conditions(self) -> list[str]:
        """What the sizes of the free axes must meet at each call, such as "time <= 512"."""
        return [str(condition) for condition in self._program.conditions]

    @property
    def names(self) -> list[str]:
        """The inputs, the results of modules, the values passed to `named`, and the outputs."""
        return _surgery.value_names(self._program)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program = self._program
        values = {**self.weights, **ambient_state(), **self._bound(args, kwargs)}
        outputs, changes = program.apply(values)
        for name, value in changes.items():
            if isinstance(target := values[name], Tensor):
                assign(target, value)
            elif isinstance(target, np.ndarray):
                target[...] = np.asarray(value)
        printing.flush()
        return program.result.filled(outputs)

    def save(self, path: Location) -> None:
        """Write one file, to a path or an fsspec URL. The same program gives the same bytes."""
        writer = ProgramWriter()
        writer.add(self._program, self.weights)
        writer.save(FORMAT, path)

    def cut(self, inputs: Names = (), outputs: Names | None = None) -> "Graph":
        """Return the part that computes `outputs`, with the values `inputs` as its first arguments.

        Inputs and weights that the part does not need are left behind. Several outputs come as a
        dict. A value is named as in `names`, or as printed: "v12".

        The output of a module's second call is named with `#2`. A cut can reach inside a
        checkpoint, but not inside a loop or a branch. A change of state is kept only if the part
        reads that state. Free axes stay free, and one whose size was a formula is named after its
        new input.
        """
        ends = None if outputs is None else _listed(outputs)
        return Graph(_surgery.cut(self._program, _listed(inputs), ends), self.weights)

    def rename(self, names: Mapping[str, str] | Callable[[str], str]) -> "Graph":
        """Return the graph with other names. A key also renames what is below it: "key.weight".

        This applies to inputs, outputs, weights and inner values. A function of the name works in
        place of a dict.
        """
        change = names if callable(names) else self._renaming(names)

        def new_name(name: str) -> str:
            if not isinstance(new := change(name), str) or not new or new in ambient_state():
                raise ArgumentTypeError(f"{new!r} cannot be the name of a value.")
            return new

        weights = {new_name(name): tensor for name, tensor in self.weights.items()}
        return Graph(_surgery.renamed(self._program, new_name), weights)

    def append(self, other: "Graph") -> "Graph":
        """Return a graph that runs this one, and then `other` on the outputs of the same names.

        If no name matches, a single output feeds the first input of `other`.

        Outputs that `other` does not take are kept. Weights with the same name are shared, and must
        be equal.
        """
        if not isinstance(other, Graph):
            raise ArgumentTypeError(f"Only a graph can be appended, not a {type(other).__name__}.")
        links = _surgery.links_between(self._program, other._program)
        later = {name: tensor for name, tensor in other.weights.items() if name not in links}
        weights = merged([self.weights, later])
        return Graph(_surgery.appended(self._program, other._program), weights)

    def to_dot(self) -> str:
        """Return the graph in Graphviz's language, with a cluster for each nested body."""
        return _drawing.dot_of(self._program)

    def _repr_svg_(self) -> str | None:
        return _drawing.svg_of(self._program)

    def __str__(self) -> str:
        return text_of(self._program)

    def __repr__(self) -> str:
        return f"Graph({', '.join(self.inputs)} -> {', '.join(self.outputs)})"

    def _bound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        forms = dict(self._program.arguments.content)
        if len(args) > len(forms) or kwargs.keys() != set(list(forms)[len(args) :]):
            given = [f"{len(args)} by position", *kwargs]
            raise ArgumentTypeError(
                f"This graph takes ({', '.join(map(str, forms))}), but got {', '.join(given)}."
            )
        found: dict[str, Any] = {}
        for name, value in (dict(zip(forms, args, strict=False)) | kwargs).items():
            forms[name].match(value, name, found)
        return found

    def _renaming(self, names: Mapping[str, str]) -> Callable[[str], str]:
        if not isinstance(names, Mapping) or not all(isinstance(x, str) for x in names.values()):
            raise ArgumentTypeError("rename takes a dict of old and new names, or a function.")
        known = [*self.names, *self.weights]
        for old in names:
            if not any(f"{name}.".startswith(f"{old}.") for name in known):
                raise ArgumentError(f"This graph has nothing named {old!r}.")

        def change(name: str) -> str:
            matching = [old for old in names if f"{name}.".startswith(f"{old}.")]
            old = max(matching, key=len, default=None)
            return name if old is None else names[old] + name.removeprefix(old)

        return change


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """Return a function or a model as a graph, for arguments like these examples.

    The tensors that it captures are copied into the graph's weights, and what it does to them is
    done to those at each call. Tracing itself changes no tensor. The graph takes the examples'
    shapes, except on axes that are marked with `free`.

    **Inputs and outputs.** Each tensor, array or number among the examples becomes an input, named
    by its parameter and path, such as `x` or `batch.image`. To fix a number or a flag, bind it with
    a lambda. A Python float is a float64 input if the graph has float64 tensors. Strings and None
    are fixed, and a call must pass the same ones. A module among the examples gives an input for
    each of its tensors. A call's arguments are converted to the graph's dtypes, unless an integer
    dtype could lose their values. Outputs are named by their keys or fields, or else `output`,
    `output.0` and so on. Tuples, lists, dicts, named tuples and gradients keep their types, but a
    dataclass or a module comes back as a plain record with the same attributes.

    **Weights.** A captured tensor is named by the way the code reaches it: `head.bias` in a model,
    and `model.head.bias` in a function that uses `model`. Buffers, frozen parameters and ties are
    preserved. A captured NumPy array becomes a buffer named `constant.` plus a hash.

    **Effects.** Random numbers come from the caller's generator, and `pb.print` prints at each
    call. If the first call creates state, as a lazy layer or an optimizer does, the function is
    called a second time. Other Python state is read once, and changing it gives a warning. An
    optimizer's settings are fixed unless they are tensors. A schedule is an error, so compute the
    rate from a tensor that counts steps and assign it to `optimizer.lr`.

    A saved graph keeps calls of `pb.to_device`, and then needs that device. It does not keep
    `pb.device` blocks or the placement of the weights. Once a process has named a device, its
    graphs also hold ops that keep state on its device.
    """
    return Graph(*record(function, args, kwargs))


def load(path: Location, *, allow: Collection[str] = ()) -> Graph:
    """Read a saved graph. It runs no code, except Python ops from the modules in `allow`.

    Loading verifies the checksum, checks each attribute against its op, and infers every type again
    from those of the parameters. With free axes, the graph is checked again at each new size. A
    file that is truncated, corrupt, foreign, too new or over a limit raises a `ValueError` before
    any machine code is generated. A valid file can still contain a loop that never ends.

    These are the limits:

    - Bodies may nest 32 deep, and there may be 1,000,000 ops once every call is inlined.
    - A value may have 32 axes and 1 TiB, and must fit in memory when the graph is called.
    - Free sizes may have 10,000 atoms in all, and each may have 256 terms and 63 bits.
    - The JSON may have 100 MB and 128 levels.
    """
    with ProgramReader.opened(FORMAT, path, allow) as (reader, _):
        require(len(reader.programs) == 1, "it must hold one program")
        program, weights = reader.programs[0]
        return Graph(program, reader.weights(weights))


def named(x: Operand, name: str) -> Tensor:
    """Return `x`. In a traced graph it has this name, at which the graph can be cut."""
    if not isinstance(name, str) or not name:
        raise ArgumentTypeError(f"{name!r} cannot be the name of a value.")
    return apply(foreign.named, as_tensor(x), name=name)


def merged(groups: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join the weights of several graphs, in which one name must mean one value."""
    weights: dict[str, Tensor] = {}
    for group in groups:
        for name, tensor in group.items():
            other = weights.setdefault(name, tensor)
            if other._node is not tensor._node and not _are_equal(other, tensor):
                raise ArgumentError(
                    f"Two graphs hold different weights under the name {name!r}.",
                    hint='Give one a prefix, with graph.rename(lambda name: f"second.{name}").',
                )
    return weights


class _SizeText(str):
    __repr__ = str.__str__


def _written(type: TensorType) -> TensorType:
    shape: list[Any] = [_SizeText(size) if is_size(size) else size for size in type.shape]
    return TensorType(tuple(shape), type.dtype)


def _are_equal(x: Tensor, y: Tensor) -> bool:
    return x._node.type == y._node.type and np.asarray(x).tobytes() == np.asarray(y).tobytes()


def _listed(names: Names) -> list[str]:
    listed = [names] if isinstance(names, str) else names
    if not isinstance(listed, Sequence) or not all(isinstance(name, str) for name in listed):
        raise ArgumentTypeError(f"Values are chosen by name, such as '3', not by {names!r}.")
    return list(dict.fromkeys(listed))
