"""A checked ONNX graph as a list of steps, each with its rule."""

import collections
import functools
import itertools
import typing
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from pullback._base.errors import DamagedFileError, FormatError
from pullback._graph.types import Array, Dtype
from pullback._importing.pushdown import last_readers
from pullback._tensor.elementwise import atan, where
from pullback._tensor.tensor import Tensor
from pullback.onnx._import.files import array_of
from pullback.onnx._import.table import RULES, Rule, form_of, rule_for
from pullback.onnx._types import UnsupportedError, dtype_of

MOST_NODES, MOST_DEPTH = 1_000_000, 24
# ONNX defines these by bodies that need ops which we lack.
_NOT_BY_THEIR_BODIES = {"Bernoulli", "SequenceMap"}


class Program:
    """A graph or a function's body. A graph may read the names of the graphs around it."""

    def __init__(self, inputs: Iterable[str], outputs: Iterable[str]) -> None:
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.constants: dict[str, Array] = {}
        self.steps: list[Step] = []

    @functools.cached_property
    def last_readers(self) -> dict[str, int]:
        return last_readers([*(step.inputs for step in self.steps), self.outputs])


class Definition:
    """An op that ONNX defines by a body of other ops, which may depend on its inputs' types."""

    def __init__(self, node: onnx.NodeProto, opsets: dict[str, int]) -> None:
        self.node, self.opsets = node, opsets

    def body(self, types: Sequence[onnx.TypeProto]) -> Program:
        domain = _domain(self.node.domain)
        opset = self.opsets[domain]
        schema: Any = onnx.defs.get_schema(self.node.op_type, opset, domain)
        dependent = schema.context_dependent_function_opset_versions
        versions = dependent + schema.function_opset_versions
        version = max([each for each in versions if each <= opset], default=min(versions))
        if version in dependent:
            text = schema.get_context_dependent_function_with_opset_version(
                version, self.node.SerializeToString(), [x.SerializeToString() for x in types]
            )
        else:
            text = schema.get_function_with_opset_version(version)
        if not text:
            raise ValueError("ONNX does not define it for these inputs and attributes.")
        defaults = {name: x.default_value for name, x in schema.attributes.items()}
        parser, scope = Parser(None, []), _ParseScope(self.opsets, collections.ChainMap(), {}, 0)
        program = parser.function(onnx.FunctionProto.FromString(text), self.node, defaults, scope)
        parser.refuse_the_unsupported()
        return program


class Step(NamedTuple):
    name: str
    op: str
    action: Rule | Definition | Program
    inputs: list[str]  # "" stands for an optional input or output that is left out.
    outputs: list[str]
    attributes: dict[str, Any]


class _ParseScope(NamedTuple):
    opsets: dict[str, int]
    names: collections.ChainMap[str, None]
    arguments: Mapping[str, AttributeProto]  # The attributes of the function being called.
    depth: int


