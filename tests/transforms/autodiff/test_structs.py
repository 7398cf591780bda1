import copy
import dataclasses
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim, train
from tests.helpers import assert_close, counting, values_of
from tests.train.toy import batches_of


@pb.differentiable
class Spring:
    stiffness: float
    rest: pb.Tensor
    name: str = pb.no_derivative(default="")
    anchor: pb.Tensor = pb.no_derivative(default=pb.zeros(2))
    scale: float = pb.no_derivative(default=0.5)

    def energy(self):
        assert type(self.scale) is float
        return self.scale * self.stiffness * ((self.rest - self.anchor) ** 2).sum()

    def __getitem__(self, index):
        return self.stiffness * self.rest[index]


def spring():
    return Spring(2.0, pb.asarray([1.0, 3]), "soft")


def test_gradient_is_a_tangent_with_none_for_fields_without_a_derivative(gradient):
    original = spring()
    result = gradient(Spring.energy, original)
    assert type(result) is Spring.Tangent
    assert values_of(result) == {"stiffness": 5, "rest": [2, 6]}
    assert (result.name, result.anchor, result.scale) == (None, None, None)
    assert type(original.stiffness) is float


def test_subscripts_are_differentiable(gradient):
    assert values_of(gradient(lambda x: x[1], spring())) == {"stiffness": 3, "rest": [0, 2]}


def test_whole_number_in_a_float_field_has_a_gradient():
    assert float(pb.gradient(Spring.energy, Spring(2, pb.ones(2))).stiffness) == 1


def test_tangents_form_a_vector_space_in_which_none_is_zero():
    first, second = Spring.Tangent(1.0, pb.asarray([2.0, 4])), Spring.Tangent(stiffness=3.0)
    assert values_of(second - first) == {"stiffness": 2, "rest": [-2, -4]}
    assert values_of(sum([first, second])) == {"stiffness": 4, "rest": [2, 4]}
    assert values_of(-first * first / 2) == {"stiffness": -0.5, "rest": [-2, -8]}
    assert type(np.float32(2) * first) is type(pb.ones(()) * first) is Spring.Tangent
    assert repr(second) == "Spring.Tangent(stiffness=Tensor(3., dtype=float32))"
    assert values_of(pickle.loads(pickle.dumps(first))) == values_of(first)


def test_tangents_that_do_not_fit_cannot_be_added():
    with pytest.raises(pb.ShapeError, match=r"'rest' has shapes \(2,\) and \(1,\)"):
        Spring.Tangent(rest=pb.ones(2)) + Spring.Tangent(rest=pb.ones(1))
    with pytest.raises(ValueError, match="only the first has 'rest'"):
        Spring.Tangent(rest=pb.ones(2)) + Line.Tangent(1.0)
    with pytest.raises(TypeError):
        Spring.Tangent() + "text"


def test_struct_can_be_the_value_of_a_pullback():
    _, pullback = pb.value_with_pullback(lambda x: Spring(x * x, x * pb.ones(2)), 3.0)
    assert float(pullback(Spring.Tangent(1.0, pb.ones(2)))) == 8
    assert float(pullback(Spring.Tangent(stiffness=1.0))) == 6


def test_second_derivative_of_a_struct(gradient):
    result = gradient(lambda x: pb.gradient(Spring.energy, x).stiffness, spring())
    assert values_of(result) == {"stiffness": 0, "rest": [1, 3]}


def test_tangent_is_its_own_tangent():
    result = pb.gradient(lambda x: x.stiffness**2, Spring.Tangent(3.0))
    assert (type(result), float(result.stiffness)) == (Spring.Tangent, 6)


def test_instances_do_not_share_a_default_tensor():
    assert spring().anchor is not spring().anchor


