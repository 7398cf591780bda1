"""Each layer's values and gradients against PyTorch's, from equal weights, in float64."""

import functools

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn as tnn
from torch.nn import functional

import pullback as pb
from pullback import nn

# PyTorch says that "same" with an even kernel makes a copy.
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SPACE = {0: (), 1: (11,), 2: (7, 10), 3: (5, 6, 7)}


@pytest.fixture(autouse=True)
def in_float64():
    torch.manual_seed(0)
    pb.set_default_float(pb.float64)


def assert_close(ours, theirs):
    np.testing.assert_allclose(np.asarray(ours), theirs.detach(), rtol=1e-8, atol=1e-9, strict=True)


def state_of(model, path):
    nn.save_weights(model, path, layout="torch")
    return safetensors.torch.load_file(path)


@pytest.fixture
def compare(tmp_path):
    """Compare outputs, input and weight gradients and the state after, interpreted or compiled."""

    def compare(ours, theirs, shape, *, channels_first=True, is_native=False):
        theirs, path = theirs.double(), tmp_path / "weights.safetensors"
        for name, tensor in theirs.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5 if name.endswith("var") else -1, 1)
        safetensors.torch.save_file(theirs.state_dict(), path)
        nn.load_weights(ours, path, layout="torch")
        x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
        y = theirs(x.movedim(-1, 1)).movedim(1, -1) if channels_first else theirs(x)
        y.backward(seed := torch.randn_like(y))

        def differentiated(model, x, seed):
            y, pullback = pb.value_with_pullback(lambda model, x: model(x), model, x)
            return y, *pullback(seed)

        arguments = ours, pb.asarray(x.detach().numpy()), pb.asarray(seed.numpy())
        if is_native:
            value, grads, x_grad = pb.compile(differentiated)(*arguments)
        else:
            with pb.eager():
                value, grads, x_grad = differentiated(*arguments)
        assert_close(value, y)
        assert_close(x_grad, x.grad)
        for name, tensor in state_of(ours, path).items():
            assert_close(tensor.numpy(), theirs.state_dict()[name])
        stored = state_of(pb.map_leaves(lambda x, grad: grad, ours, grads), path)
        for name, parameter in theirs.named_parameters():
            assert_close(stored[name].numpy(), parameter.grad)

    return compare


def both(name, *args, **options):
    return getattr(nn, name)(*args, **options), getattr(tnn, name)(*args, **options)


class Function(tnn.Module):
    def __init__(self, function, **options):
        super().__init__()
        self.forward = functools.partial(function, **options)


def test_linear(compare):
    compare(*both("Linear", 4, 4), (2, 3, 4), channels_first=False)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3},
        {"kernel_size": 2, "padding": "same", "dilation": 3, "bias": False},
        {"kernel_size": 3, "stride": 2, "padding": 2, "dilation": 2, "groups": 2},
        {"kernel_size": 3, "padding": 2, "padding_mode": "reflect"},
        {"kernel_size": 4, "padding": "same", "padding_mode": "replicate"},
        {"kernel_size": 3, "padding": 1, "stride": 2, "padding_mode": "circular"},
    ],
    ids=str,
)
def test_convolution(compare, rank, options):
    compare(*both(f"Conv{rank}d", 4, 6, **options), (2, *SPACE[rank], 4), is_native=rank == 2)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3},
        {"kernel_size": 2, "stride": 2, "bias": False},
        {"kernel_size": 3, "stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
        {"kernel_size": 2, "stride": 3, "output_padding": 2},
        {"kernel_size": 2, "dilation": 3, "padding": 1, "output_padding": 2},
        {"kernel_size": 1, "padding": 2},
    ],
    ids=str,
)
def test_transposed_convolution(compare, rank, options):
    layers = both(f"ConvTranspose{rank}d", 4, 6, **options)
    compare(*layers, (2, *SPACE[rank], 4), is_native=rank == 2)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("channels", [3, None])
def test_separable_convolution(compare, rank, channels):
    theirs, convolution = tnn.Sequential(), getattr(tnn, f"Conv{rank}d")
    theirs.depthwise = convolution(3, 6, 3, 2, 1, groups=3, bias=False)
    theirs.pointwise = convolution(6, 5, 1)
    ours = getattr(nn, f"SeparableConv{rank}d")(channels, 5, 3, 2, 1, multiplier=2)
    compare(ours, theirs, (2, *SPACE[rank], 3), is_native=rank == 2)


