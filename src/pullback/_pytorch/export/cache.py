"""The exports of one module, by the form of the call, the modes, the environment and the shapes."""

import contextlib
import dataclasses
import sys
import types
import uuid
from collections.abc import Hashable, Iterator
from typing import Any, Self

from pullback._base.errors import TracingError, warn
from pullback._graph.sizes import hint_of, is_size
from pullback._graph.traced_sizes import is_free
from pullback._pytorch.arguments import Call, ExampleCall
from pullback._pytorch.export.environment import Environment
from pullback._pytorch.export.exporting import Shapes, exported
from pullback._pytorch.export.meta_module import MetaModule
from pullback._pytorch.program import Exported
from pullback._runtime.context import context

_MOST_SHAPES, _MOST_EXPORTS, _MOST_ENVIRONMENTS = 4096, 64, 4


@dataclasses.dataclass
class _Version:
    """The exports that hold while the environment is as it was."""

    environment: Environment
    identity: int = dataclasses.field(default_factory=lambda: uuid.uuid4().int)
    by_form: dict[Hashable, list[Exported]] = dataclasses.field(default_factory=dict)
    by_shapes: dict[Hashable, Exported] = dataclasses.field(default_factory=dict)


class Exports:
    """A module's programs, made when first needed. Copies share it, and walks do not enter it."""

    def __init__(self, meta: MetaModule, example: ExampleCall) -> None:
        self.meta, self.example = meta, example
        self._versions: list[_Version] = []  # The latest first.
        self._has_warned = False

    def get(self, call: Call, modes: tuple[bool, ...]) -> Exported:
        shapes = tuple(x.shape for x in call.tensors)
        if not any(is_size(size) for shape in shapes for size in shape):
            return self._for_shapes(call, modes, shapes)
        # At a size of 1, PyTorch's operators would fix a graph's free axis.
        hints = tuple(tuple(max(hint_of(n), 2 * is_free(n)) for n in shape) for shape in shapes)
        if call.has_free_axes:  # The other exports may have fixed an image's.
            with _unwatched():
                self.meta.refresh()
                found = exported(self.meta, call, modes, hints, has_run=False)
        else:
            found = self._for_shapes(call, modes, hints)
        if not found.accepts(shapes):  # Sizes that vary learn their conditions here.
            raise TracingError(
                "the PyTorch module takes another path at size 1, so give the example a size of 2 "
                "or more"
            )
        return found

    def _for_shapes(self, call: Call, modes: tuple[bool, ...], shapes: Shapes) -> Exported:
        form, version = (call.form, modes), self._version()
        if (found := version.by_shapes.get((form, shapes))) is None:
            known = version.by_form.setdefault(form, [])
            with _unwatched():
                found = next((each for each in known if each.accepts(shapes)), None)
                if found is None:
                    found = exported(self.meta, call, modes, shapes, has_run=bool(known))
                    known[:] = [*known[-_MOST_EXPORTS:], found]
            if len(version.by_shapes) > _MOST_SHAPES:
                version.by_shapes.clear()
            version.by_shapes[form, shapes] = found
        return found

    def _version(self) -> _Version:
        with _unwatched():
            if version := self._known_version():
                return version
            if len(self._versions) == _MOST_ENVIRONMENTS and not self._has_warned:
                self._has_warned = True
                names = ", ".join(x.name for x in self._versions[0].environment.changes())
                warn(
                    f"The PyTorch module is exported and compiled again at each change of "
                    f"{names:.200}, which is slow. Keep that in a buffer, or pass it as a tensor."
                )
            version = _Version(Environment(self.meta.module))
        self._versions = [version, *self._versions[: _MOST_ENVIRONMENTS - 1]]
        return version

    def _known_version(self) -> _Version | None:
        self.meta.refresh()
        return next((x for x in self._versions if not x.environment.changes()), None)

    def _guarded(self) -> dict[str, Any]:
        version = self._known_version()
        return {"identity": version and version.identity}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Exports, (self.meta, self.example)


@contextlib.contextmanager
def _unwatched() -> Iterator[None]:
    """An export depends on nothing but its key, so a replay need not account for its code."""
    watcher = sys.getprofile()
    if is_ours := isinstance(watcher, types.FunctionType) and context.trace is not None:
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours:
            sys.setprofile(watcher)
