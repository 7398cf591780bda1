"""Guards: all that a proof has read, as one straight-line function."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from pullback._base import thread_state, trees
from pullback._base.errors import ArgumentError
from pullback._capture.proof import DECLARED, Expression, Proof, Reading, Unprovable
from pullback._tensor.tensor import Tensor

# From a call's arguments, keywords and function to its objects, or to None if a guard fails.
Guards = Callable[[Any, Any, Any], list[Any] | None]

_MOST_VALUES, _MOST_LOCALS = 100_000, 24


class Guarded:
    """The Python state that a call depends on. Of its `objects`, a later call may have others."""

    def __init__(self, proof: Proof, args: Any, kwargs: Any, function: Any) -> None:
        roots = {Expression("args"): args, Expression("kwargs"): kwargs}
        for owner, name in thread_state.guarded:
            roots[Expression(f"{{1}}.{name}", owner)] = getattr(owner, name)
        roots[Expression("{1}", Tensor)], roots[Expression("function")] = Tensor, function
        self.proof, self._readings = proof, (readings := {id(roots): Reading([], roots, True)})

        def parts(value: Any) -> trees.Children:
            if len(readings) > _MOST_VALUES:
                raise Unprovable("too many objects")
            if id(value) not in readings:
                try:
                    readings[id(value)] = proof.read(value)
                except Unprovable as reason:
                    raise Unprovable(f"{reason}, at {_path_to(value, readings)}") from None
            return readings[id(value)].parts

        try:
            self._flat = flat = trees.flatten(roots, trees.Readers(lambda _: parts), whole=True)
        except (ArgumentError, RecursionError):
            raise Unprovable("a long chain of objects") from None
        self._positions = [
            n
            for n, value in enumerate(flat.values)
            if not (n in flat.repeats or readings[id(value)].is_fixed or flat.keys[n] is DECLARED)
        ]
        self._positions.sort(key=lambda n: not isinstance(flat.values[n], Tensor))
        self.objects = [flat.values[n] for n in self._positions]

    def reaches(self, value: Any) -> bool:
        return id(value) in self._readings

    def require_unchanged(self, after: list[Any] | None) -> None:
        """Check what the guards have returned after the call that they were made for."""
        pairs = zip(self.objects, after or (), strict=False)
        if after is None or any(x is not y and not isinstance(x, tuple) for x, y in pairs):
            raise Unprovable("a change of Python state")

    def guards(self, hidden: Sequence[Tensor]) -> Guards:
        """The `hidden` tensors, which no name leads to, follow the `objects` in the result."""
        flat, lines, known, constants = self._flat, list[str](), set[str](), dict[str, Any]()
        uses = Counter[str]()

        def written(expression: Expression, variable: str) -> str:
            # Values go in by name, so no text of a user's ever becomes code.
            names = [f"c{id(constant)}" for constant in expression.constants]
            uses.update(names)
            constants.update(zip(names, expression.constants, strict=True))
            return expression.text.format(variable, *names)

        def require(checks: list[Expression], variable: str) -> None:
            for line in [f"if not ({written(check, variable)}): return" for check in checks]:
                if line not in known:  # Classes share their bases.
                    known.add(line)
                    lines.append(line)

        texts = [""]  # By position, the variable or the expression that gives each value.
        for n, value in enumerate(flat.values[1:], 1):
            key, reading = flat.keys[n], self._readings[id(value)]
            texts.append(part := written(key, texts[flat.owners[n]]))
            is_itself = key.text == "{1}"
            if reading.is_fixed and not reading.parts:
                require(reading.checks[is_itself:], part)
            elif n in flat.repeats:
                lines += [f"if {part} is not {texts[flat.repeats[n]]}: return"] * (not is_itself)
            elif reading.is_fixed and is_itself:
                require(reading.checks[1:], part)
            else:
                lines.append(f"v{n} = {part}")
                texts[n] = f"v{n}"
                require(reading.checks, texts[n])
        names = [texts[n] for n in self._positions]
        for tensor in hidden:
            names.append(written(Expression("{1}", tensor), ""))
            require(self.proof.read(tensor).checks, names[-1])
        tensors = sum(isinstance(x, Tensor) for x in self.objects)
        others = [f"id({texts[n]})" for n in self._apart()] + names[len(self._positions) :]
        # Python builds a longer sequence one item at a time.
        parts = [f"*({', '.join(names[n : n + 30])},)" for n in range(0, len(names), 30)]
        lines.append(f"objects = [{', '.join(parts)}]")
        distinct = ", ".join([f"*objects[:{tensors}]", *others])
        lines.append(f"if len({{{distinct}}}) == {tensors + len(others)}: return objects")
        body = "".join(f"\n        {line}" for line in lines)
        # A local is quicker to load than a global.
        common = "".join(f", {name}={name}" for name, _ in uses.most_common(_MOST_LOCALS))
        text = f"def guards(args, kwargs, function, type=type{common}):\n    try:{body}"
        text += "\n    except Exception: pass"
        exec(compile(text, "<guards>", "exec"), constants)
        guards: Guards = constants.pop("guards")
        return guards

    def _apart(self) -> list[int]:
        """Return the containers that must all differ. Two do if the tensors within them do."""
        flat, above, found = self._flat, set[int](), []
        for n in sorted(self._positions, reverse=True):
            if n in above or isinstance(flat.values[n], Tensor):
                above.add(flat.owners[n])
            elif not isinstance(flat.values[n], tuple):
                found.append(n)
        return found


def _path_to(value: Any, readings: dict[int, Reading]) -> str:
    """Return the names by which the proof first came to a value, for the log."""
    owners: dict[int, tuple[int, Expression]] = {}
    for owner, reading in readings.items():
        for expression, part in reading.parts.items():
            owners.setdefault(id(part), (owner, expression))
    names, at = list[str](), id(value)
    while at in owners:
        at, expression = owners.pop(at)
        names += [x for x in expression.constants if type(x) is str]
    return ".".join(reversed(names)) or "an argument"
