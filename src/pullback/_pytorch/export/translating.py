"""From an exported graph to a program."""

import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from pullback._base.errors import UnsupportedError
from pullback._graph.types import is_inexact
from pullback._importing.values import folded
from pullback._pytorch.export.meta_module import MetaModule
from pullback._pytorch.parts import Conv1D, TorchLinear
from pullback._pytorch.program import (
    AtenCall,
    AtenGraph,
    Interpreter,
    LinearPath,
    Name,
    WeightPath,
    names_in,
)
from pullback._pytorch.table import RULES, AtenRule
from pullback._pytorch.tensors import OUR_DTYPES, array_of
from pullback._runtime.context import context

_PLACEMENT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype"}
_CHECKS = {"_assert_scalar"}


def name_of(target: Any) -> str:
    """Return the key of an operator's rule."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target).removeprefix("aten.").removesuffix(".default")
    if isinstance(target, torch._ops.HigherOrderOperator):
        return f"higher_order.{target.name()}"
    return f"python.{getattr(target, '__name__', target)}"


def module_of(node: Node) -> tuple[str, str]:
    """Return the path and the class of the innermost module that made a node."""
    stack = [x for x in node.meta.get("nn_module_stack", {}).values() if x[0].startswith("module")]
    path, kind = stack[-1] if stack else ("", "the model")
    return _path(path.partition("@")[0]), str(kind).rpartition(".")[2]


def _path(target: str) -> str:
    return target.removeprefix("module").removeprefix(".")


def _needed(module: GraphModule) -> list[Node]:
    """Return the calls that the outputs depend on, and those that check or change something."""
    needed: set[Node] = set()
    for node in reversed(module.graph.nodes):
        schema = getattr(node.target, "_schema", None)
        has_effect = name_of(node.target) in _CHECKS or (schema and schema.is_mutable)
        # This one changes its statistics, though its schema does not say so.
        is_norm = name_of(node.target) in ("batch_norm", "instance_norm") and node.args[5]
        if node.op == "output" or has_effect or is_norm or not needed.isdisjoint(node.users):
            needed.add(node)
    return [x for x in module.graph.nodes if x in needed and x.op == "call_function"]


def unsupported_in(root: GraphModule) -> list[Node]:
    graphs = [each for each in root.modules() if isinstance(each, GraphModule)]
    return [node for graph in graphs for node in _needed(graph) if not _is_supported(node)]


def _is_supported(node: Node) -> bool:
    rule, value = RULES.get(name_of(node.target)), node.meta.get("val")
    if rule is None or (isinstance(value, torch.Tensor) and value.dtype not in OUR_DTYPES):
        return False
    args = torch.fx.node.map_arg(node.args, lambda x: x.meta.get("val"))
    return rule.only_if is None or bool(rule.only_if(*args))


def _dtypes(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_dtypes, value))
    return OUR_DTYPES[value.dtype] if isinstance(value, torch.Tensor) else None


class Translation:
    """`inputs` are PyTorch's fake tensors, whose sizes are symbols."""

    def __init__(self, exported: ExportedProgram, meta: MetaModule) -> None:
        self._meta, signature = meta, exported.graph_signature
        self._weights: dict[Node, str] = {}
        nodes, constants, inputs = {x.name: x for x in exported.graph.nodes}, {}, []
        for spec in signature.input_specs:
            node, target = nodes[spec.arg.name], spec.target or ""
            if spec.kind is InputKind.USER_INPUT:
                inputs.append(node)
            elif _path(target) in meta.weights:
                self._weights[node] = _path(target)
            elif isinstance(value := exported.constants.get(target), torch.Tensor):
                constants[node.name] = array_of(value).copy()
            elif node.users:
                raise UnsupportedError(f"The module uses {_path(target)}, which is no tensor.")
        self.inputs = [node.meta["val"] for node in inputs]
        # After `len(x)` the batch size is a number. As ops, what is made of it can still follow it.
        self._folds = not any(type(n) is int and n > 1 for x in self.inputs for n in x.shape[:1])
        self.changed: list[Name | WeightPath] = []
        for spec in signature.output_specs:
            if spec.kind is OutputKind.USER_INPUT_MUTATION:
                self.changed.append(Name(spec.target))
            elif (path := _path(spec.target or "")) in meta.weights:
                self.changed.append(WeightPath(path))
            elif spec.kind is not OutputKind.USER_OUTPUT:
                raise UnsupportedError(
                    f"The module changes {path}, which is no parameter or buffer.",
                    hint="Register it with register_buffer.",
                )
        self.program = self._program(exported.graph_module, inputs, constants)

    def _program(self, module: GraphModule, inputs: list[Node], known: dict[str, Any]) -> AtenGraph:
        steps: list[AtenCall] = []
        for node in _needed(module):
            step = self._step(node, steps)
            if self._folds and (results := _folded(step, known)):
                known[step.name] = results if isinstance(step.dtypes, list) else results[0]
            else:
                steps.append(step)
        outputs = self._argument(
            list(module.graph.output_node().args[0]), module.graph.output_node()
        )
        read = set(names_in([*steps, *outputs]))
        constants = {name: value for name, value in known.items() if name in read}
        return AtenGraph([node.name for node in inputs], constants, steps, outputs)

    def _step(self, node: Node, earlier: list[AtenCall]) -> AtenCall:
        name, dtypes = name_of(node.target), _dtypes(node.meta.get("val"))
        rule, args = RULES[name], self._argument(node.args, node)
        kwargs = {k: self._argument(x, node) for k, x in node.kwargs.items() if k not in _PLACEMENT}
        if rule.wants_dtype:
            kwargs["dtype"] = dtypes
        if name == "pullback.with_backward":
            args[2:] = [_backward(earlier, *args[2:])]
        elif not kwargs and (call := self._layer_call(name, args)):
            rule, args = AtenRule(operator.call), call
        return AtenCall(node.name, rule, args, kwargs, dtypes, module_of(node)[0])

    def _layer_call(self, name: str, args: list[Any]) -> list[Any] | None:
        """Call a `Linear` itself where its own weight and bias are applied, for its adapter."""
        if name not in ("linear", "addmm"):
            return None
        x, weight, bias = [*args, None][:3] if name == "linear" else [*args[1:], args[0]]
        owner, _, field = weight.rpartition(".") if type(weight) is WeightPath else ("", "", "")
        is_layer = self._meta.linears.get(owner) is (TorchLinear if name == "linear" else Conv1D)
        own_bias = f"{owner}.bias" if f"{owner}.bias" in self._meta.weights else None
        return (
            [LinearPath(owner), x] if is_layer and field == "weight" and bias == own_bias else None
        )

    def _argument(self, value: Any, user: Node) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(each, user) for each in value]
        if not isinstance(value, Node):
            is_placement = isinstance(value, torch.device | torch.layout | torch.memory_format)
            return None if is_placement or isinstance(value, torch.dtype) else value
        if value.op == "get_attr":
            body = getattr(value.graph.owning_module, str(value.target))
            return self._program(
                body, list(body.graph.find_nodes(op="placeholder", sort=False)), {}
            )
        if value not in self._weights:
            return Name(value.name)
        # PyTorch uses one name for a tied tensor. The user's own still holds once they are untied.
        paths, module = self._meta.weights[self._weights[value]], module_of(user)[0]
        return WeightPath(next((x for x in paths if x.rpartition(".")[0] == module), paths[0]))


def _folded(step: AtenCall, known: dict[str, Any]) -> list[Any]:
    """Return a step's results, if they depend on no input, weight or free size.

    Floats are left to the kernels, so that their bits are the same whichever sizes are free.
    """
    dtypes = step.dtypes if isinstance(step.dtypes, list) else [step.dtypes]
    if any(dtype is not None and is_inexact(dtype) for dtype in dtypes):
        return []
    if step.rule.is_random or not all(type(x) is Name and x in known for x in names_in(step)):
        return []

    def compute() -> list[Any]:
        result = Interpreter(known, lambda _: None, "").result_of(step)
        return result if isinstance(step.dtypes, list) else [result]

    with context.changed(numbers_are_constants=True, products_in=None, inspector=None):
        return folded(compute)


def _backward(steps: list[AtenCall], seeds: list[Name], gradients: list[Any]) -> AtenGraph:
    """Take the steps that depend on some seeds out of a list, as a program of their own."""
    later, inner = set[str](seeds), list[AtenCall]()
    for step in steps:
        if not later.isdisjoint(names_in(step)):
            later.add(step.name)
            inner.append(step)
    steps[:] = [step for step in steps if step.name not in later]
    return AtenGraph(list(seeds), {}, inner, gradients)
