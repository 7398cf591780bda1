"""What all optimizers share: settings, state for each parameter, and one compiled update."""

import functools
from collections.abc import Callable
from fnmatch import fnmatchcase
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pullback._backends.buffer import Buffer
from pullback._base import trees
from pullback._base.errors import ArgumentError, ArgumentTypeError, ShapeError, warn
from pullback._base.habits import refuse_habit, refuse_parameters
from pullback._capture.tracer import Capture, capture, from_host
from pullback._graph import ops
from pullback._graph.pairs import packed_type
from pullback._graph.types import (
    HALVES,
    Dtype,
    Shape,
    float32,
    int64,
    is_complex,
    is_float,
    real_dtype,
)
from pullback._runtime import pending
from pullback._runtime.context import context, node_of, rebind
from pullback._tensor.applying import apply, beside, call, from_array, holding, lazy_zeros
from pullback._tensor.creation import astype, constant
from pullback._tensor.elementwise import where
from pullback._tensor.leaves import leaves
from pullback._tensor.packing import packed, unpacked
from pullback._tensor.sparse import SPARE, SparseGradient, along_rows, from_dense, sparse_tables
from pullback._tensor.tensor import Tensor
from pullback._transforms.autodiff.moves import moving
from pullback._transforms.autodiff.structs import Differentiable
from pullback._transforms.autodiff.unreached import Unreached
from pullback._transforms.compiled import Compiled, never
from pullback.optim import _settings
from pullback.optim._inputs import InputsCache, SettingKey
from pullback.optim._settings import Groups, Setting


