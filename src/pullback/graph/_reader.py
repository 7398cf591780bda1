"""Programs from the JSON and the arrays of a file, of which nothing is trusted.

Each node is made by its op's schema, so every type is inferred and none is read. The rest of the
checks cover what the tensor layer guarantees to native code and a schema takes for granted.
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from pullback._backends import devices
from pullback._base.errors import ArgumentTypeError, FormatError, PullbackError
from pullback._base.source import Source
from pullback._graph import ops
from pullback._graph.graph import Graph
from pullback._graph.node import OPS, Node
from pullback._graph.ops import placement
from pullback._graph.ops.foreign import Foreign, Recipe
from pullback._graph.sizes import hint_of, is_size, vary
from pullback._graph.types import Shape, TensorType, boolean
from pullback._storage.container import Arrays, Format, Location
from pullback._tensor.applying import MOST_AXES, from_array
from pullback._tensor.tensor import Tensor
from pullback.graph import _attributes
from pullback.graph._attributes import Invalid, item, require
from pullback.graph._forms import CONTAINERS, Form
from pullback.graph._program import AMBIENT, Program, ambient_state, source_at
from pullback.graph._python import MissingBuilderError, following
from pullback.graph._size_tables import TableReader
from pullback.graph._sizes import FreeSizes
from pullback.nn._buffer import Buffer

MOST_NESTED, MOST_OPS, MOST_BYTES, MOST_JSON_LEVELS = 32, 10**6, 2**40, 128


class ProgramReader:
    def __init__(self, content: Any, arrays: Arrays, foreigns: Sequence[Foreign]) -> None:
        _require_shallow(content)
        self._arrays, self._foreigns = arrays, foreigns
        self._tensors: dict[tuple[str, str], Tensor] = {}
        self._bodies: list[Graph] = []
        self._extents: dict[int, tuple[int, int]] = {}  # A body's depth, and its ops when inlined.
        self.places = [_place(*place) for place in content["places"]]
        self._tables = [TableReader(table, self.places) for table in content.get("sizes", ())]
        self._sizes_in: dict[int, set[FreeSizes]] = {}  # For each body, at any depth.
        self._met: set[FreeSizes] = set()
        for body, lines in zip(content["bodies"], content["lines"], strict=True):
            self._bodies.append(self._body(body, lines))
        self.programs = [self._program(**entry) for entry in content["programs"]]
        for name, array in arrays.items():
            require(array.dtype != boolean or _is_boolean(array), f"array {name} is not boolean")

    @staticmethod
    @contextlib.contextmanager
    def opened(
        format: Format, url: Location, allow: Collection[str]
    ) -> Iterator[tuple["ProgramReader", Any]]:
        """Yield a file's reader and content. Python ops may come from the modules in `allow`."""
        if isinstance(allow, str) or not isinstance(allow, Collection):
            raise ArgumentTypeError(f"`allow` is a list of modules' names, not {allow!r}.")
        content, arrays = format.load(url)
        with ProgramReader.checking(f"{url} is not a valid {format.kind}"):
            yield ProgramReader(content, arrays, _python_ops(content, allow, url)), content

    @staticmethod
    @contextlib.contextmanager
    def checking(subject: str) -> Iterator[None]:
        """Report whatever malformed content raises inside this block as a `FormatError`."""
        try:
            yield
        except (FormatError, MemoryError):
            raise
        except (Invalid, PullbackError) as error:
            raise FormatError(f"{subject}: {error.args[0].rstrip('.')}.") from None
        except Exception as error:
            raise FormatError(f"{subject}: {type(error).__name__}: {error}") from error

    def weights(self, entries: dict[str, Any]) -> dict[str, Tensor]:
        weights = {}
        for name, (array, kind) in entries.items():
            # Equal arrays are stored once, but only those of one name are one value.
            if (name, array) not in self._tensors:
                self._tensors[name, array] = from_array(self._arrays[array])
            weights[name] = (Buffer if kind == "buffer" else Tensor)(self._tensors[name, array])
            weights[name]._frozen = kind == "frozen"
        return weights

    def _program(
        self,
        body: Any,
        reads: Any,
        changes: Any,
        arguments: Any,
        result: Any,
        weights: Any,
        sizes: Any = None,
    ) -> tuple[Program, dict[str, Any]]:
        require(_are_names(reads) and _are_names(changes), "names must be distinct strings")
        graph = item(self._bodies, body, "graph")
        require(len(reads) == len(graph.parameters), "each parameter needs one name")
        free = None if sizes is None else item(self._tables, sizes, "table of sizes").sizes
        require(self._sizes_in[id(graph)] <= {free}, "a graph has another's sizes")
        program = Program(graph, reads, changes, _form(*arguments), _form(*result), free)
        require(program.arguments.kind == "dict", "the arguments must have names")
        require(len(program.outputs) + len(changes) == len(graph.outputs), "an output is unnamed")
        require({*program.inputs, *changes} <= set(reads), "a name stands for no parameter")
        require(set(AMBIENT).isdisjoint(program.inputs), "an input has a reserved name")
        require(set(weights) == set(program.weights), "the weights are not those of the graph")
        found = [(name, node.type) for name, node in program.named(graph.outputs)[1].items()]
        found += [(name, x._node.type) for name, x in ambient_state().items() if name in reads]
        for name, (array, kind) in weights.items():
            require(kind in ("tensor", "buffer", "frozen"), f"{name} is of an unknown kind")
            found.append((name, TensorType(self._arrays[array].shape, self._arrays[array].dtype)))
        for name, type in found:
            require(type == program.types[name], f"{name} is {type}, not {program.types[name]}")
        if free is not None:
            axes = [x for name in program.inputs for x in program.types[name].shape if is_size(x)]
            require(set(axes) == set(free.variables), "its free axes are not those of its inputs")
            others = [program.types[name] for name in reads if name not in program.inputs]
            require(not any(vary(*x.shape) for x in others), "a weight has a free axis")
        return program, weights

    def _body(self, data: Any, lines: Any) -> Graph:
        parameters, self._met = [], set()
        for dtype, shape in data["parameters"]:
            type = TensorType(*self._decoded([shape, {"dtype": dtype}]))
            _require_possible(type)
            parameters.append(ops.parameter(type=type))
        values, depth, size = list(parameters), 0, 0
        for (name, inputs, attributes), line in zip(data["nodes"], lines, strict=True):
            try:
                node = self._node(name, [item(values, n, "value") for n in inputs], attributes)
                node.source = item(self.places, line, "place")
                results = ops.results(node) if node.op.has_several_results else [node]
                for result in results:
                    _require_possible(result.type)
                    result.source = node.source
            except (Invalid, PullbackError) as error:
                raise Invalid(f"v{len(values)} = {name!s:.40}: {error.args[0]}") from None
            values += results
            bodies = list(map(id, _graphs_in(node.attributes)))
            extents = [self._extents[body] for body in bodies]
            self._met.update(*[self._sizes_in[body] for body in bodies])
            depth = max([depth, *(inner + 1 for inner, _ in extents)])
            size += len(results) + sum(count for _, count in extents)
            require(depth <= MOST_NESTED, f"graphs may nest {MOST_NESTED} deep")
            require(size <= MOST_OPS, f"a graph may have {MOST_OPS:,} ops with its calls inlined")
        graph = Graph.between(parameters, [item(values, n, "value") for n in data["outputs"]])
        self._extents[id(graph)], self._sizes_in[id(graph)] = (depth, size), self._met
        return graph

    def _node(self, name: Any, inputs: list[Node], data: Any) -> Node:
        op = ops.size if name == ops.size.name else OPS.get(name)
        if not op or op.is_private:
            raise Invalid("this release has no such op")
        attributes = {key: self._decoded(value) for key, value in data.items()}
        _attributes.check(op, attributes)
        if op is ops.constant:
            bits, dtype = attributes["bits"], attributes["dtype"]
            is_number = len(bits) == dtype.itemsize and (dtype != boolean or bits <= b"\x01")
            require(is_number, f"its bits are not one {dtype}")
        if op is ops.size:
            require(is_size(attributes["value"]), "its value is no free size")
        if op is placement.to_device:
            attributes["device"] = devices.checked(attributes["device"])
        return op(*inputs, **attributes)

    def _decoded(self, data: Any) -> Any:
        return _attributes.decode(data, self._bodies, self._foreigns, self._size)

    def _size(self, reference: Any) -> Any:
        number, terms = reference
        table = item(self._tables, number, "table of sizes")
        self._met.add(table.sizes)
        return table.size(terms)


