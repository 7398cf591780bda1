"""From a builder's steps to a checked model, and from that to files."""

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from pullback._graph.pairs import packed_array
from pullback._graph.sizes import is_size
from pullback._graph.types import Array, is_float
from pullback._storage.folder import Folder
from pullback.onnx._export.builder import Builder, OnnxBody, OnnxNode, Value
from pullback.onnx._types import CODES, TRAINED, UnsupportedError

OPSET, IR_VERSION = 21, 10
# A protobuf message holds under 2 GB. This leaves room for the nodes.
MOST_INSIDE = 2**31 - 2**26
_LEAST_OUTSIDE, _ALIGNMENT = 1024, 4096

_REARRANGEMENTS: dict[str, Callable[..., Array]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: x.take(indices, axis, mode="wrap"),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape),
    "Transpose": lambda x, perm: x.transpose(perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
}


class Assembly:
    """A finished graph. `outputs` maps each output's name to the value that it has."""

    def __init__(self, builder: Builder, inputs: list[Value], outputs: Mapping[str, Value]) -> None:
        self._builder, self._renamed = builder, dict[str, str]()
        results = []
        for name, x in outputs.items():
            held = builder.laid(x, range(x.rank))
            if held in self._renamed or all(held not in step.outputs for step in builder.steps):
                held = builder.copied(x)
            self._renamed[held] = name
            results.append(Value(held, x.shape, x.dtype, x.layout))
        body = _pruned(OnnxBody(inputs, builder.steps, results))
        self._body = _pruned(body._replace(steps=self._with_weights_rearranged(body)))
        read = set(_reads(self._body))
        self._arrays = {name: x for name, x in builder.arrays.items() if name in read}

    def _with_weights_rearranged(self, body: OnnxBody) -> list[OnnxNode]:
        """Store each weight in the layout that its one reader wants. A tied one is stored once."""
        arrays, trained = self._builder.arrays, self._builder.trained
        readers, steps = collections.Counter(_reads(body)), []
        for step in body.steps:
            weights = [name for name in step.inputs if name in trained]
            if (
                step.op in _REARRANGEMENTS
                and weights
                and step.outputs[0] not in self._renamed
                and all(name in arrays for name in step.inputs)
                and all(readers[name] == 1 for name in weights)
            ):
                operands = [arrays[name] for name in step.inputs]
                array = _REARRANGEMENTS[step.op](*operands, **step.attributes)
                if array.size == sum(arrays[name].size for name in weights):
                    [name], first = step.outputs, weights[0]
                    arrays[name], trained[name] = array, trained[first]
                    self._renamed[name] = self._name(first)
                    continue
            steps.append(step)
        return steps

    def save(self, folder: Folder, name: str, external_data: bool) -> None:
        model = helper.make_model(
            self._graph(self._body, "model"),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="pullback",
        )
        large = {key: x for key, x in self._arrays.items() if x.nbytes >= _LEAST_OUTSIDE}
        model.graph.initializer.extend(
            self._tensor(key) for key in self._arrays if key not in large
        )
        self._check(model, large)
        if large and (external_data or sum(x.nbytes for x in large.values()) > MOST_INSIDE):
            location = f"{name}.data"
            folder.write_with(
                location, lambda path: self._put_outside(model, large, path, location)
            )
        else:
            model.graph.initializer.extend(map(self._tensor, large))
        folder.write(name, model.SerializeToString())

    def _check(self, model: onnx.ModelProto, large: Mapping[str, Array]) -> None:
        """Check a copy in which the large weights are inputs, so that none is copied."""
        sketch = onnx.ModelProto()
        sketch.CopyFrom(model)
        sketch.graph.input.extend(
            helper.make_tensor_value_info(self._name(name), CODES[x.dtype], x.shape)
            for name, x in large.items()
        )
        try:
            onnx.checker.check_model(sketch, full_check=True)
        except onnx.shape_inference.InferenceError as error:
            raise UnsupportedError(f"ONNX cannot hold this model: {error}") from None

    def _put_outside(
        self, model: onnx.ModelProto, arrays: Mapping[str, Array], path: Path, location: str
    ) -> None:
        with path.open("wb") as file:
            for name, array in arrays.items():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensor = self._tensor(name, is_outside=True)
                entries = {"location": location, "offset": file.tell(), "length": array.nbytes}
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
                model.graph.initializer.append(tensor)
                file.write(np.ascontiguousarray(array).view(np.uint8).data)

    def _tensor(self, name: str, is_outside: bool = False) -> onnx.TensorProto:
        array, trained = self._arrays[name], self._builder.trained
        tensor = onnx.TensorProto(
            name=self._name(name), data_type=CODES[array.dtype], dims=array.shape
        )
        if is_outside:
            tensor.data_location = onnx.TensorProto.EXTERNAL
        else:
            tensor.raw_data = array.tobytes()
        if is_float(array.dtype) and (array.ndim or name in trained):
            tensor.metadata_props.add(key=TRAINED, value=str(trained.get(name, False)).lower())
        return tensor

    def _name(self, name: str) -> str:
        return self._renamed.get(name, name)

    def _graph(self, body: OnnxBody, name: str) -> onnx.GraphProto:
        inputs, outputs = (list(map(self._declared, each)) for each in (body.inputs, body.outputs))
        return helper.make_graph(list(map(self._node, body.steps)), name, inputs, outputs)

    def _node(self, step: OnnxNode) -> onnx.NodeProto:
        attributes: dict[str, Any] = {
            key: self._graph(x, key) if isinstance(x, OnnxBody) else x
            for key, x in step.attributes.items()
        }
        inputs, outputs = (list(map(self._name, each)) for each in (step.inputs, step.outputs))
        node = helper.make_node(step.op, inputs, outputs, step.outputs[0], **attributes)
        helper.set_metadata_props(node, step.metadata)
        return node

    def _declared(self, x: Value) -> onnx.ValueInfoProto:
        shape = [str(size) if is_size(size) else size for size in x.shape]
        return helper.make_tensor_value_info(self._name(x.name), CODES[x.dtype], shape)


def write_test_data(folder: Folder, kind: str, names: Sequence[str], values: Sequence[Any]) -> None:
    for number, (name, value) in enumerate(zip(names, values, strict=True)):
        tensor = onnx.numpy_helper.from_array(packed_array(np.asarray(value)), name)
        folder.write(f"test_data_set_0/{kind}_{number}.pb", tensor.SerializeToString())


def _reads(body: OnnxBody) -> Iterator[str]:
    yield from (x.name for x in body.outputs)
    for step in body.steps:
        yield from _reads_of(step)


def _reads_of(step: OnnxNode) -> Iterator[str]:
    yield from step.inputs
    for attribute in step.attributes.values():
        if isinstance(attribute, OnnxBody):
            yield from _reads(attribute)


def _pruned(body: OnnxBody) -> OnnxBody:
    """Drop the steps that a fusion has left without a reader."""
    needed, steps = {x.name for x in body.outputs}, []
    for step in reversed(body.steps):
        if not needed.isdisjoint(step.outputs):
            attributes = {
                k: _pruned(x) if isinstance(x, OnnxBody) else x for k, x in step.attributes.items()
            }
            steps.append(step._replace(attributes=attributes))
            needed.update(_reads_of(steps[-1]))
    return body._replace(steps=steps[::-1])
