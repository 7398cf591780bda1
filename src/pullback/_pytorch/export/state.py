"""What a call assigns to its modules and its environment, which `torch.export` forgets."""

import collections
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from pullback._base import trees
from pullback._base.errors import TracingError
from pullback._pytorch.export.draws import drawing_error
from pullback._pytorch.export.environment import INTERNAL, Environment, Mutation, by_id

_NUMBERS = (bool, int, float)
_CONTAINERS = (list, dict, collections.deque)
_MOVES = {"to", "type", "type_as", "float", "cpu", "detach", "clone", "contiguous", "__get__"}
_DRAWS = ("rand", "bernoulli", "normal", "uniform", "multinomial", "dropout", "exponential")


class Assignments(TorchFunctionMode):
    """Call the module inside this. It notes which tensors depend on the inputs' values or on draws,
    and which are computed from a tensor in a plain attribute. Those in the attributes that are
    `carried` over from an earlier call depend on its inputs.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        inputs: Sequence[torch.Tensor],
        environment: Environment,
        carried: Collection[str],
    ) -> None:
        super().__init__()
        self._varying = {id(x): x for x in inputs}
        self._before = {
            path: (part, dict(part._buffers), _contents(part))
            for path, part in module.named_modules()
        }
        self._environment = environment
        held = environment.tensors() + [
            (trees.joined(path, name), x)
            for path, (_, _, attributes) in self._before.items()
            for name, x in attributes.items()
        ]
        self._kept = by_id([x for _, x in held])
        self._varying |= by_id([x for name, x in held if name in carried])
        self._derived: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # It reads the branches of `torch.cond`.
            return func(*args, **kwargs or {})
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        made = by_id(args[0] if name == "__setitem__" else result)
        if name.startswith(_DRAWS):
            self._varying |= made
        elif made and not (name.startswith("new_") or name.endswith("_like")):
            operands = args[:1] if name == "to" or name.endswith("_as") else (args, kwargs)
            given = by_id(operands).keys()
            if given & self._varying.keys():
                self._varying |= made
            if given & self._derived.keys():
                self._derived |= made
            elif given & self._kept.keys():
                (self._kept if name in _MOVES else self._derived).update(made)
        return result

    def undone(self) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
        """Put the buffers back, and return by path their new values and whatever else may be state.

        A cache, which no input's value enters and which does not follow from its own last value, is
        not state. Nor are the numbers beside it, such as its length.
        """
        buffers, state, others = {}, {}, {}
        for path, (part, old_buffers, old_attributes) in self._before.items():
            prefix, old = path and f"{path}.", old_attributes | old_buffers
            has_cache, numbers = False, {}
            for name, new in (_contents(part) | part._buffers).items():
                if not (pairs := _changes(new, old.get(name))):
                    continue
                if _fits(new, old_buffers.get(name)):
                    buffers[prefix + name] = new
                elif any(self._is_state(*pair) for pair in pairs):
                    state[prefix + name] = _pytree.tree_map(_after_the_trace, new)
                elif any(isinstance(x, torch.Tensor) for x, _ in pairs):
                    has_cache = True
                elif any(type(x) in (*_NUMBERS, torch.SymInt) for x, _ in pairs):
                    numbers[prefix + name] = _pytree.tree_map(_after_the_trace, new)
                elif not by_id(new):
                    others[prefix + name] = _pytree.tree_map(_after_the_trace, new)
            for name, new in numbers.items():
                if not has_cache or _has_counted(new, old.get(name.removeprefix(prefix))):
                    state[name] = new
            part._buffers.clear()
            part._buffers.update(old_buffers)
        # A flag may say that something is set up, such as hooks, and the next call needs that too.
        return buffers, state and state | others

    def left_behind(self) -> tuple[list[str], dict[str, Any]]:
        """Return the names of what the call has set up in its environment, and its scratch by name.

        The first may be a flag that is set once. Scratch is a tensor that the code both stores and
        reads, as with a hook's features. Caches are undone, and what is surely state is an error.
        Ask after the trace, which would record a look at a tensor.
        """
        environment = self._environment
        refuse_state(environment.iterators)
        taken = environment.clear_lru_caches()
        refuse_state({name for tensor, name in taken.items() if tensor in self._varying})
        changes, scratch = [], []
        for change in environment.changes():
            if change.place.is_generator:
                raise drawing_error(change.name)
            if id(change.place.holder) in environment.own_containers:  # `undone` has judged it.
                change.place.assign(environment.before(change.place))
            elif any(self._is_state(*pair) for pair in _changes(change.new, change.old)):
                refuse_state([] if change.key in environment.keys_read else [change.name])
                scratch.append(change)
            else:
                changes.append(change)
        set_up = self._set_up(changes)
        specs = {x.name: _pytree.tree_map(_after_the_trace, x.new) for x in scratch}
        for change in scratch:
            change.assign(_filled(specs[change.name]))
        return [x for x in set_up if x not in specs], specs

    def _set_up(self, changes: list[Mutation]) -> list[str]:
        environment = self._environment
        if any(by_id(x.new) for x in changes):
            refuse_state([x.name for x in changes if _has_counted(x.new, x.old)])
            environment.restore()
            return []
        for change in changes:
            if any(isinstance(x, torch.SymInt) for x in _pytree.tree_leaves(change.new)):
                change.assign(_pytree.tree_map(_after_the_trace, change.new))
        return [x.name for x in environment.changes()]

    def _is_state(self, new: Any, old: Any) -> bool:
        return id(new) in self._varying or (id(new) in self._derived and _fits(new, old))


def refuse_state(names: Collection[str]) -> None:
    if names:
        raise TracingError(
            f"The module keeps state between calls in {', '.join(names):.200}, and an export "
            "would repeat its first call for ever.",
            hint="Keep it in a buffer of a fixed shape, or pass it in and out.",
        )


def _has_counted(new: Any, old: Any) -> bool:
    """Whether a number that changed beside a cache has taken a step, as its length would not."""
    return any(
        {type(x), type(y)} <= {int, float} and (type(x) is float or abs(x - y) == 1)
        for x, y in _changes(new, old)
    )


def _contents(part: torch.nn.Module) -> dict[str, Any]:
    """Its attributes, with copies of the containers, which a call may change in place."""
    return {
        name: _pytree.tree_map(lambda leaf: leaf, x) if isinstance(x, _CONTAINERS) else x
        for name, x in vars(part).items()
        if name not in INTERNAL
    }


def _changes(new: Any, old: Any) -> list[tuple[Any, Any]]:
    """Pair each leaf that has changed with what was in its place."""
    if new is old:
        return []
    pairs = itertools.zip_longest(_pytree.tree_leaves(new), _pytree.tree_leaves(old))
    return [(x, y) for x, y in pairs if (repr(x) != repr(y) if type(x) in _NUMBERS else x is not y)]


def _after_the_trace(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt):
        return leaf.node.hint or 1
    return _TensorSpec(leaf) if isinstance(leaf, torch.Tensor) else leaf


class _TensorSpec:
    """Stands for a tensor of a trace, after that trace."""

    def __init__(self, like: torch.Tensor) -> None:
        self.shape = list(map(_after_the_trace, like.shape))
        self.dtype = like.dtype

    def filled(self) -> torch.Tensor:
        """Any values will do that a state is unlikely to start with."""
        return torch.full(self.shape, 7).to(self.dtype)


class _Count:
    """Stands for a number that each call changes, or a list that each adds to.

    It can be advanced or printed, and no more.
    """

    def _advance(self, _: Any) -> "_Count":
        return self

    def _read(self, *_: Any) -> NoReturn:
        raise TypeError("The result may depend on a count.")

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = append = extend = _advance
    __bool__ = __eq__ = __ne__ = _read
    __hash__ = object.__hash__

    def __format__(self, _: str) -> str:
        return "?"


def with_unknown_counts(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return the parts of a state that hold counts, in a form that no call can depend on.

    No few trials could find the one call at which a count makes a difference.
    """
    hidden = {path: _hidden(x, second[path]) for path, x in first.items() if path in second}
    return {path: x for path, x in hidden.items() if _Count in map(type, _pytree.tree_leaves(x))}