WINDOWS = [
    {"kernel_size": 2},
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": 3, "stride": 2, "ceil_mode": True},
    {"kernel_size": 2, "stride": 3, "padding": 1, "ceil_mode": True},
    {"kernel_size": 4, "stride": 3, "padding": 1, "ceil_mode": True},
]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("options", [*WINDOWS, {"kernel_size": 2, "dilation": 3}], ids=str)
def test_max_pool(compare, rank, options):
    compare(*both(f"MaxPool{rank}d", **options), (2, *SPACE[rank], 3))


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("options", WINDOWS, ids=str)
def test_average_pool(compare, rank, options, counted):
    layers = both(f"AvgPool{rank}d", **options, count_include_pad=counted)
    compare(*layers, (2, *SPACE[rank], 3), is_native=rank == 2 and counted)


@pytest.mark.parametrize("kind", ["Avg", "Max"])
@pytest.mark.parametrize(
    ("rank", "size"), [(1, 4), (1, 15), (2, 1), (2, (3, 5)), (2, (None, 4)), (3, (2, 3, 4))]
)
def test_adaptive_pool(compare, kind, rank, size):
    layers = both(f"Adaptive{kind}Pool{rank}d", size)
    compare(*layers, (2, *SPACE[rank], 3), is_native=size == (3, 5))


@pytest.mark.parametrize(("name", "function"), [("Avg", torch.mean), ("Max", torch.amax)])
def test_global_pool(compare, name, function):
    compare(getattr(nn, f"Global{name}Pool")(), Function(function, dim=(2, 3)), (2, 4, 5, 3))


@pytest.mark.parametrize(
    "target", [{"scale_factor": 2}, {"scale_factor": 1.7}, {"size": 9}, {"size": 1}], ids=str
)
@pytest.mark.parametrize(
    ("rank", "mode", "corners"),
    [(rank, "nearest", None) for rank in (1, 2, 3)]
    + [
        (rank, mode, corners)
        for rank, mode in [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear")]
        for corners in (False, True)
    ],
)
def test_upsample(compare, target, rank, mode, corners):
    layers = both("Upsample", **target, mode=mode, align_corners=corners)
    is_native = rank == 2 and not corners and target == {"scale_factor": 2}
    compare(*layers, (2, *SPACE[rank], 3), is_native=is_native)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(2, 1), (1, 2, 0, 3), (1, 0, 2, 1, 0, 3)])
def test_pad(compare, mode, widths):
    value = 1.5 if mode == "constant" else 0
    theirs = Function(functional.pad, pad=widths, mode=mode, value=value)
    compare(nn.Pad(widths, mode, value), theirs, (2, *SPACE[len(widths) // 2], 3))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    ("rank", "options"),
    [
        (0, {}),
        (1, {"momentum": None}),
        (2, {"momentum": 0.3, "eps": 0.01}),
        (2, {"track_running_stats": False}),
        (3, {"affine": False}),
    ],
)
def test_batch_norm(compare, rank, options, is_training):
    theirs = getattr(tnn, f"BatchNorm{max(rank, 1)}d")(3, **options).train(is_training)
    ours = nn.BatchNorm(None, **options).train(is_training)
    for _ in range(2):  # The second round starts from a count of batches that is not zero.
        theirs.zero_grad()
        compare(ours, theirs, (4, *SPACE[rank], 3), is_native=rank == 2)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("LayerNorm", 5, {}),
        ("LayerNorm", (3, 5), {"eps": 0.1, "bias": False}),
        ("LayerNorm", 5, {"elementwise_affine": False}),
        ("RMSNorm", 5, {"eps": 1e-6}),
        ("RMSNorm", (3, 5), {"eps": 0.1}),
    ],
)
def test_norms_of_the_last_axes(compare, name, shape, options):
    compare(*both(name, shape, **options), (2, 3, 5), channels_first=False, is_native=True)


def test_rms_norm_has_the_same_default_eps():
    x = torch.full((1, 4), 3e-4)
    np.testing.assert_allclose(nn.RMSNorm(4)(x.numpy()), tnn.RMSNorm(4)(x).detach(), rtol=1e-5)


@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_group_norm(compare, rank):
    compare(*both("GroupNorm", 2, 6), (3, *SPACE[rank], 6), is_native=rank == 2)


@pytest.mark.parametrize(("rank", "affine"), [(1, False), (2, True), (3, True)])
def test_instance_norm(compare, rank, affine):
    theirs = getattr(tnn, f"InstanceNorm{rank}d")(3, affine=affine)
    compare(nn.InstanceNorm(3, affine=affine), theirs, (2, *SPACE[rank], 3))


