import copy
import pickle
import weakref

import numpy as np
import pytest

import pullback as pb
from pullback import nn, optim
from tests.helpers import assert_close, values_of


class Block(nn.Module):
    def __init__(self, width, inner=None):
        self.first, self.last = inner or nn.Linear(width, width), nn.Linear(width, width)
        self.last.bias[...] = 0
        self.table = self.alias = pb.random.normal(width)

    def __call__(self, x):
        return self.last(self.first(x)) + self.table


def test_a_block_without_parameters_repeats():
    assert float(nn.Sequential(nn.relu, lambda x: 2 * x).repeat(3)(1.0)) == 8
    assert len(nn.Sequential(nn.relu).repeat(0)) == 0


def unpickled(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "prepare", [lambda x: x, copy.deepcopy, unpickled, lambda x: pb.to_device(x, "cpu")]
)
@pytest.mark.parametrize("inner", [lambda: None, lambda: nn.Linear(3, 3)])
def test_each_copy_is_drawn_as_its_constructor_draws_it(prepare, inner):
    block = prepare(Block(3, inner()))
    block.extra = nn.Linear(3, 3)
    before, (first, second) = values_of(block), nn.Sequential(block).repeat(2)
    for path in before:
        copies = {str(values_of(each)[path]) for each in (block, first, second)}
        assert copies == {"[0.0, 0.0, 0.0]"} if path == "last.bias" else len(copies) == 3
    assert first.table is first.alias
    assert values_of(block) == before


def test_copies_keep_settings_and_freezing_but_no_statistics():
    layers = nn.Sequential(nn.Linear(None, 2).freeze(), nn.BatchNorm(2))
    layers(pb.eye(2))
    layers[1].eps = 0.5
    model = layers.repeat(2)
    assert (model[3].eps, model[3].running_var.tolist()) == (0.5, [1, 1])
    grads = pb.gradient(lambda model: model(pb.ones((2, 5))).sum(), model)
    assert list(pb.leaves(grads)) == ["1.weight", "1.bias", "3.weight", "3.bias"]
    assert (model[0].in_features, model[2].in_features) == (5, 2)


def test_a_subclass_of_sequential_repeats_as_a_whole():
    class Residual(nn.Sequential):
        def __call__(self, x):
            return x + super().__call__(x)

    assert float(Residual(nn.relu).repeat(3)(1.0)) == 8


def test_shared_copies_have_one_parameter():
    model = nn.Sequential(nn.Linear(1, 1, bias=False, weight_init=lambda shape: [[3]]))
    model = model.repeat(2, share=True)
    optim.SGD(0.1).update(model, pb.gradient(lambda model: model(pb.ones(1)).sum(), model))
    assert model[0] is model[1]
    assert_close(model[0].weight, [[2.4]])


def test_a_parameter_that_cannot_be_drawn_again_is_refused():
    block = Block(2)
    block.later = pb.random.normal(2)
    with pytest.raises(ValueError, match=r"Cannot draw 0\.later"):
        nn.Sequential(block).repeat(2)


def test_a_constructors_arguments_need_not_pickle():
    layer = nn.Linear(2, 2, weight_init=lambda shape: pb.ones(shape))
    assert values_of(unpickled(layer)) == values_of(layer)
    with pytest.raises(ValueError, match="Linear anew"):
        nn.Sequential(unpickled(layer)).repeat(2)


class Summed(nn.Module):
    def __init__(self, table):
        self.total = pb.asarray(table.sum())


def test_a_constructors_arrays_do_not_swell_a_pickle():
    assert len(pickle.dumps(Summed(np.ones(10**5)))) < 10**4


def test_copies_keep_their_dtype():
    model = nn.Sequential(Block(2), nn.BatchNorm(2))
    copies = pb.map_leaves(lambda x: x.astype(pb.bfloat16), model).repeat(2)
    assert {x.dtype for x in pb.leaves(copies).values()} == {pb.bfloat16}
    assert isinstance(copies[3].running_mean, nn.Buffer)


def test_a_moved_model_does_not_keep_the_original_alive():
    model = Block(2, nn.Linear(2, 2))
    old, model = weakref.ref(model.first), pb.to_device(model, "cpu")
    assert old() is None


@pytest.mark.parametrize("size", [2, None])
def test_an_array_in_the_place_of_a_parameter_is_trained(size):
    layer = nn.Linear(size, 1, bias=False)
    layer.weight = np.array([[1.0], [2.0]])
    optim.SGD(0.5).update(layer, pb.gradient(lambda layer: layer(pb.ones(2)).sum(), layer))
    assert (layer.weight.tolist(), layer.weight.dtype) == ([[0.5], [1.5]], pb.float32)


