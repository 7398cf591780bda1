"""Checks that the schemas share."""

from collections.abc import Sequence
from typing import Any

from pullback._base.errors import DtypeError, ShapeError
from pullback._graph.sizes import is_size, same
from pullback._graph.types import Shape, TensorType, kind_of

# Sets of the letters that `kind_of` gives.
FLOATS, INTEGERS, NUMBERS, BITS, ORDERED = "f", "iu", "iuf", "biu", "biuf"
COMPLEX, INEXACT, ARITHMETIC, ANY = "c", "fc", "iufc", "biufc"
_WORDS = {FLOATS: "floats", INTEGERS: "integers", NUMBERS: "numbers", BITS: "integers or booleans"}
_WORDS |= {COMPLEX: "complex numbers", INEXACT: "floats", ARITHMETIC: "numbers"}


def listed(items: Sequence[object]) -> str:
    return " and ".join(map(str, items))


def require_dtype(name: str, kinds: str, *inputs: TensorType) -> None:
    """Require one dtype for all inputs, of one of the given kinds."""
    if any(x.dtype != inputs[0].dtype for x in inputs):
        raise DtypeError(f"{name} needs one dtype, but got {listed(inputs)}.")
    if (kind := kind_of(inputs[0].dtype)) in kinds:
        return
    if kind == "c":
        raise DtypeError(
            f"{name} takes no complex numbers, but got {listed(inputs)}.",
            hint="Take pb.real, pb.imag or pb.abs of them first.",
        )
    raise DtypeError(f"{name} takes {_WORDS[kinds]}, but got {listed(inputs)}.")


def require_shape(name: str, x: TensorType, shape: Shape) -> None:
    if x.shape != shape:
        raise ShapeError(f"{name} expects shape {shape}, but got {x.shape}.")


def require_axes(name: str, x: TensorType, axes: Sequence[int]) -> None:
    if len(set(axes)) < len(axes) or not all(0 <= axis < len(x.shape) for axis in axes):
        raise ShapeError(f"{name} needs distinct axes of shape {x.shape}, but got {tuple(axes)}.")


def require_sizes(shape: Shape) -> None:
    if any(size < 0 for size in shape):
        raise ShapeError(f"A shape cannot have a negative size, but got {shape}.")


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    rank = max(map(len, shapes), default=0)
    aligned = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    choices = [set(sizes) - {1} for sizes in zip(*aligned, strict=True)]
    if all(len(sizes) < 2 for sizes in choices):
        return tuple(max(sizes, default=1) for sizes in choices)
    joint: Any = tuple(map(joint_size, zip(*aligned, strict=True)))
    if None in joint:
        raise ShapeError(f"{name} cannot broadcast shapes {listed(shapes)} together.")
    return tuple(joint)


def joint_size(sizes: Sequence[int]) -> int | None:
    """Return what some sizes broadcast to, if they do. Those that vary may on a condition."""
    joint = 1
    for size in sorted(sizes, key=is_size):
        if same(size, 1):
            continue
        if same(joint, 1) or (size != joint and joint == 1):
            joint = size
        elif size not in (joint, 1):
            return None
    return joint