@pytest.mark.parametrize("count", [1, 3])
def test_prelu(compare, count):
    compare(*both("PReLU", count), (2, 5, 3))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "sigmoid")],
        *[(name, {}) for name in ("tanh", "silu", "softplus", "log_sigmoid", "mish", "glu")],
        *[(name, {}) for name in ("hardsigmoid", "hardswish", "softmax", "log_softmax")],
        ("logsumexp", {}),
        ("gelu", {"approximate": "tanh"}),
        ("leaky_relu", {"negative_slope": 0.3}),
        ("elu", {"alpha": 0.5}),
    ],
)
def test_activation_in_float32_with_kinks_and_large_values(name, options):
    points = [[-90, -20, -6, -3, -1, -1e-3], [0, 0.5, 1, 3, 6, 90]]
    x = torch.tensor(points, requires_grad=True)
    theirs = getattr(functional, name.replace("log_sig", "logsig"), torch.logsumexp)
    y = theirs(x, **options | ({"dim": -1} if name.endswith(("max", "exp")) else {}))
    y.backward(seed := torch.randn_like(y))

    def differentiated(x, seed):
        y, pullback = pb.value_with_pullback(functools.partial(getattr(nn, name), **options), x)
        return y, pullback(seed)

    ours = pb.compile(differentiated)(pb.asarray(x.detach().numpy()), pb.asarray(seed.numpy()))
    for actual, expected in zip(ours, (y.detach(), x.grad), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)


def test_alpha_dropout_gives_the_same_two_values():
    ours, theirs = both("AlphaDropout", 0.3)
    expected = theirs(torch.ones(200, dtype=torch.float64)).unique()
    np.testing.assert_allclose(np.unique(ours(pb.ones(200))), expected)


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_convolutions_start_within_the_same_bound(name):
    ours, theirs = both(name, 20, 60, 3, groups=2)
    assert float(ours.weight.max()) == pytest.approx(theirs.weight.max().item(), rel=0.01)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_flattened_image_keeps_its_order(compare, is_lazy):
    def build(library, norm, relu, size):
        features = library.Sequential(library.Conv2d(size(3), 4, 3), relu, library.MaxPool2d(2))
        head = [library.Flatten(), norm(size(32)), relu, library.Linear(size(32), 5)]
        return library.Sequential(features, *head)

    ours = build(nn, nn.BatchNorm, nn.relu, lambda size: None if is_lazy else size)
    compare(ours, build(tnn, tnn.BatchNorm1d, tnn.ReLU(), int), (4, 7, 10, 3))


def test_features_that_become_an_image_keep_their_order(compare):
    ours = nn.Sequential(nn.Linear(5, 24), nn.Reshape(2, 3, 4), nn.ConvTranspose2d(4, 3, 2))
    rest = tnn.Unflatten(1, (4, 2, 3)), tnn.ConvTranspose2d(4, 3, 2)
    compare(ours, tnn.Sequential(tnn.Linear(5, 24), *rest), (2, 5))


def test_a_model_that_flattens_by_itself_must_say_so(tmp_path):
    class Net(nn.Module):
        def __init__(self):
            self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.Linear(24, 2)

        def __call__(self, x):
            return self.fc(self.conv(x).reshape(len(x), -1))

    theirs, ours, path = tnn.Sequential(), Net(), tmp_path / "net.safetensors"
    theirs.conv, theirs.flatten, theirs.fc = tnn.Conv2d(3, 4, 3), tnn.Flatten(), tnn.Linear(24, 2)
    safetensors.torch.save_file(theirs.double().state_dict(), path)
    with pytest.raises(ValueError, match=r"flattened=\{'fc': 4\}"):
        nn.load_weights(ours, path, layout="torch")
    nn.load_weights(ours, path, layout="torch", flattened={"fc": 4})
    x = torch.randn((2, 3, 4, 5), dtype=torch.float64)
    assert_close(ours(x.movedim(1, -1).numpy()), theirs(x))


def test_pytorch_loads_what_is_saved_in_its_layout(tmp_path):
    ours = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm(3), nn.Flatten(), nn.Linear(12, 2))
    theirs = tnn.Sequential(
        tnn.Conv1d(2, 3, 2), tnn.BatchNorm1d(3), tnn.Flatten(), tnn.Linear(12, 2)
    ).double()
    theirs.load_state_dict(state_of(ours, tmp_path / "ours.safetensors"))
    x = torch.randn((4, 2, 5), dtype=torch.float64)
    assert_close(ours(x.mT.numpy()), theirs(x))
