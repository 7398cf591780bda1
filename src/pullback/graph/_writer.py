"""Programs and their weights, as the JSON and the arrays of a file."""

import copyreg
import hashlib
import json
import os
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from pullback._base.errors import FormatError
from pullback._graph.node import Node
from pullback._graph.ops.foreign import Foreign
from pullback._graph.sizes import is_size
from pullback._graph.types import Array
from pullback._storage.container import Format, Location
from pullback._tensor.tensor import Tensor
from pullback.graph import _attributes
from pullback.graph._program import Program, numbered, operations
from pullback.graph._python import recipe_of
from pullback.graph._reader import ProgramReader, unpickled
from pullback.graph._size_tables import TableWriter
from pullback.graph._sizes import FreeSizes
from pullback.nn._buffer import Buffer

_OPS_SINCE_VERSION_2 = frozenset(
    [
        "complex",
        "real",
        "imag",
        "fft",
        "rfft",
        "irfft",
        "eig",
        "solve_triangular",
        "safe_sqrt",
        "erfc",
        "erfinv",
        "lgamma",
        "polygamma",
        "dropout_mask",
        "top_positions",
        "print",
    ]
)


class _InternTable:
    """Entries in order of first use. Equal ones are kept once, whatever objects they came from."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self._positions: dict[Hashable, int] = {}

    def add(self, entry: Any, key: Hashable = None) -> int:
        position = self._positions.setdefault(key or json.dumps(entry), len(self.entries))
        if position == len(self.entries):
            self.entries.append(entry)
        return position


class ProgramWriter:
    def __init__(self) -> None:
        self._programs, self._bodies, self._python = _InternTable(), _InternTable(), _InternTable()
        self._places, self._arrays = _InternTable(), _InternTable()
        self._written: dict[int, int] = {}
        self._foreigns: dict[int, Foreign] = {}
        self._tables: dict[FreeSizes, TableWriter] = {}

    def add(self, program: Program, weights: Mapping[str, Tensor]) -> int:
        """Return the program's number in the file."""
        entry = {
            "body": self._number(program.body),
            "reads": program.reads,
            "changes": program.changes,
            "arguments": program.arguments,
            "result": program.result,
            "weights": {name: self._weight(weights[name]) for name in program.weights},
        }
        if program.sizes is not None:
            entry["sizes"] = self._table(program.sizes)
        return self._programs.add(entry)

    def save(self, format: Format, path: Location, **more: Any) -> None:
        """Version 2 added free axes and ops. A file with neither keeps version 1."""
        names = {node[0] for body, _ in self._bodies.entries for node in body["nodes"]}
        if not self._tables and names.isdisjoint(_OPS_SINCE_VERSION_2):
            format = format._replace(version=1)
        format.save(path, *self.finished(**more))

    def place(self, source: Any) -> int:
        """A file is named without its folder, which would tie the bytes to one machine."""
        file = os.path.basename(source.code.co_filename)
        return self._places.add([file, source.line, source.module_path])

    def finished(self, **more: Any) -> tuple[dict[str, Any], dict[str, Array]]:
        tables = [table.table(self.place) for table in self._tables.values()]
        content = {
            "programs": self._programs.entries,
            "bodies": [body for body, _ in self._bodies.entries],
            "python": self._python.entries,
            **({"sizes": tables} if tables else {}),
            **more,
            "places": self._places.entries,
            "lines": [lines for _, lines in self._bodies.entries],
        }
        arrays = {str(number): array for number, array in enumerate(self._arrays.entries)}
        # A file that cannot be read must fail now, while its source is still at hand.
        with ProgramReader.checking("This cannot be saved"):
            ProgramReader(json.loads(json.dumps(content)), arrays, list(self._foreigns.values()))
        return content, arrays

    def _table(self, sizes: FreeSizes) -> int:
        if sizes not in self._tables:
            self._tables[sizes] = TableWriter(sizes)
        return list(self._tables).index(sizes)

    def _number(self, value: Any) -> Any:
        if is_size(value):
            return [self._table(value.sizes), self._tables[value.sizes].terms(value)]
        if isinstance(value, Foreign):
            self._foreigns.setdefault(number := self._python.add(recipe_of(value)), value)
            return number
        if id(value) not in self._written:
            numbers, nodes = numbered(value), operations(value)
            body = {
                "parameters": [
                    [node.dtype.name, _attributes.encode(node.shape, self._number)]
                    for node in value.parameters
                ],
                "nodes": [self._node(node, numbers) for node in nodes],
                "outputs": [numbers[node] for node in value.outputs],
            }
            lines = [self.place(node.source) for node in nodes]
            self._written[id(value)] = self._bodies.add((body, lines))
        return self._written[id(value)]

    def _node(self, node: Node, numbers: dict[Node, int]) -> list[Any]:
        try:
            attributes = {name: _attributes.encode(x, self._number) for name, x in node.attributes}
        except _attributes.Invalid as error:
            raise FormatError(f"{node.op} cannot be saved: {error}.", source=node.source) from None
        return [node.op.name, [numbers[operand] for operand in node.inputs], attributes]

    def _weight(self, tensor: Tensor) -> list[str]:
        array = np.asarray(tensor)
        digest = hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
        kind = "buffer" if isinstance(tensor, Buffer) else "frozen" if tensor._frozen else "tensor"
        return [str(self._arrays.add(array, (tensor._node.type, digest))), kind]


def _pickled(program: Program) -> tuple[Any, ...]:
    """Ops and source lines do not pickle, so the body travels as it does in a file."""
    writer = ProgramWriter()
    writer._number(program.body)
    content = json.loads(json.dumps(writer.finished()[0]))
    return unpickled, (content, program.reads, program.changes, program.arguments, program.result)


copyreg.pickle(Program, _pickled)
