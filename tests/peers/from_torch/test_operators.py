"""PyTorch's operators, by family. Each family is one export, and each case has its own input."""

import pytest
import torch
from torch.nn import functional as F

from tests.peers.from_torch.comparing import Applying, assert_alike, floats

pytestmark = pytest.mark.usefixtures("eagerly")
ROWS, PLACES = torch.tensor([2, 0, 2]), torch.tensor([[1, 0, 1], [3, 3, 0]])


def whole(x):
    return (x * 7).long()


def changed(x, change):
    change(y := x.clone())
    return y


def by_name(names, *args, of=torch, on=lambda x: x):
    return {name: lambda x, name=name: getattr(of, name)(on(x), *args) for name in names.split()}


ELEMENTWISE = {
    **by_name("abs asinh atan ceil cos cosh erf exp exp2 expm1 floor frac neg round sgn sign"),
    **by_name("sin sinh square tan tanh trunc sigmoid isnan isinf isfinite signbit sinc deg2rad"),
    **by_name("acos asin atanh log log10 log1p log2 logit reciprocal rsqrt sqrt", on=torch.sigmoid),
    **by_name("celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu", of=F),
    **by_name("logsigmoid mish relu relu6 selu silu softplus softshrink softsign tanhshrink", of=F),
    **by_name("add sub rsub mul div remainder fmod copysign lt le gt ge eq ne", 0.3),
    "whole numbers": lambda x: [
        whole(x) % -3,
        whole(x).fmod(-3),
        whole(x) & 5,
        whole(x) | whole(-x),
    ],
    **by_name("atan2 hypot logaddexp maximum minimum fmax logical_xor", torch.tensor([0.2])),
    "floored": lambda x: x.detach() // 0.3,
    "powers": lambda x: (x**2, x**3.0, x.abs() ** 0.5, x.abs() ** -1.5, 2**x, x.abs() ** x),
    "alpha": lambda x: torch.add(x, x[0], alpha=2) + torch.sub(x, x[1], alpha=3),
    "rounding": lambda x: [whole(x).div(-3, rounding_mode=how) for how in ("trunc", "floor", None)],
    "promotion": lambda x: (whole(x) * 0.5, (x > 0) + 1, x * x.double().sum(), whole(x).exp()),
    "booleans": lambda x: ((x > 0) * (x < 1), (x > 0) + (x < -1), ~(x > 0), (x > 0) ^ True),
    "shifts": lambda x: (whole(x) << 2, whole(x) >> 1, whole(x).int() // 2),
    "clamps": lambda x: (x.clamp(-0.5, 0.5), x.clamp(max=x[0]), x.relu().clamp(min=0)),
    "choices": lambda x: (torch.where(x > 0, x, 0), torch.where(x > 0, 1.0, 2), x.lerp(x[0], 0.3)),
    "filled": lambda x: (x.masked_fill(x > 0, -1e9).softmax(0), whole(x).masked_fill(x > 0, 1.0)),
    "activations": lambda x: (F.gelu(x, approximate="tanh"), F.softplus(x, 3, 1), F.elu(x, 2)),
    "not finite": lambda x: x.masked_fill(x > 1, torch.nan).nan_to_num(5),
    "bits": lambda x: x.view(torch.int32),
}
SHAPES = {
    "views": lambda x: (
        x.view(2, -1),
        x.T,
        x.flatten(),
        x.unflatten(1, (2, -1)),
        x[None].squeeze(),
    ),
    "slices": lambda x: (x[1:, ::2], x[-1], x[..., None, -3:], x.narrow(1, -4, 2), x[9:]),
    "splits": lambda x: (x.split(4, 1), x.chunk(4, 1), x.unbind(), x.tensor_split(4, 1)),
    "joins": lambda x: (torch.cat([x, torch.empty(0), whole(x)], 1), torch.stack([x, x], -1)),
    "patterns": lambda x: (x.flip(1), x.roll((1, 2), (0, 1)), x.roll(1), x.repeat(2, 1, 2)),
    "repeats": lambda x: (x.repeat_interleave(2, 0), x.expand(2, -1, -1), x.rot90()),
    "triangles": lambda x: (x.tril(1), x.triu(-1), x.diagonal(1), x[0].diag(), x.diag_embed()),
    "pads": lambda x: [F.pad(x, (2, 1), how) for how in ("reflect", "replicate", "circular")],
    "crops": lambda x: F.pad(x, (-1, 2, 1, 0), value=3.0),
    "windows": lambda x: (x.unfold(1, 3, 2), x.as_strided((2, 3), (3, 2), 1)),
    "new": lambda x: (x.new_ones(2), torch.full_like(x, 2), torch.eye(2, 3), torch.tensor([1, 2])),
    "ranges": lambda x: (torch.arange(3), torch.arange(1, 2, 0.25), torch.linspace(0, 1, 4)),
    "grids": lambda x: torch.meshgrid(x[0], x[:, 1], indexing="ij"),
    "in place": lambda x: changed(x, lambda y: (y[1:, ::2].mul_(2), y[0].sub_(1), y.T[1].zero_())),
    "diagonal": lambda x: changed(x, lambda y: y.diagonal(1).add_(x[:, 0])),
}
INDEXING = {
    "arrays": lambda x: (x[ROWS], x[:, PLACES], x[ROWS, ROWS], x.take(PLACES), x[ROWS - 3]),
    "gathers": lambda x: (x.gather(1, PLACES), x.index_select(1, ROWS)),
    "scatters": lambda x: (x.scatter(1, PLACES[:, 1:], x[:2, :2]), x.scatter(0, PLACES, 2.0)),
    "adds": lambda x: (x.scatter_add(1, PLACES, x[:2, :3]), x.index_add(0, ROWS, x[:3], alpha=2)),
    "reductions": lambda x: [
        x.scatter_reduce(1, PLACES, x[:2, :3].cos(), how, include_self=own)
        for how in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    ],
    "puts": lambda x: (x.index_put((ROWS,), x[0], True), x.index_put((ROWS[:2],), x[:2])),
    "fills": lambda x: (x.index_fill(1, ROWS, 2), x.index_copy(0, ROWS[:2], x[2:])),
    "through a mask": lambda x: changed(x, lambda y: y.__setitem__(x > 0, 0)),
    "masked": lambda x: (x[x > 0], x.masked_scatter(x > 0, x.cos()), (x > 0).nonzero()),
    "tables": lambda x: (F.embedding(PLACES, x, padding_idx=1), F.one_hot(PLACES, 5)),
    "searches": lambda x: (torch.bucketize(x, x[0].sort()[0]), torch.isin(PLACES, ROWS)),
    "counts": lambda x: (torch.histc(x.detach(), 4, -1, 1), x[:3].repeat_interleave(ROWS, 0)),
}
REDUCTIONS = {
    **by_name("sum mean prod max min amax amin var std var_mean argmax logsumexp median", 1),
    **{f"{k}0": f for k, f in by_name("sum mean prod max min var std argmin norm median").items()},
    **by_name("cumsum cumprod cummax cummin logcumsumexp softmax log_softmax sort argsort", 1),
    "truths": lambda x: ((x > 0).any(1), (x > -1).all(), (x > 0).sum(0), (x > 0).cumsum(1)),
    "kept": lambda x: (x.mean((0, 1), True), x.max(0, True), x.var(0, False, True), x[0, 0].sum(0)),
    "norms": lambda x: (x.norm(1, 0), F.normalize(x), x.norm(torch.inf), (x * 0).norm(dim=1)),
    "top": lambda x: (x.topk(2), x.topk(2, 0, False), x.kthvalue(2), x.sort(0, descending=True)),
    "distances": lambda x: (torch.cdist(x, x[:2] + 1), F.pdist(x), F.cosine_similarity(x, x + 1)),
    "products": lambda x: (x @ x.T, x @ x[0], x[0].outer(x[1]), torch.einsum("ij, kj->ik", x, x)),
    "added": lambda x: torch.baddbmm(x[:, :4], x[None], x.T[None], beta=0.5, alpha=2),
    "solvers": lambda x: (torch.linalg.solve(x @ x.T, x), (x @ x.T).inverse(), (x @ x.T).det()),
}
LABELS = torch.tensor([1, 5, -100, 0])
LOSSES = {
    **by_name("mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss", torch.eye(4, 6), of=F),
    **by_name("binary_cross_entropy_with_logits poisson_nll_loss", torch.eye(4, 6), of=F),
    **by_name("cross_entropy nll_loss", LABELS, of=F),
    "binary": lambda x: F.binary_cross_entropy(x.sigmoid(), torch.eye(4, 6)),
    "weighted": lambda x: F.cross_entropy(x, LABELS, torch.arange(6.0), label_smoothing=0.1),
    "in space": lambda x: F.cross_entropy(x.T[None], LABELS[None], reduction="none"),
    "divergence": lambda x: F.kl_div(x.log_softmax(1), x.cos().softmax(1), reduction="batchmean"),
    "triplets": lambda x: F.triplet_margin_loss(x, x.cos(), x.sin()),
    "attention": lambda x: F.scaled_dot_product_attention(
        x[None, :2], x[None], x[None], None, 0, True
    ),
}


def resized(mode, **options):
    sizes = [{"size": (4, 9)}, {"scale_factor": 2}, {"scale_factor": (1.7, 0.6)}]
    return lambda x: [F.interpolate(x, mode=mode, **size, **options) for size in sizes]


IMAGES = {
    **{mode: resized(mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic", "area")},
    "corners": resized("bilinear", align_corners=True),
    "antialiased": resized("bicubic", antialias=True),
    "max": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
    "average": lambda x: [F.avg_pool2d(x, 3, 2, 1, True, counted) for counted in (True, False)],
    "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (4, 3)), F.adaptive_max_pool2d(x, 4, True)),
    "unpooled": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, 2, 0, (6, 7)),
    "patches": lambda x: F.fold(F.unfold(x, (2, 3), 2, 1, 2).sin(), (6, 7), (2, 3), 2, 1, 2),
    "shuffled": lambda x: (F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), F.channel_shuffle(x, 2)),
    "sampled": lambda x: F.grid_sample(x, x[:, 0, :, :6].view(2, 6, 3, 2), align_corners=False),
    "affine": lambda x: F.affine_grid(x[:, 0, :2, :3], (2, 1, 3, 4), align_corners=True),
    "no batch": lambda x: F.conv2d(F.max_pool2d(x[0], 2), x[:, :, :2, :2], padding=1),
    "in our layout": lambda x: [
        (
            y * y.mean((2, 3), True),
            y[:, 1:, 1:],
            F.pad(y, (1, 0)),
            torch.cat([y, y], 2),
            y + y[0, 0],
        )
        for y in [F.avg_pool2d(x, 2)]
    ],
}
SPECTRA = {
    **by_name("fft ifft rfft fft2 rfft2 fftn fftshift", of=torch.fft),
    "filter": lambda x: torch.fft.irfft(
        torch.fft.rfft(x, 8) * torch.fft.rfft(x[0], 8), norm="ortho"
    ),
    "rotation": lambda x: torch.view_as_real(
        torch.view_as_complex(x.view(4, 3, 2)) * torch.polar(x[:, 3:].abs(), x[:, :3])
    ),
    "parts": lambda x: [(z.abs(), z.angle(), z.conj().imag) for z in [torch.complex(x, x.cos())]],
    "spectrogram": lambda x: x.stft(4, 2, 3, torch.hann_window(3), return_complex=True).abs(),
    "special": lambda x: (x.erfc(), x.tanh().erfinv(), x.exp().lgamma(), x.exp().digamma()),
    "matrices": lambda x: (x[:, :4].matrix_exp(), torch.linalg.eigh(x[:, :4])[0]),
    "triangular": lambda x: torch.linalg.solve_triangular(
        x[:, :4], x, upper=True, unitriangular=True
    ),
}
FAMILIES = {
    "spectra": SPECTRA,
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "indexing": INDEXING,
    "reductions": REDUCTIONS,
    "losses": LOSSES,
    "images": IMAGES,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_pytorchs(family):
    cases, shape = FAMILIES[family], (2, 4, 6, 7) if family == "images" else (4, 6)
    weights = {name: torch.nn.Parameter(floats(*shape)) for name in cases}
    module = Applying(lambda self: {k: f(getattr(self, f"_{k}")) for k, f in cases.items()})
    for name, weight in weights.items():
        module.register_parameter(f"_{name}", weight)
    assert_alike(module, ())