class Optimizer:
    """The base of optimizers. It is not bound to a model, and keeps its state by parameter path.

    To update several models with one optimizer, pass them as one tree:
    `optimizer.update([a, b], [grads_a, grads_b])`. A new layer at an old layer's path inherits its
    state, or is refused if the shapes differ. To prevent that, delete the paths from the dict
    `state`. The update rules are PyTorch's, without `dampening` or `maximize`.

    **Settings** are attributes. A numeric one may be a number, a scalar tensor, or a function of
    the number of updates so far. Changing it compiles nothing, except for the first momentum other
    than 0 and for flags such as `nesterov`. Assigning a setting that does not exist gives a
    warning.

    **Groups** map patterns to other settings, and you can change them later in `groups`. A pattern
    matches whole paths with the shell's `*`, `?` and `[0-3]`, and `*` matches dots too. For each
    setting the first match wins. A pattern that matches nothing is an error, and so is an unknown
    setting.

    Steps are counted for each parameter, so Adam starts afresh on one that is unfrozen late.
    float16 and bfloat16 parameters have float32 state and a float32 master copy, which is replaced
    if you assign to the parameter. State that decays to a subnormal number becomes zero, because
    such numbers are very slow on Intel processors.
    """

    lr: Setting
    groups: dict[str, dict[str, Any]]

    # Settings that decide which ops `_advance` makes. It gets them as the plain values they are.
    _switches: ClassVar[tuple[str, ...]] = ()
    # Settings that need no state while they are zero. `_advance` then gets None.
    _optional: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls) and cls.__module__.startswith(f"{__package__}."):
            cls.__init__ = _without_parameters(vars(cls)["__init__"])  # type: ignore[method-assign]

    def __init__(self, groups: Groups | None = None, **settings: Any) -> None:
        if context.trace is not None:
            context.trace.refuse("makes an optimizer")
        self._setting_names = tuple(settings)
        vars(self).update(settings, groups=_settings.watched(groups))
        self.state: dict[str, dict[str, Tensor]] = {}
        self._updates = from_array(np.array(0))  # A tensor, so that a failed step undoes it too.
        self._inputs = InputsCache(self._setting_names)
        # Where the whole update cannot be replayed, as with a `move` that counts, its sums can.
        self._compiled, self._arithmetic = Compiled(type(self)._move), Compiled(type(self)._update)
        self._inputs.of(self).values(0)

    def __setattr__(self, name: str, value: Any) -> None:
        is_setting = name == "groups" or name in vars(self).get("_setting_names", ())
        if is_setting and not isinstance(value, Tensor):
            _settings.note_change(name)
        # A subclass from elsewhere may have any attributes.
        is_ours = type(self).__module__.startswith(f"{__package__}.")
        if is_ours and not name.startswith("_") and name != "state" and not hasattr(self, name):
            settings = ", ".join(self._setting_names)
            warn(f"{type(self).__name__} makes no use of `{name}`. Its settings are {settings}.")
        super().__setattr__(name, _settings.watched(value) if name == "groups" else value)

    if not TYPE_CHECKING:  # A type checker would take any misspelt name as defined.

        def __getattr__(self, name):
            if not hasattr(type(self), name):
                refuse_habit("Optimizer", name)
            return object.__getattribute__(self, name)  # Python's own error, or a property's.

    def __repr__(self) -> str:
        names = self._setting_names + ("groups",) * bool(self.groups)
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in names)})"

    @property
    def updates(self) -> int:
        """The count of updates made."""
        return int(self._updates)

    def update(self, model: Any, grads: Any) -> None:
        """Update the parameters of a model, or of any other tree, in place.

        A parameter that has no gradient, or that the loss did not reach, keeps its value and its
        optimizer state. A struct that defines `move` is updated through that method.

        The gradient of a parameter that the loss did not reach reads as zeros. It stays marked as
        unreached through `map_leaves`, clipping, scaling, sums and `all_reduce`, until you give it
        another value. Both sides of a `pb.cond` or a `pb.where` count as reached.
        """
        arguments = self, model, grads
        if context.is_outermost:
            with pending.step():
                self._compiled.call(arguments, {}, pending.may_end, with_arrays=False)
        else:
            self._compiled.call(arguments, {}, never, with_arrays=False)

    def _move(self, model: Any, grads: Any) -> None:
        if grads is None and any(x._is_parameter for x in leaves(model).values()):
            raise ArgumentTypeError("update needs the model's gradient, but got None.")
        with moving(model, grads) as work:
            if not work and not leaves(model):
                raise ArgumentTypeError(
                    f"There are no tensors to update in this {type(model).__name__}.",
                    hint="A lazy layer has none until its first use.",
                )
            if self.groups:
                _settings.require_matches(self.groups, model, leaves(model) | work)
            forms, tables = self._inputs.of(self).forms, sparse_tables(trees.flatten(model))
            pairs: dict[str, tuple[Tensor, Any]] = dict(work)
            for path, (parameter, grad) in pairs.items():
                self._prepare(path, parameter, settings := self._chosen(path, forms))
                if parameter in tables and isinstance(grad, Tensor):
                    pairs[path] = parameter, (grad := from_dense(grad))
                if isinstance(grad, SparseGradient) and (switch := self._mixes_rows(settings)):
                    raise ArgumentError(
                        f"{type(self).__name__} steps by a whole matrix, so it cannot update only "
                        f"the used rows of the sparse table {path!r}.",
                        hint=f"Pass groups={{{path!r}: {{{switch!r}: False}}}}, or make it dense.",
                    )
            reads_state = bool(self.groups) or self._is_scheduled()
            self._arithmetic(self, pairs, from_host(self._count_update, reads_state))

    def _anticipate(self, model: Any) -> None:
        """Make a model's state now, so that its first step is the same program as the rest."""
        if type(self).update is not Optimizer.update:
            return
        if not trees.walk(model, Differentiable):  # A struct's tangent may have another form.
            forms = self._inputs.of(self).forms
            for path, x in leaves(model).items():
                if x._is_parameter:
                    self._prepare(path, x, self._chosen(path, forms))

    def _state_shapes(self, settings: Any, shape: Shape) -> dict[str, Shape]:
        """Name the tensors that are kept for a parameter. They start as zeros.

        All are floats, except "steps". Of the settings, only the switches have their values.
        """
        return {}

    def _advance(self, settings: Any, state: Any, parameter: Tensor, grad: Tensor) -> Any:
        """Return the change of one parameter, and assign the new values of its `state`."""
        raise NotImplementedError

    def _mixes_rows(self, settings: Any) -> str | None:
        """Name the switch, if one is on, by which a row's step depends on the other rows."""
        return None

    def _decay(self, settings: Any, parameter: Tensor) -> Tensor:
        """Return `weight_decay * parameter`. With no decay, an infinity does no harm."""
        return apply(ops.chain, settings.weight_decay, parameter)

    def _given(self) -> dict[SettingKey, Any]:
        """Return the optimizer's own settings, and those of each group."""
        names = self._setting_names
        given: dict[SettingKey, Any] = {(None, name): getattr(self, name) for name in names}
        for pattern, group in self.groups.items():
            given |= {
                (pattern, k): x for k, x in _settings.overrides(pattern, group, names).items()
            }
        return given

    def _is_scheduled(self) -> bool:
        """Whether any setting depends on the count of updates."""
        return any(map(callable, self._given().values()))

    def _chosen(self, path: str, given: dict[SettingKey, Any]) -> SimpleNamespace:
        """Return the settings that hold for one parameter."""
        owners = [pattern for pattern in self.groups if fnmatchcase(path, pattern)]
        chosen = {name: given[None, name] for name in self._setting_names}
        for owner in reversed(owners):
            chosen |= {name: x for (pattern, name), x in given.items() if pattern == owner}
        return SimpleNamespace(**chosen)

    def _guarded(self) -> dict[str, Any]:
        return {"state": self.state, **self._inputs.of(self).guarded}

    def _prepare(self, path: str, parameter: Tensor, settings: Any) -> None:
        state = self.state.setdefault(path, {})
        shapes = self._state_shapes(settings, packed_type(parameter._node.type).shape)
        if parameter.dtype in HALVES:
            shapes = shapes | {"master": parameter.shape}
        for field, shape in shapes.items():
            if field not in state or (state[field].shape != shape and _is_unused(state)):
                dtype = int64 if field == "steps" else _working_dtype(parameter)
                state[field] = lazy_zeros(shape, dtype)
            elif state[field].shape != shape:
                name = repr(path) if path else "The tensor"
                raise ShapeError(
                    f"{name} has shape {parameter.shape}, but this optimizer has been updating "
                    f"a parameter of shape {state[field].shape} under that name.",
                    hint="Give each model an optimizer of its own, and keep state in an nn.Buffer. "
                    "If you replaced a layer, optimizer.state.clear() starts afresh.",
                )

    def _count_update(self) -> Tensor:
        """Return the settings for this update. It runs in Python even inside a compiled step."""
        cache, node = self._inputs, (count := self._updates)._node
        updates = (node.value or pending.read(count)).integer()
        cache.used = inputs = cache.of(self)
        values = holding(inputs.values(updates), node.source)
        rebind(count, pending.data(Buffer.of_integer(updates + 1), node.source, node.device))
        return values

    def _update(self, work: dict[str, tuple[Tensor, Any]], values: Tensor) -> None:
        def in_dtype(name: str, form: Any, dtype: Dtype) -> Any:
            if name in self._switches or form is None:
                return form
            if isinstance(form, Tensor) and form.shape:
                raise ShapeError(f"{name} must be one number, not a tensor of shape {form.shape}.")
            return astype(form if isinstance(form, Tensor) else values[form], dtype)

        forms = self._inputs.of(self).forms
        given = {
            dtype: {key: in_dtype(key[1], x, dtype) for key, x in forms.items()}
            for dtype in dict.fromkeys(_working_dtype(x) for x, _ in work.values())
        }
        as_others = functools.partial(self._as_others, {})
        dense = self._advanced if context.eager else as_others
        for path, (parameter, grad) in work.items():
            settings = self._chosen(path, given[_working_dtype(parameter)])
            with context.changed(numbers_are_constants=True):
                advanced = self._by_rows if isinstance(grad, SparseGradient) else dense
                for tensor, new in advanced(settings, self.state[path], parameter, grad):
                    rebind(tensor, node_of(beside(new, parameter)))

    def _as_others(
        self,
        traced: dict[Any, Capture],
        settings: Any,
        kept: dict[str, Tensor],
        parameter: Tensor,
        grad: Any,
    ) -> list[tuple[Tensor, Tensor]]:
        """Do what `_advanced` does, but trace it only once for all the parameters of one kind."""

        def advanced(parameter: Tensor, gradient: Tensor, *state: Tensor) -> list[Tensor]:
            twins, gradient.__class__ = dict(zip(kept, state, strict=True)), type(grad)
            return [+new for _, new in self._advanced(settings, twins, parameter, gradient)]

        operands = [parameter, grad, *kept.values()]
        key = (
            type(grad),
            *kept,
            *[x._node.type for x in operands],
            *map(id, vars(settings).values()),
        )
        if (body := traced.get(key)) is None:
            body = traced[key] = capture(advanced, operands, "An optimizer's update")
        values = call(body.graph, list(map(node_of, operands + body.inputs)))
        return list(zip([*kept.values(), parameter], values, strict=True))

    def _by_rows(
        self, settings: Any, kept: dict[str, Tensor], table: Tensor, grad: SparseGradient
    ) -> list[tuple[Tensor, Tensor]]:
        """Advance the rows whose gradient is not all zeros. A count of steps is the table's."""
        rows, is_whole = grad.rows, grad.rows.shape[0] == len(table)
        if rows.shape[0] == 0:
            return []
        parts = {
            x: x if is_whole or not x.shape else apply(ops.gather, x, rows)
            for x in (*kept.values(), table)
        }
        state = {field: parts[x] for field, x in kept.items()}
        has_value = (grad.values != 0).any(tuple(range(1, table.ndim)))
        is_used = has_value & (rows != constant(SPARE, int64))
        changes, found = [], self._advanced(settings, state, parts[table], grad.values)
        for tensor, (old, new) in zip(parts, found, strict=True):
            new = where(along_rows(is_used, tensor), new, old) if tensor.shape else new
            # A spare place writes row 0 back as it was, before any place that really is row 0.
            changes.append(
                (tensor, new if old is tensor else apply(ops.scatter, tensor, rows, new))
            )
        return changes

    def _advanced(
        self, settings: Any, kept: dict[str, Tensor], parameter: Tensor, grad: Any
    ) -> list[tuple[Tensor, Tensor]]:
        """Pair each tensor of the state, and then the parameter, with its next value."""
        state, dtype, value = SimpleNamespace(**kept), _working_dtype(parameter), parameter
        if is_complex(parameter.dtype):  # Each part is a parameter, as in PyTorch.
            value, grad = packed(value), type(grad)(packed(astype(grad, parameter.dtype)))
        if is_half := parameter.dtype in HALVES:
            # The float32 copy holds while it rounds to the weight. Otherwise someone has set that.
            is_current = astype(state.master, parameter.dtype) == parameter
            value = where(is_current, state.master, astype(parameter, dtype))
        value = value + self._advance(
            settings, state, value, Tensor(astype(grad, dtype, copy=False))
        )
        if is_half:
            state.master = value
        value = unpacked(value, parameter.dtype)
        changes = [(x, _flushed(getattr(state, field))) for field, x in kept.items()]
        changes.append((parameter, astype(value, parameter.dtype, copy=False)))
        if isinstance(grad, Unreached):
            has_value = (grad != 0).any()
            changes = [(old, where(has_value, new, old)) for old, new in changes]
        return changes