def test_subclass_gets_a_tangent_with_the_fields_of_both():
    @pb.differentiable
    class Damped(Spring):
        damping: float = 0.25

    result = pb.gradient(lambda x: x.damping * x.stiffness, Damped(2.0, pb.ones(2)))
    assert type(result) is Damped.Tangent is not Spring.Tangent
    assert values_of(result) == {"stiffness": 0.25, "rest": [0, 0], "damping": 2}


@pytest.mark.parametrize("options", [{"frozen": True}, {"slots": True}])
def test_class_may_already_be_a_dataclass(options):
    @pb.differentiable
    @dataclasses.dataclass(**options)
    class Point:
        x: float

    point = Point(3.0)
    pb.move(point, by=pb.gradient(lambda point: point.x**2, point))
    assert float(point.x) == 9


def test_move_changes_tensors_in_place_and_makes_floats_tensors():
    moved = spring()
    rest = moved.rest
    pb.move(moved, by=-0.5 * pb.gradient(Spring.energy, moved))
    assert moved.rest is rest
    assert values_of(moved) == {"stiffness": -0.5, "rest": [0, 0], "anchor": [0, 0]}
    assert (moved.name, moved.scale) == ("soft", 0.5)


def test_move_takes_any_tree_and_moves_a_tied_tensor_once():
    weight = pb.asarray(3.0)
    tree = {"pair": (weight, weight), "numbers": [1.0, 7], "frozen": nn.Linear(1, 1).freeze()}
    before = values_of(tree["frozen"])
    pb.move(tree, pb.gradient(lambda x: x["pair"][0] * x["pair"][1] + x["numbers"][0], tree))
    assert (float(weight), float(tree["numbers"][0]), tree["numbers"][1]) == (9, 2, 7)
    assert values_of(tree["frozen"]) == before


@pytest.mark.parametrize(
    ("tree", "by", "message"),
    [
        (lambda: 1.0, 1.0, "cannot be moved in place"),
        (lambda: (pb.ones(()), 1.0), (1.0, 1.0), "'1' is a float, which cannot be moved"),
        (lambda: "text", 1.0, "is a str"),
        (spring, None, "got None"),
        (spring, 0.1, "is a Spring, but its tangent a float"),
        (spring, {"stiffness": 1.0, "rest": [1.0]}, r"'rest' has shape \(2,\)"),
        (spring, {"stiffness": 1.0}, "only the first has 'rest'"),
        (lambda: Rotation(), Spring.Tangent(1.0), "needs a Rotation.Tangent, not a Spring.Tangent"),
        (lambda: OnSphere(pb.ones(2)), {"point": 1.0}, r"'point' has shape \(2,\)"),
    ],
)
def test_move_that_cannot_be_made_changes_no_value(tree, by, message):
    tree = tree()
    before = values_of(tree)
    with pytest.raises(pb.PullbackError, match=message):
        pb.move(tree, by)
    assert values_of(tree).items() >= before.items()
    assert float(getattr(tree, "stiffness", 2)) == 2


def test_compiled_descent_is_replayed_once_floats_have_become_tensors():
    @pb.compile
    def step(x):
        pb.move(x, by=-0.25 * pb.gradient(lambda x: x.stiffness**2, x))

    moved = spring()
    for _ in range(3):
        step(moved)
    with counting() as counts:
        for _ in range(3):
            step(moved)
    assert (float(moved.stiffness), counts.traces) == (2 / 64, 0)


def _cross(v):
    return pb.asarray([[0, -v[2], v[1]], [v[2], 0, -v[0]], [-v[1], v[0], 0]])


@pb.differentiable
class Rotation:
    matrix: pb.Tensor = pb.eye(3)

    class Tangent:
        omega: pb.Tensor = pb.zeros(3)

    def move(self, by):
        half = by.omega / 2  # Cayley's map, which is a rotation for every omega.
        k = _cross(half)
        self.matrix = (pb.eye(3) + 2 * (k + k @ k) / (1 + half @ half)) @ self.matrix

    def __call__(self, points):
        return points @ self.matrix.T


