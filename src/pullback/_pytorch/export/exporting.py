"""Running `torch.export` on a module, for one form of call and one mode."""

import collections
import contextlib
import dataclasses
import functools
import io
import logging
import os
import threading
import traceback
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from pullback._base.errors import PullbackError, ShapeError, TracingError, UnsupportedError
from pullback._base.settings import logger
from pullback._base.source import PACKAGE, here, scope
from pullback._capture.proof import is_immutable
from pullback._graph.sizes import hint_of, is_size
from pullback._graph.types import Shape, is_inexact
from pullback._pytorch.arguments import Call
from pullback._pytorch.export.clocks import clock_error
from pullback._pytorch.export.conditions import Conditions
from pullback._pytorch.export.draws import without_draws
from pullback._pytorch.export.environment import Environment, preserved
from pullback._pytorch.export.gradients import keeping_gradients
from pullback._pytorch.export.meta_module import MetaModule
from pullback._pytorch.export.state import (
    Assignments,
    outline,
    refuse_state,
    with_state,
    with_unknown_counts,
)
from pullback._pytorch.export.substitutes import Substitutes
from pullback._pytorch.export.translating import Translation, module_of, name_of, unsupported_in
from pullback._pytorch.outputs import Outputs
from pullback._pytorch.program import Exported, Name, WeightPath
from pullback._pytorch.table import RULES
from pullback._pytorch.tensors import TORCH_DTYPES, array_of
from pullback._tensor.tensor import Tensor

Shapes = tuple[Shape, ...]

_lock = threading.RLock()  # An export changes PyTorch's global state.
_MOST_MODULES = 3
_MOST_REPEATS = 6