class Parser:
    """Checks nodes against ONNX's schemas and our rules, and gathers all that is unsupported."""

    def __init__(self, folder: Path | None, functions: Iterable[onnx.FunctionProto]) -> None:
        self._folder = folder
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._unsupported: set[str] = set()
        self._nodes = 0
        self._bodies: dict[Hashable, tuple[Program, int]] = {}

    def model(self, model: onnx.ModelProto) -> Program:
        scope = _ParseScope(_opsets(model.opset_import), collections.ChainMap(), {}, 0)
        return self._graph(model.graph, scope)

    def function(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        defaults: Mapping[str, AttributeProto],
        outer: _ParseScope,
    ) -> Program:
        arguments = {**defaults, **{each.name: each for each in call.attribute}}
        opsets = outer.opsets | _opsets(function.opset_import)
        scope = _ParseScope(opsets, collections.ChainMap(), arguments, outer.depth + 1)
        # A body need not define the optional outputs that the call leaves out.
        outputs = [wanted and x for x, wanted in zip(function.output, call.output, strict=False)]
        return self._fill(Program(function.input, outputs), function.node, scope)

    def refuse_the_unsupported(self) -> None:
        if self._unsupported:
            found = ", ".join(sorted(self._unsupported))
            raise UnsupportedError(
                f"This ONNX model needs what Pullback does not support: {found}."
            )

    def _graph(self, graph: onnx.GraphProto, scope: _ParseScope) -> Program:
        stored = {tensor.name for tensor in graph.initializer}
        inputs = [each.name for each in graph.input if each.name not in stored]
        program = Program(inputs, [each.name for each in graph.output])
        for each in itertools.chain(graph.input, graph.output):
            kind = each.type.WhichOneof("value")
            if kind not in (None, "tensor_type"):
                self._unsupported.add(f"{kind.removesuffix('_type')} values")
            elif each.type.tensor_type.elem_type:
                self._attempt(dtype_of, each.type.tensor_type.elem_type)
        for tensor in graph.initializer:
            program.constants[tensor.name] = self._attempt(array_of, tensor, self._folder)
        for sparse in graph.sparse_initializer:
            self._unsupported.add("sparse tensors")
            scope.names[sparse.values.name] = None
        return self._fill(program, graph.node, scope._replace(names=scope.names.new_child()))

    def _count(self, nodes: int, scope: _ParseScope) -> None:
        self._nodes += nodes
        if self._nodes > MOST_NODES or scope.depth > MOST_DEPTH:
            raise FormatError(
                f"With its functions expanded, a model may have {MOST_NODES:,} nodes, "
                f"nested {MOST_DEPTH} deep. This one has more."
            )

    def _fill(
        self, program: Program, nodes: Sequence[onnx.NodeProto], scope: _ParseScope
    ) -> Program:
        self._count(len(nodes) + 1, scope)
        scope.names.update(dict.fromkeys(["", *program.inputs, *program.constants]))
        for node in nodes:
            _require_defined(node.input, scope, f"The node {node.name or node.op_type!r} reads")
            program.steps.append(self._attempt(self._step, _bound(node, scope), scope))
            scope.names.update(dict.fromkeys(node.output))
        _require_defined(program.outputs, scope, "A graph returns")
        if not self._unsupported:
            _join_log_sum_exps(program.steps)
            _join_angles(program.steps)
        return program

    def _attempt(self, function: Any, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except UnsupportedError as error:
            self._unsupported.add(error.args[0])

    def _step(self, node: onnx.NodeProto, scope: _ParseScope) -> Step:
        op, attributes = node.op_type, {}
        action: Rule | Definition | Program
        if function := self._functions.get((node.domain, op, node.overload)):
            action = self._called(function, node, scope)
        else:
            domain = _domain(node.domain)
            opset = scope.opsets.get(domain, 0)
            schema = _schema(node, domain, opset)
            if not domain and (rule := rule_for(op, opset)):
                action, attributes = rule, self._attributes(node, rule, scope)
            elif op in _NOT_BY_THEIR_BODIES or not (
                schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
            ):
                raise UnsupportedError(_full_name(node))
            else:
                action = Definition(node, scope.opsets)
        return Step(node.name or op, op, action, list(node.input), list(node.output), attributes)

    def _called(
        self, function: onnx.FunctionProto, call: onnx.NodeProto, scope: _ParseScope
    ) -> Program:
        """Equal calls share a body, so that functions which multiply are quick to count."""
        settings = [each.SerializeToString() for each in call.attribute]
        key = (
            call.domain,
            call.op_type,
            call.overload,
            scope.depth,
            *map(bool, call.output),
            *settings,
        )
        if key in self._bodies:
            self._count(self._bodies[key][1], scope)
        else:
            before, defaults = self._nodes, {each.name: each for each in function.attribute_proto}
            self._bodies[key] = self.function(function, call, defaults, scope), self._nodes - before
        return self._bodies[key][0]

    def _attributes(self, node: onnx.NodeProto, rule: Rule, scope: _ParseScope) -> dict[str, Any]:
        if any(name and not rule.input(place) for place, name in enumerate(node.input)):
            raise UnsupportedError(f"{node.op_type} with {len(node.input)} inputs")
        values = {}
        for attribute in node.attribute:
            name = attribute.name
            if name not in rule.parameters:
                raise UnsupportedError(f"{node.op_type} with the attribute {name}")
            value = self._value(onnx.helper.get_attribute_value(attribute), scope)
            form = form_of(rule.parameters[name])
            if not _is_among(value, form):
                raise UnsupportedError(f"{node.op_type} with {name}={value!r}")
            values[name] = (dtype_of(value) if value else None) if form == Dtype else value
        tests = rule.not_together
        if tests and all(name in values and tests[name](values[name]) for name in tests):
            raise UnsupportedError(f"{node.op_type} with {' and '.join(tests)} together")
        return values

    def _value(self, value: Any, scope: _ParseScope) -> Any:
        if isinstance(value, list):
            return [self._value(each, scope) for each in value]
        if isinstance(value, onnx.GraphProto):
            return self._graph(value, scope._replace(depth=scope.depth + 1))
        if isinstance(value, onnx.TensorProto):
            return array_of(value, self._folder)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _join_log_sum_exps(steps: list[Step]) -> None:
    """Take `Log(ReduceSum(Exp(x)))` as one op, which neither overflows nor loses small terms."""
    makers = _makers(steps)
    for place, step in enumerate(steps):
        chain = [step] if isinstance(step.action, Rule) and step.op == "Log" else []
        while chain and len(chain) < 3 and chain[-1].inputs and chain[-1].inputs[0] in makers:
            chain.append(makers[chain[-1].inputs[0]])
        if [each.op for each in chain] == ["Log", "ReduceSum", "Exp"]:
            _, total, exp = chain
            inputs, [rule] = [*exp.inputs, *total.inputs[1:]], RULES["ReduceLogSumExp"]
            steps[place] = step._replace(action=rule, inputs=inputs, attributes=total.attributes)


def _join_angles(steps: list[Step]) -> None:
    """Exporters write `atan2` around `Atan(Div(y, x))`, which would be NaN for a silent frame."""
    makers = _makers(steps)
    for place, step in enumerate(steps):
        if isinstance(step.action, Rule) and step.op == "Atan" and step.inputs:
            quotient = makers.get(step.inputs[0])
            if quotient is not None and quotient.op == "Div":
                steps[place] = step._replace(action=_ANGLE, inputs=quotient.inputs)


def _angle(y: Tensor, x: Tensor) -> Tensor:
    return atan(y / where((y == 0) & (x == 0), 1, x))


_ANGLE = Rule(_angle, elementwise=True)


def _makers(steps: list[Step]) -> dict[str, Step]:
    return {name: step for step in steps if isinstance(step.action, Rule) for name in step.outputs}


def _is_among(value: Any, form: Any) -> bool:
    """Whether a value, or each of a list, is one of the choices that an annotation lists."""
    origin, choices = typing.get_origin(form), typing.get_args(form)
    if origin is list and isinstance(value, list):
        return all(_is_among(each, choices[0]) for each in value)
    return origin is not Literal or value in choices


def _opsets(imported: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets = {_domain(each.domain): each.version for each in imported}
    if not all(0 < version < 2**31 for version in opsets.values()):
        raise DamagedFileError(f"The model has the impossible opsets {opsets}.")
    if (version := opsets.get("", 0)) > (newest := onnx.defs.onnx_opset_version()):
        raise FormatError(
            f"The model has opset {version}, but the onnx package knows none after {newest}.",
            hint="Upgrade onnx, or export the model with an older opset.",
        )
    return opsets


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _full_name(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _require_defined(names: Iterable[str], scope: _ParseScope, subject: str) -> None:
    for name in names:
        if name not in scope.names:
            raise DamagedFileError(f"{subject} {name!r}, which nothing before it defines.")


def _bound(node: onnx.NodeProto, scope: _ParseScope) -> onnx.NodeProto:
    """Replace references to the attributes of the enclosing function by their values."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    bound = onnx.NodeProto()
    bound.CopyFrom(node)
    del bound.attribute[:]
    for each in node.attribute:
        value = scope.arguments.get(each.ref_attr_name) if each.ref_attr_name else each
        if value is not None and value.type:
            bound.attribute.append(value)
            bound.attribute[-1].name = each.name
    return bound


def _schema(node: onnx.NodeProto, domain: str, opset: int) -> OpSchema:
    """Return ONNX's schema of a node, having checked the node against it."""
    if not onnx.defs.has(node.op_type, opset, domain):
        raise UnsupportedError(_full_name(node))
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    declared: Mapping[str, Any] = schema.attributes
    given = {each.name: each.type for each in node.attribute}
    optional = OpSchema.FormalParameterOption.Optional
    faults = [f"lacks {name}" for name, x in declared.items() if x.required and name not in given]
    faults += [
        f"has a bad attribute {name!r}"
        for name, kind in given.items()
        if name not in declared or int(declared[name].type) != kind
    ]
    faults += [
        f"lacks its input {formal.name}"
        for formal, name in zip(schema.inputs, node.input, strict=False)
        if not name and formal.option != optional
    ]
    if not schema.min_input <= len(node.input) <= schema.max_input:
        faults.append(f"has {len(node.input)} inputs")
    if not schema.min_output <= len(node.output) <= schema.max_output:
        faults.append(f"has {len(node.output)} outputs")
    if faults:
        raise DamagedFileError(f"The {node.op_type} node {node.name!r} {' and '.join(faults)}.")
    return schema