def test_a_sequential_grows_and_its_slices_keep_its_mode():
    model = nn.Sequential().append(nn.relu).append(lambda x: x + 1).eval()
    assert model([-1, 2]).tolist() == [1, 3]
    assert not model[:1].training


def test_a_property_that_fails_is_not_reported_as_missing():
    class Careless(nn.Module):
        width = property(lambda self: self.linaer)

    with pytest.raises(AttributeError, match="linaer"):
        _ = Careless().width


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_channel_dropout_drops_whole_channels_of_each_sample(rank):
    layer, x = getattr(nn, f"Dropout{rank}d")(0.75), pb.ones((40, *[2] * rank, 50))
    y = np.asarray(layer(x)).reshape(40, -1, 50)
    assert set(y.flat) == {0, 4}
    assert (y == y[:, :1]).all()
    assert (y != y[:1]).any()
    assert abs((y == 0).mean() - 0.75) < 0.05
    assert (layer.eval()(x) == x).all()


def test_a_parameter_with_no_size_cannot_be_tied():
    first, second = nn.Linear(None, 2), nn.Linear(None, 2)
    with pytest.raises(ValueError, match="no size yet"):
        second.weight = first.weight


def test_a_layer_of_a_sequential_can_be_replaced():
    model = nn.Sequential(nn.relu, nn.Linear(2, 2))
    old = weakref.ref(model[-1])
    model[-1] = nn.Identity()
    assert old() is None
    assert model([-1, 2]).tolist() == [0, 2]


def test_modes_may_take_different_paths_through_a_compiled_model():
    class Forked(nn.Module):
        def __init__(self):
            self.coach, self.head = nn.Linear(None, 3), nn.Linear(None, 2)

        def __call__(self, x):
            return self.coach(x) if self.training else self.head(x)

    compiled = pb.compile(model := Forked())
    for is_training in (True, False, True, False):
        model.train(is_training)
        y, layer = compiled(pb.eye(4)), model.coach if is_training else model.head
        assert_close(y, np.asarray(layer.weight + layer.bias))


@pytest.mark.parametrize(
    "text",
    [
        "Linear(3, 4, bias=False)",
        "Conv2d(None, 4, (3, 1), stride=2, padding='same', groups=2, padding_mode='reflect')",
        "ConvTranspose1d(2, 4, 3, stride=2, output_padding=1)",
        "DepthwiseConv2d(3, 5, multiplier=2)",
        "BatchNorm()",
        "BatchNorm(3, momentum=None, affine=False)",
        "LayerNorm((2, 3), bias=False)",
        "GroupNorm(2, num_channels=4)",
        "AvgPool2d(3, stride=2, ceil_mode=True)",
        "AdaptiveMaxPool2d((None, 2))",
        "Upsample(scale_factor=2.0, mode='linear')",
        "Pad((1, 2), mode='reflect')",
        "Reshape(2, -1)",
        "EnsureShape((None, ..., 3))",
        "GlobalAvgPool()",
    ],
)
def test_a_layer_prints_as_it_is_written(text):
    assert repr(eval(text, vars(nn))) == text


def test_repr_reaches_into_containers_and_survives_a_cycle():
    model = nn.Module()
    model.blocks, model.me = [nn.Sequential(nn.Dropout(0.1)), {"last": nn.relu}], model
    assert repr(model).splitlines()[1:5] == [
        "  blocks.0: Sequential(",
        "    0: Dropout(0.1)",
        "  )",
        "  me: ...",
    ]


def test_summary_counts_each_parameter_once_and_changes_nothing():
    block = Block(3)
    block.spare = nn.Linear(1, 1).freeze()
    model = nn.Sequential(nn.Linear(None, 3), nn.BatchNorm(3), nn.Dropout(), block)
    before = repr(model), values_of(model), model.training
    assert str(nn.summary(model, pb.ones((1, 1000)))).splitlines() == [
        "Path     Layer       Output  Parameters",
        "(model)  Sequential  (1, 3)           0",
        "0        Linear      (1, 3)       3,003",
        "1        BatchNorm   (1, 3)           6",
        "2        Dropout     (1, 3)           0",
        "3        Block       (1, 3)           3",
        "3.first  Linear      (1, 3)          12",
        "3.last   Linear      (1, 3)          12",
        "3.spare  Linear      -                2",
        "Parameters: 3,036 trained, 2 frozen. Buffers: 6.",
    ]
    assert (repr(model), values_of(model), model.training) == before