def unpickled(content: Any, reads: Any, changes: Any, arguments: Form, result: Form) -> Program:
    """Return the program whose body is the content's last. A pickle may import what it likes."""
    foreigns = [following(Recipe(*entry)) for entry in content["python"]]
    reader = ProgramReader(content, {}, foreigns)
    sizes = next((table.sizes for table in reader._tables), None)
    return Program(reader._bodies[-1], reads, changes, arguments, result, sizes)


def _python_ops(content: Any, allow: Collection[str], url: Location) -> list[Foreign]:
    recipes = [Recipe(*entry) for entry in content["python"]]
    require(all(_are_texts(recipe) for recipe in recipes), "a Python op is malformed")
    if refused := sorted({recipe.module for recipe in recipes} - set(allow)):
        raise MissingBuilderError(
            f"{url} has Python ops from {', '.join(map(repr, refused))}, and loading it "
            "would run that code.",
            hint=f"If you trust it, pass allow={refused}, or --allow on the command line.",
        )
    return [following(recipe) for recipe in recipes]


def _graphs_in(value: Any) -> Iterator[Graph]:
    """Yield the bodies among attributes, and those that only a derivative runs."""
    if isinstance(value, Graph):
        yield value
    for each in value if isinstance(value, tuple) else ():
        yield from _graphs_in(each)


