"""For each op, a function from JAX arrays and its attributes to its value."""

from pullback._backends.xla.rules import (
    attention,
    contraction,
    control,
    elementwise,
    fourier,
    indexing,
    linalg,
    ordering,
    reduction,
    shape,
    window,
)

RULES = {
    op: rule
    for family in (
        attention,
        contraction,
        control,
        elementwise,
        fourier,
        indexing,
        linalg,
        ordering,
        reduction,
        shape,
        window,
    )
    for op, rule in family.rules.items()
}