def test_gradient_of_a_rotation_is_the_torque(gradient):
    rotation, point, force = Rotation(), pb.asarray([1.0, 2, 3]), pb.asarray([0.5, -1, 2])
    pb.move(rotation, Rotation.Tangent(pb.asarray([0.3, -0.2, 0.9])))
    result = gradient(lambda rotation: rotation(point) @ force, rotation)
    assert type(result) is type(2 * result - result) is Rotation.Tangent
    assert_close(result.omega, np.cross(rotation(point), force))


def test_pullback_to_a_rotation_is_taken_where_the_rotation_was():
    rotation = Rotation()
    _, pullback = pb.value_with_pullback(lambda r: r(pb.asarray([1.0, 0, 0]))[1], rotation)
    pb.move(rotation, Rotation.Tangent(pb.ones(3)))
    assert pullback(1.0).omega.tolist() == [0, 0, 1]


def test_derivatives_of_a_rotation_match_finite_differences_to_second_order():
    assert pb.check_gradient(lambda r, x: pb.sin(r(x)), Rotation(), pb.ones(3), order=2)


def test_rotation_that_is_returned_takes_its_own_tangent_as_a_seed():
    def turned(angle):
        rotation = Rotation()
        rotation.move(Rotation.Tangent(angle * pb.asarray([0.0, 0, 1])))
        return rotation

    # Cayley's map turns by 2 atan(angle / 2).
    _, pullback = pb.value_with_pullback(turned, 2.0)
    assert_close(pullback(Rotation.Tangent(pb.asarray([5.0, 7, 1]))), 0.5)
    assert_close(pullback({"matrix": pb.eye(3)}), -1)
    with pytest.raises(pb.ShapeError, match="shape of Rotation's"):
        pullback(Rotation.Tangent(pb.ones(2)))


def test_custom_rule_may_give_a_rotation_its_own_tangent(gradient):
    @pb.custom_derivative
    def turn(rotation, point):
        return rotation(point)

    @pb.derivative_of(turn, wrt="rotation")
    def _(rotation, point):
        y = turn(rotation, point)
        return y, lambda seed: Rotation.Tangent(10 * _cross(y) @ seed)

    rotation, point, force = Rotation(), pb.asarray([1.0, 2, 3]), pb.asarray([0.5, -1, 2])
    pb.move(rotation, Rotation.Tangent(pb.asarray([0.3, -0.2, 0.9])))
    result = gradient(lambda r: (turn(r, point) + r(point)) @ force, rotation)
    assert_close(result.omega, 11 * np.cross(rotation(point), force))


QUARTER_TURN = np.array([[0, -1, 0], [1, 0, 0], [0, 0, 1]], np.float32)


@pytest.mark.parametrize("wrapper", [lambda function: function, pb.compile])
def test_optimizer_turns_a_rotation_and_it_stays_one(wrapper):
    model, optimizer = {"turn": Rotation()}, optim.SGD(lr=0.1, momentum=0.3)

    def loss(model):
        return ((model["turn"].matrix - QUARTER_TURN) ** 2).sum()

    step = wrapper(lambda: optimizer.update(model, pb.gradient(loss, model)))
    for _ in range(25):
        step()
    assert_close(model["turn"].matrix, QUARTER_TURN, 1e-3)
    assert list(optimizer.state) == ["turn.omega"]


@pb.differentiable
class OnSphere:
    point: pb.Tensor

    def move(self, by):
        self.point += by.point
        self.point /= pb.sqrt(self.point @ self.point)


def test_own_move_with_a_synthesised_tangent_is_honoured():
    value = OnSphere(pb.asarray([1.0, 0]))
    grads = pb.gradient(lambda x: 2 * x.point[0] + 4 * x.point[1], value)
    assert grads.point.tolist() == [2, 4]
    optim.SGD(lr=1).update(value, -grads)
    assert_close(value.point, [0.6, 0.8])