@pytest.mark.parametrize(
    ("code", "kind", "words"),
    [
        ("nn.ReLU", AttributeError, "Use nn.relu"),
        ("nn.BatchNorm2d", AttributeError, "Use nn.BatchNorm"),
        ("nn.ModuleList", AttributeError, "plain list"),
        ("nn.Fold", AttributeError, "'Fold'$"),
        ("nn.BatchNorm(3, momentum=2)", ValueError, "momentum"),
        ("nn.BatchNorm(3)(pb.ones(3))", ValueError, r"\(3,\)"),
        ("nn.LayerNorm(3, eps='1e-5')", TypeError, "eps"),
        ("nn.LayerNorm(())", ValueError, "normalized_shape"),
        ("nn.GroupNorm(4, 6)", ValueError, "4 groups"),
        ("nn.GroupNorm(4)(x)", ValueError, "4 groups"),
        ("nn.InstanceNorm()(x[:, :1])", ValueError, "more than one"),
        ("nn.Conv1d(3, 3, 1, padding_mode='edge')", ValueError, "'replicate'"),
        ("nn.Conv1d(None, 3, 1)(x[..., :0])", ValueError, "no channels"),
        ("nn.Conv3d(3, 3, 1)(x)", ValueError, "depth, height, width"),
        ("nn.ConvTranspose1d(3, 3, 2, output_padding=1)", ValueError, "output_padding"),
        ("nn.ConvTranspose1d(3, 3, 1, padding=2)(x)", ValueError, "leaves nothing"),
        ("nn.AvgPool1d(5)(x)", ValueError, "does not fit"),
        ("nn.AdaptiveAvgPool2d((1, 2, 3))", ValueError, "output_size"),
        ("nn.AdaptiveAvgPool1d(10**12)(x)", MemoryError, "GiB"),
        ("nn.GlobalAvgPool()(x[0])", ValueError, "space"),
        ("nn.Upsample()", ValueError, "either"),
        ("nn.Upsample((2, 2))(x)", ValueError, "each spatial axis"),
        ("nn.Upsample(scale_factor=0.1)(x)", ValueError, "leaves nothing"),
        ("nn.Upsample(10**12, mode='linear')(x)", MemoryError, "GiB"),
        ("nn.Pad((1, 2, 3))", ValueError, "two for each axis"),
        ("nn.Pad((1, 1, 1, 1))(x)", ValueError, "more spatial axes"),
        ("nn.Reshape(2, 4, 3)(x)", ValueError, "leave out the batch"),
        ("nn.EnsureShape(3)", TypeError, "tuple"),
        ("nn.gelu(x, True)", ValueError, "'tanh'"),
        ("nn.glu(x)", ValueError, "halve"),
        ("nn.he_normal(3)", ValueError, "inputs, outputs"),
        ("nn.Linear(2, 2, weight_init='he')", TypeError, "nn.he_normal"),
        ("nn.Linear(2, 2, weight_init=lambda shape: 1)", ValueError, r"asked for \(2, 2\)"),
        ("nn.Sequential().repeat(-1)", ValueError, "count"),
        ("nn.Sequential(nn.relu).repeat(10**15)", MemoryError, "GiB"),
        ("nn.Sequential([nn.relu])", TypeError, r"\*layers"),
        ("nn.he_normal((2, 2), gain='relu')", TypeError, "gain"),
        ("nn.truncated_normal(2, std=-1)", ValueError, "std"),
        ("nn.leaky_relu(x, 'a')", TypeError, "'a'"),
        ("nn.summary(nn.relu, x)", TypeError, "Module"),
        ("nn.Dropout2d()(x)", ValueError, "height, width"),
        ("nn.Flatten('a')", TypeError, "start_dim"),
        ("nn.GlobalAvgPool()(x[:, :0])", ValueError, "nothing to pool"),
        ("nn.Identity().train([x])", TypeError, "Learner"),
        ("nn.Identity().parameters()", AttributeError, "pb.leaves"),
        ("nn.BCEWithLogitsLoss", AttributeError, "binary_cross_entropy_with_logits"),
        ("nn.Sequential(nn.GRU(3, 2), nn.Linear(2, 2))(x)", ValueError, "was given a tuple"),
        ("nn.cross_entropy(x[0, 0], 1, ignore_index=None)", TypeError, "ignore_index"),
    ],
)
def test_a_mistake_is_named(code, kind, words):
    with pytest.raises(kind, match=words) as error:
        eval(code, {"nn": nn, "pb": pb, "x": pb.ones((2, 4, 3))})
    assert kind is AttributeError or isinstance(error.value, pb.PullbackError)