def _hidden(first: Any, second: Any) -> Any:
    if _pytree.tree_is_leaf(first):
        is_count = type(first) in (int, float) and type(second) is not _Count and first != second
        return _Count() if is_count else second
    if type(first) is not type(second):
        return second
    (old, _), (new, structure) = (
        _pytree.tree_flatten(x, lambda part: part is not first and part is not second)
        for x in (first, second)
    )
    return structure.unflatten(list(map(_hidden, old, new))) if len(old) == len(new) else _Count()


def outline(state: dict[str, Any]) -> Any:
    """Return what Python code may learn of a state without reading a tensor."""

    def of_leaf(x: Any) -> Any:
        return x.shape if type(x) is _TensorSpec else repr(x) if type(x) in _NUMBERS else type(x)

    return {name: list(map(of_leaf, _pytree.tree_leaves(x))) for name, x in state.items()}


def with_state(module: torch.nn.Module, state: dict[str, Any]) -> torch.nn.Module:
    """Make a module as its first call left it, but for the values of the tensors."""
    for path, value in state.items():
        owner, _, name = path.rpartition(".")
        setattr(module.get_submodule(owner), name, _filled(value))
    return module


def _filled(value: Any) -> Any:
    return _pytree.tree_map_only(_TensorSpec, _TensorSpec.filled, value)


def _fits(new: Any, old: Any) -> bool:
    if not (isinstance(new, torch.Tensor) and isinstance(old, torch.Tensor)):
        return False
    is_fixed = all(type(size) is int for size in new.shape)
    return is_fixed and (new.shape, new.dtype) == (old.shape, old.dtype)