class Factor(NamedTuple):
    logarithm: float


@pytest.mark.parametrize(
    ("kind", "read", "zero"),
    [
        (float, lambda by: by, None),
        (pb.Tensor, lambda by: by, 0.0),
        (Factor, lambda by: by.logarithm, Factor(0.0)),
        (dataclasses.make_dataclass("A", [("logarithm", float)]), lambda by: by.logarithm, None),
        (dataclasses.make_dataclass("B", ["value"]), lambda by: by.value, None),
    ],
)
def test_each_kind_of_tangent(kind, read, zero):
    class Positive:
        value: float
        Tangent = kind

        def move(self, by):
            self.value = self.value * pb.exp(read(by))

    if zero is not None:
        Positive.zero_tangent = lambda self: zero
    number = pb.differentiable(Positive)(3.0)
    result = pb.gradient(lambda x: x.value**2, number)
    assert (Positive.Tangent, float(read(result))) == (kind, 18)
    pb.move(number, by=result / 18)
    assert_close(number.value, 3 * math.e)


def _struct(**members):
    return pb.differentiable(type("Bad", (), {"__annotations__": {"x": float}, **members}))


def _returns(self, by):
    return copy.copy(self)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"Tangent": float}, "needs move"),
        ({"move": lambda self, seconds: None}, r"must take \(self, by\)"),
        ({"Tangent": pb.Tensor, "move": lambda self, by: None}, "zero_tangent"),
        ({"Tangent": float, "move": lambda self, by: None}, "changes no field"),
        ({"Tangent": float, "move": _returns}, "in place"),
    ],
)
def test_faulty_struct_is_explained(members, message):
    with pytest.raises(pb.PullbackError, match=message):
        pb.gradient(lambda value: value.x**2, _struct(**members)(1.0))


def test_only_a_class_can_be_decorated():
    with pytest.raises(TypeError, match="differentiable as they are"):
        pb.differentiable(lambda x: x)


@pb.differentiable
class Line:
    slope: float = 0.0
    offset: pb.Tensor = pb.no_derivative(default=pb.ones(()))

    def __call__(self, x):
        return self.slope * x + self.offset


def test_learner_trains_the_float_fields_of_a_struct_and_no_other():
    model = Line()
    learner = train.Learner(
        model, optim.SGD(lr=1), lambda y, _: y.mean(), batches_of([1, 3], [4]), progress=False
    )
    learner.fit(epochs=1)
    assert values_of(model) == {"slope": -6, "offset": 1}


def test_float_fields_in_a_model_are_frozen_saved_and_loaded(tmp_path):
    frozen = nn.Sequential(Line(2.0)).freeze()
    assert pb.gradient(lambda model, x: model(x), frozen, 1.0)[0][0].slope is None
    nn.save_weights(nn.Sequential(Line(3.0)), tmp_path / "line.safetensors")
    nn.load_weights(model := nn.Sequential(Line()), tmp_path / "line.safetensors")
    assert float(model[0].slope) == 3


def test_structs_in_a_model_accumulate_and_resume_to_the_bit(tmp_path):
    points = np.random.default_rng(0).normal(size=(3, 4, 3)).astype(np.float32)
    batches = [(x, x @ QUARTER_TURN.T) for x in points]

    def fitted(epochs, folder):
        model = nn.Sequential(Rotation(), Line(1.0))
        options = {"run_dir": tmp_path / folder, "accumulate": 2, "progress": False}
        learner = train.Learner(model, optim.Adam(lr=0.1), nn.mse_loss, batches, **options)
        learner.fit(epochs=epochs)
        return values_of(model)

    halfway = fitted(1, "broken")
    assert fitted(2, "broken") == fitted(2, "whole") != halfway
    matrix = np.array(halfway["0.matrix"])
    assert_close(matrix @ matrix.T, np.eye(3))
    assert matrix[1, 0] > 0.1 and halfway["1.slope"] != 1
