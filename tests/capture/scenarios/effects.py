"""Branches, aliases, effects and derivatives of a function."""

import collections
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pullback as pb
from pullback._tensor import generator
from tests.capture.scenarios.common import CALLS, batches, scenario

total = None


@scenario
def branch_on_a_device(compiled):
    function = compiled(lambda x: x * (2 if x.device == "cpu" else 3))
    yield from map(function, batches())
    yield from (function(x.to_device("xla-cpu")) for x in batches())
    yield from map(function, batches())


@scenario
def dict_with_tensors_for_keys(compiled):
    function = compiled(lambda table, x: x * table[x])
    for factor, x in enumerate(batches()):
        yield from (function({x: factor}, x) for _ in range(3))


@scenario
def branch_on_a_value(compiled):
    yield from map(compiled(lambda x: x * 2 if x.sum() > 0 else -x), batches() * 2)


@scenario
def boolean_mask(compiled):
    yield from map(compiled(lambda x: x[x > 0].sum()), batches())


@scenario
def aliased_arguments(compiled):
    @compiled
    def function(first, second):
        first += 1
        return first * second

    for aliased in (False, True, False):
        for x in batches():
            y = x if aliased else +x
            yield [function(x, y), +x, +y]


@scenario
def argument_that_is_also_captured(compiled):
    captured = pb.ones(3)

    @compiled
    def function(x):
        x *= 2
        return x + captured

    for x in [*batches(), *[captured] * CALLS, *batches()]:
        yield [function(x), +captured]


@scenario
def returned_arguments_are_the_same_objects(compiled):
    function = compiled(lambda x, items: (x, items, +x))
    for x in batches():
        items = [x * 2]
        same, same_items, other = function(x, items)
        yield (same is x, same_items is items, other is x)


@scenario
def results_are_new_objects(compiled):
    function = compiled(lambda: {"zeros": pb.asarray([0.0]), "names": ["a"]})
    for _ in range(CALLS):
        result = function()
        yield +result["zeros"]
        yield len(result["names"])
        result["zeros"] += 1
        result["names"].append("b")


@scenario
def output_held_across_calls(compiled):
    state = pb.zeros(3)

    @compiled
    def function(x):
        nonlocal state
        state += x
        return +state, x * 2

    yield [function(x) for x in batches()]


@scenario
def python_counter(compiled):
    count = 0

    @compiled
    def function(x):
        nonlocal count
        count += 1
        return x * count

    yield from map(function, batches())
    yield count


@scenario
def counter_on_a_function(compiled):
    def function(x):
        function.calls += 1
        return x * 2

    function.calls = 0
    yield from map(compiled(function), batches())
    yield function.calls


@scenario
def growing_list(compiled):
    seen = []
    function = compiled(lambda x: seen.append(x * 2))
    for x in batches() * 2:
        function(x)
    yield seen


@scenario
def iterator(compiled):
    numbers = iter(range(CALLS))
    yield from map(compiled(lambda x: x * next(numbers)), batches())


@scenario
def python_random_numbers(compiled):
    yield from map(compiled(lambda x: x * random.random()), batches())


@scenario
def numpy_random_numbers(compiled):
    yield from map(compiled(lambda x: x * np.random.rand()), batches())


@scenario
def numpy_generator(compiled):
    source = np.random.default_rng(0)
    yield from map(compiled(lambda x: x * source.random()), batches())


@scenario
def our_random_numbers(compiled):
    function = compiled(lambda x: x + pb.random.normal(3) * pb.random.uniform(3))
    for _ in range(2):
        yield from ([function(x), pb.random.uniform()] for x in batches())
        pb.random.seed(7)


@scenario
def generator_of_its_own_for_each_call(compiled):
    function = compiled(lambda: pb.random.uniform(3))
    for key in range(CALLS):
        with generator.keyed(key):
            drawn = function()
        yield drawn


@scenario
def seeding_inside(compiled):
    @compiled
    def function():
        pb.random.seed(3)
        return pb.random.uniform(2)

    yield from ([function(), pb.random.uniform()] for _ in range(CALLS))


@scenario
def exception_halfway(compiled):
    state = pb.zeros(3)

    @compiled
    def function(x, fails):
        state[0] += 1
        if fails:
            raise KeyError("halfway")
        state[1:] += x[1:]

    for x in batches():
        function(x, False)
        with pytest.raises(KeyError, match="halfway"):
            function(x, True)
        yield state


@scenario
def two_threads_with_state_of_their_own(compiled):
    def add(total, x):
        total += x
        return total * x

    def work(start):
        total = pb.full((3,), start)
        return [np.asarray(function(total, x)).tolist() for x in inputs], total

    function, inputs = compiled(add), batches()
    with ThreadPoolExecutor(2) as pool:
        for products, total in pool.map(work, (1.0, 100.0)):
            yield pb.asarray(products), total


@scenario
def nested(compiled):
    count = pb.zeros(())

    @compiled
    def inner(x):
        count[...] += 1
        return x * count

    outer = compiled(lambda x: inner(inner(x)) + 1)
    yield from ([inner(x), outer(x), count] for x in batches())


@scenario
def recursion(compiled):
    @compiled
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    yield from (power(x, 3) for x in batches())


@scenario
def gradient_inside(compiled):
    function = compiled(lambda x: pb.value_with_gradient(lambda a: pb.tanh(a * x).sum(), x))
    yield from map(function, batches())


@scenario
def gradient_outside_to_second_order(compiled):
    function = compiled(lambda a, b: (pb.sin(a) * pb.without_derivative(a) * b, a.argmax(), b * b))

    def slope(x):
        return pb.gradient(lambda a: (function(a, x)[0] ** 2).sum(), x).sum()

    yield from (pb.value_with_gradient(slope, x) for x in batches())


@scenario
def gradient_outside_a_branch(compiled):
    function = compiled(lambda x: (x * x if x.sum() > 0 else -x).sum())
    yield from (pb.gradient(function, x) for x in batches())


@scenario
def gradient_through_a_change_in_place(compiled):
    @compiled
    def square(x):
        x *= x

    def function(x):
        y = x + 1
        square(y)
        return y.sum()

    yield from (pb.gradient(function, x) for x in batches())


@scenario
def pullback_made_outside(compiled):
    for point in batches()[:2]:
        _, pullback = pb.value_with_pullback(pb.sin, point)
        yield from map(compiled(pullback), batches())


@scenario
def rebound_global(compiled):
    global total
    total = pb.zeros(3)

    @compiled
    def function(x):
        global total
        total = total + x

    for x in batches():
        earlier = total
        function(x)
        yield [earlier, total]


@scenario
def rebound_closure_attribute_and_entries(compiled):
    class Owner:
        shared = pb.zeros(3)

    cell, owner, table = pb.zeros(3), Owner(), {"pair": (pb.zeros(3), [pb.ones(3)])}
    owner.value, items = pb.ones(3), [pb.zeros(3), pb.ones(3)]

    @compiled
    def function(x):
        nonlocal cell
        cell, owner.value = owner.value + x, cell
        Owner.shared = Owner.shared - x
        table["pair"] = (table["pair"][1][0] + x, [table["pair"][0] * 2])
        items.reverse()

    for x in batches():
        function(x)
        yield [cell, owner.value, Owner.shared, table, items]


@scenario
def sliding_deque(compiled):
    recent = collections.deque([pb.zeros(3), pb.ones(3)], maxlen=2)
    function = compiled(lambda x: recent.append(x + recent[0]))
    for x in batches():
        function(x)
        yield list(recent)