def _require_possible(type: TensorType) -> None:
    shape = type.shape
    require(_attributes.conforms(shape, Shape), f"{shape!r:.100} is not a shape")
    shape = tuple(map(hint_of, shape))
    require(len(shape) <= MOST_AXES, f"a tensor may have {MOST_AXES} axes")
    require(min(shape, default=0) >= 0, f"{shape} has a negative size")
    # An empty tensor still has strides, which its other sizes could overflow.
    size = math.prod(filter(None, shape)) * type.dtype.itemsize
    require(size <= MOST_BYTES, f"{type} is over the limit of 1 TiB for one value")


def _require_shallow(content: Any) -> None:
    level = [content]
    for _ in range(MOST_JSON_LEVELS):
        containers = [
            x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)
        ]
        level = [value for container in containers for value in container]
    require(not level, f"its JSON may nest {MOST_JSON_LEVELS} deep")


def _form(kind: Any, content: Any) -> Form:
    require(kind != "link", "a file cannot hold a result that contains itself")
    if kind in CONTAINERS:
        keys = [key for key, _ in content]
        allowed = (str, int) if kind in ("tuple", "list", "dict") else (str,)
        require(all(type(key) in allowed for key in keys), "a key is malformed")
        require(len(set(keys)) == len(keys), "a key is repeated")
        return Form(kind, tuple((key, _form(*part)) for key, part in content))
    kinds = {str: ("tensor", "fixed"), type(None): ("fixed", "unused")}.get(type(content), ())
    require(kind in kinds, "the nesting of the inputs or outputs is malformed")
    return Form(kind, content)


def _place(file: Any, line: Any, module_path: Any) -> Source:
    require(_are_texts([file, module_path]) and type(line) is int, "a place is malformed")
    return source_at(file, line, module_path)


def _are_texts(values: Any) -> bool:
    return all(type(value) is str for value in values)


def _are_names(names: Any) -> bool:
    return type(names) is list and _are_texts(names) and len(set(names)) == len(names)


def _is_boolean(array: Any) -> bool:
    """Native code takes a boolean's byte to be 0 or 1."""
    return bool(array.view(np.uint8).max(initial=0) <= 1)