def _without_parameters(constructor: Callable[..., None]) -> Callable[..., None]:
    """For `AdamW(parameters, lr=1e-3)`, Python itself would only say that `lr` is given twice."""

    @functools.wraps(constructor)
    def __init__(self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        refuse_parameters(type(self).__name__, args[0] if args else kwargs.get("params"))
        constructor(self, *args, **kwargs)

    return __init__


def _is_unused(state: dict[str, Tensor]) -> bool:
    """Whether it is still all zeros, as after a first step that failed. No trace sees the reads."""
    values = [tensor._node.value for tensor in state.values()]
    return all(value is not None and not value.view().any() for value in values)


def _flushed(state: Tensor) -> Tensor:
    """Return the state with subnormal numbers as zero.

    A mean whose gradient has stopped decays into them and, by rounding, stays there. Intel
    processors take many times as long over each.
    """
    if not state.shape or not is_float(state.dtype):
        return state
    tiny, zero = (constant(x, state.dtype) for x in (np.finfo(state.dtype).smallest_normal, 0))
    return where(abs(state) < tiny, zero, state)


def _working_dtype(parameter: Tensor) -> Dtype:
    """In half precision, 0.999 would be 1, and the square of a small gradient 0."""
    return float32 if parameter.dtype in HALVES else real_dtype(parameter.dtype)
