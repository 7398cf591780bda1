import operator
import random

import pytest

from pullback._graph.sizes import NotFixedError, Sizes, Values, hint_of, length_of, span
from pullback._graph.traced_sizes import TracedSizes

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]


@pytest.mark.parametrize("kind", [Sizes, TracedSizes])
def test_expressions_give_what_integers_give(kind):
    draw = random.Random(0)
    for _ in range(150):
        sizes, others = kind(), [draw.randint(1, 50) for _ in range(2)]
        pairs = [(sizes.variable(draw.randint(1, 50)), n) for n in others]
        pairs += [(n, n) for n in (1, 2, 3, 16, -4)]
        for _ in range(8):
            (a, x), (b, y), function = *draw.choices(pairs, k=2), draw.choice(ARITHMETIC)
            if y and hint_of(b):
                pairs.append((function(a, b), function(x, y)))
        values = Values(sizes, others)
        assert [values(size) for size, _ in pairs] == [number for _, number in pairs]
        assert values.meet_the_conditions()  # At most that sizes and divisors are not zero.


def test_equal_polynomials_are_one_object():
    sizes = Sizes()
    a, b = sizes.variable(7), sizes.variable(9)
    assert (a - 2) * (b + 1) * 16 // (b + 1) is 16 * a - 32
    assert (a * b) % a == 0 and (a - a % 4) % 4 == 0
    assert a != 7 and not sizes.conditions
    with pytest.raises(NotFixedError):
        range(a)


def test_an_ordering_becomes_a_condition():
    sizes = Sizes()
    assert 2 * sizes.variable(7) < 20
    assert [n for n in range(20) if Values(sizes, [n]).meet_the_conditions()] == [*range(10)]


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_span_has_the_length_of_its_range(step):
    sizes = Sizes()
    positions = span(1, sizes.variable(7), step)
    for n in range(1, 12):
        assert Values(sizes, [n])(length_of(positions)) == len(range(1, n, step))


@pytest.mark.parametrize(
    "ask",
    [
        lambda n: n == 8,
        lambda n: n in {8, 9},
        lambda n: (3, n) in {(3, 8): 0},
        lambda n: bool(n % 2),
        lambda n: f"{n}" + str((n,)),
        lambda n: len([0] * n),
        lambda n: n / 2 > 3.7,
        lambda n: [0] * round(n**0.5) == [0, 0, 0],
        lambda n: isinstance(n, int) and isinstance(1 / n, float) and max(n, 9) == 9,
    ],
)
def test_a_traced_size_gives_the_same_answer_wherever_its_conditions_hold(ask):
    sizes = TracedSizes()
    answer = ask(sizes.variable(7))
    allowed = [n for n in range(1, 20) if Values(sizes, [n]).meet_the_conditions()]
    assert 7 in allowed
    assert {ask(n) for n in allowed} == {answer}