def exported(
    meta: MetaModule, call: Call, modes: tuple[bool, ...], shapes: Shapes, has_run: bool
) -> Exported:
    """If this form of call `has_run` with other shapes, a failure is the fault of these."""
    logger.info("Exporting a PyTorch module for %s", str(call))
    # Without this, a free size is taken to be above 1, and no condition says where that mattered.
    from_one = torch.fx.experimental._config.patch(backed_size_oblivious=True)
    with _lock, _quietly(), from_one, torch.inference_mode(False), torch.enable_grad():
        try:
            try:
                program, seen = _exported(meta, call, modes, shapes, may_vary=True)
            except (PullbackError, GuardOnDataDependentSymNode):
                raise
            except Exception:  # Some code needs Python's own integers, or is too slow without.
                program, seen = _exported(meta, call, modes, shapes, may_vary=False)
        except PullbackError:
            raise
        except Exception as error:
            raise _explained(error, call, has_run) from error
        translation = Translation(program, meta)
        accepts = Conditions(translation.inputs, shapes)
        changed = [*translation.changed, *map(WeightPath, seen.buffers)]
        return Exported(translation.program, changed, seen.result, accepts)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """PyTorch warns of its own internals, and prints whole graphs before it raises."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


@dataclasses.dataclass
class _Observed:
    """What a trace learns besides its graph. See `Exported` and `Assignments`."""

    environment: Environment
    carried: Collection[str]
    assignments: Assignments | None = None
    result: Any = None
    buffers: list[str] = dataclasses.field(default_factory=list)
    state: dict[str, Any] = dataclasses.field(default_factory=dict)
    set_up: list[str] = dataclasses.field(default_factory=list)
    scratch: dict[str, Any] = dataclasses.field(default_factory=dict)


class _FlatModule(torch.nn.Module):
    """Takes and returns lists of tensors, so that PyTorch need not know the classes around them."""

    def __init__(
        self,
        module: torch.nn.Module,
        trained: list[str],
        call: Call,
        seen: _Observed,
        may_vary: bool,
    ) -> None:
        super().__init__()
        self._trained = trained
        self.module, self._call, self._seen, self._may_vary = module, call, seen, may_vary

    def forward(self, tensors: list[torch.Tensor]) -> list[Any]:
        bound, outputs, seen = self._call.with_tensors(tensors), list[Any](), self._seen
        assignments = Assignments(self.module, tensors, seen.environment, seen.carried)
        seen.assignments = assignments
        trained = [x for path, x in self.module.named_parameters() if path in self._trained]
        substitutes = Substitutes(is_timed=self._may_vary)
        with without_draws(), substitutes, assignments, keeping_gradients(trained):
            result = self.module(*bound.args, **bound.kwargs)
        buffers, seen.state = assignments.undone()
        seen.result, seen.buffers = _form_of(result, outputs), list(buffers)
        return [*buffers.values(), *outputs]


def _form_of(value: Any, outputs: list[Any]) -> Any:
    """Return a result with a number in the place of each tensor, and add those to `outputs`."""
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool):
        outputs.append(value)
        return Name(len(outputs) - 1)
    if dataclasses.is_dataclass(value):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        value = fields | (dict(value) if isinstance(value, Mapping) else {})
    if isinstance(value, Mapping):
        return Outputs({key: _form_of(each, outputs) for key, each in value.items()})
    if isinstance(value, tuple | list):
        items = [_form_of(each, outputs) for each in value]
        if hasattr(value, "n_fields"):  # What `torch.max` and the like return.
            return _named_tuple(type(value))._make(items)
        return getattr(value, "_make", list if isinstance(value, list) else tuple)(items)
    return value if is_immutable(value) else f"<a {type(value).__name__}, which is left out>"


@functools.cache
def _named_tuple(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, kind.__match_args__)


def _free_axes(x: Tensor, call: Call) -> list[int]:
    """An image keeps its height and width: with those free, some exports take many minutes."""
    if call.has_free_axes:
        return [axis for axis, size in enumerate(x.shape) if is_size(size)]
    sizes = x.shape[:1] if x.ndim > 3 and is_inexact(x.dtype) else x.shape
    return [axis for axis, size in enumerate(sizes) if hint_of(size) > 1]


def _exported(
    meta: MetaModule, call: Call, modes: tuple[bool, ...], shapes: Shapes, may_vary: bool
) -> tuple[ExportedProgram, _Observed]:
    types = [(shape, x.dtype) for shape, x in zip(shapes, call.tensors, strict=True)]
    free = [dict.fromkeys(_free_axes(x, call) if may_vary else (), Dim.AUTO) for x in call.tensors]

    def export(
        state: dict[str, Any], carried: Collection[str] = ()
    ) -> tuple[ExportedProgram, _Observed]:
        blanks = [torch.empty(shape, dtype=TORCH_DTYPES[dtype]) for shape, dtype in types]
        module = with_state(meta.instance(modes), state)
        flat = _FlatModule(
            module, meta.trained, call, seen := _Observed(Environment(module), carried), may_vary
        )
        dims = (free,) if any(free) else None
        with scope.changed(source=here()):  # Or our errors would name a line of PyTorch's.
            program = torch.export.export(flat, (blanks,), dynamic_shapes=dims, strict=False)
        assert seen.assignments is not None
        seen.set_up, seen.scratch = seen.assignments.left_behind()
        return program, seen

    with preserved(meta.module) as environment:
        program, seen = export({})
        if seen.state or seen.set_up or seen.scratch:
            _require_repeatable(export, program, seen)
        if clocks := environment.clocks():
            for clock in clocks:
                clock.assign(clock.new)
            if _fingerprint(export(seen.state)[0]) != _fingerprint(program):
                raise clock_error([x.name for x in clocks])
    return _supported(program), seen


def _require_repeatable(
    export: Callable[[dict[str, Any], Collection[str]], tuple[ExportedProgram, _Observed]],
    program: ExportedProgram,
    first: _Observed,
) -> None:
    """What a call has changed is harmless if later calls would do just the same.

    Repeat it until the state has settled, since a delay line takes some calls to fill.
    """
    state, scratch, counts = first.state, first.scratch, dict[str, Any]()
    outlines: list[Any] = []
    while (current := outline(state | scratch)) not in outlines:
        outlines.append(current)
        try:
            again, later = export(state, current.keys())
        except Exception:
            refuse_state(counts)
            raise
        refuse_state(later.set_up)
        if _fingerprint(again) != _fingerprint(program) or len(outlines) > _MOST_REPEATS:
            refuse_state([*state, *first.set_up, *scratch])
        counts |= (found := with_unknown_counts(state, later.state))
        state, scratch = state | later.state | found, scratch | later.scratch


def _fingerprint(program: ExportedProgram) -> Any:
    blank = program.graph_signature.buffers  # Those that are not persistent count as constants.
    constants = [array_of(x).tobytes() for k, x in program.constants.items() if k not in blank]
    return program.graph_module.code, constants


def _supported(program: ExportedProgram) -> ExportedProgram:
    """Decompose what has no rule, and rewrite changes in place. That is another trace."""
    if missing := unsupported_in(program.graph_module):
        _untie_buffers(program)
        table, refused = torch.export.default_decompositions(), {x.target for x in missing}
        kept = {
            op: table.pop(op) for op in list(table) if name_of(op) in RULES and op not in refused
        }
        program = program.run_decompositions(table)
        if others := {x.target for x in unsupported_in(program.graph_module)}:
            # PyTorch can decompose more than Core ATen asks for.
            known = {**decomposition_table, **kept}
            if more := {op: known[op] for op in others if op in known}:
                table.update(more)
                with contextlib.suppress(Exception):  # Then the ops are reported as they are.
                    program = program.run_decompositions(table)
    if missing := unsupported_in(program.graph_module):
        raise _unsupported(missing)
    return program


def _untie_buffers(program: ExportedProgram) -> None:
    """The graph reads a tied buffer by one name, but a trace cannot change one that has two."""
    for tensors in (program.state_dict, program.constants):
        for path in tensors.keys() & set(program.graph_signature.buffers):
            tensors[path] = torch.empty_like(tensors[path])


def _unsupported(nodes: list[torch.fx.Node]) -> UnsupportedError:
    users: dict[str, dict[str, None]] = {}
    for node in nodes:
        op = node.meta.get("original_aten") if "prims" in str(node.target) else None
        name = str(op or node.target).removesuffix(".default")
        path, kind = module_of(node)
        users.setdefault(name, {})[f"{path} ({kind})" if path else kind] = None
    lines = ["This PyTorch module needs operators that Pullback does not support:"]
    for name, modules in sorted(users.items()):
        others = f", and {len(modules) - _MOST_MODULES} more" * (len(modules) > _MOST_MODULES)
        lines.append(f"{name}, in {', '.join(list(modules)[:_MOST_MODULES])}{others}")
    return UnsupportedError("\n  ".join(lines))


def _explained(error: Exception, call: Call, has_run: bool) -> PullbackError:
    libraries = (os.path.dirname(torch.__file__) + os.sep, PACKAGE + os.sep, "<")
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [x for x in frames if not x.filename.startswith((*libraries, contextlib.__file__))]
    place = "".join(f"\n  in {x.filename}:{x.lineno}: {x.line}" for x in theirs[-1:])
    if isinstance(error, GuardOnDataDependentSymNode):
        return TracingError(
            f"The module's Python depends on a tensor's value, which an export cannot hold.{place}",
            hint="Branch with torch.where or torch.cond. In transformers, set layerdrop to 0 and "
            "apply_spec_augment=False.",
        )
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return (ShapeError if has_run else TracingError)(
        f"The PyTorch module cannot be exported for {call}.\n  {cause}{place}"
    )
