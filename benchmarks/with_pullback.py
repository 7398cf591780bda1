"""The workloads in Pullback, through `Learner.fit` with its loader and default callbacks."""

import itertools
import time

import numpy as np

import pullback as pb
from benchmarks.workloads import LEARNING_RATE
from pullback import data, nn, optim, train


def mlp(widths):
    layers = [each for pair in itertools.pairwise(widths) for each in (nn.Linear(*pair), nn.relu)]
    return nn.Sequential(*layers[:-1])


def cnn(shape, channels, kernel, hidden):
    layers = []
    for pair in itertools.pairwise((shape[-1], *channels)):
        layers += nn.Conv2d(*pair, kernel, padding="same"), nn.relu, nn.MaxPool2d(2)
    features = (shape[0] >> len(channels)) * (shape[1] >> len(channels)) * channels[-1]
    head = nn.Flatten(), nn.Linear(features, hidden), nn.relu, nn.Linear(hidden, 10)
    return nn.Sequential(*layers, *head)


def normalised(inputs, outputs, kernel, stride=1, groups=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        self.first = normalised(inputs, outputs, 3, 1 if inputs == outputs else 2)
        self.second = normalised(outputs, outputs, 3)
        self.projection = None if inputs == outputs else normalised(inputs, outputs, 1, 2)

    def __call__(self, x):
        y = self.second(nn.relu(self.first(x)))
        return nn.relu(y + (x if self.projection is None else self.projection(x)))


def resnet(channels, large_stem=False):
    stem = [normalised(3, channels[0], *((7, 2) if large_stem else (3, 1))), nn.relu]
    stem += [nn.MaxPool2d(3, 2, 1)] * large_stem
    blocks = [Residual(*pair) for pair in itertools.pairwise((channels[0], *channels))]
    head = nn.GlobalAvgPool(), nn.Linear(channels[-1], 10)
    return nn.Sequential(*stem, *blocks, *head)


class Inverted(nn.Module):
    def __init__(self, inputs, expansion, outputs, stride):
        wide, self.is_residual = inputs * expansion, inputs == outputs and stride == 1
        layers = [normalised(inputs, wide, 1), nn.relu6] if expansion > 1 else []
        layers += normalised(wide, wide, 3, stride, wide), nn.relu6, normalised(wide, outputs, 1)
        self.layers = nn.Sequential(*layers)

    def __call__(self, x):
        return x + self.layers(x) if self.is_residual else self.layers(x)


def mobile(stem, blocks):
    channels = stem, *(outputs for _, outputs, _ in blocks)
    layers = [normalised(3, stem, 3, 2), nn.relu6]
    layers += [Inverted(inputs, *block) for inputs, block in zip(channels, blocks, strict=False)]
    return nn.Sequential(*layers, nn.GlobalAvgPool(), nn.Linear(channels[-1], 10))


class Block(nn.Module):
    def __init__(self, width, heads):
        self.heads = heads
        self.first_norm, self.joint = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.mix, self.second_norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def __call__(self, x):
        joint = self.joint(self.first_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        attended = nn.attention(*pb.permute_dims(joint, (2, 0, 3, 1, 4)), causal=True)
        x = x + self.mix(pb.moveaxis(attended, 1, 2).reshape(x.shape))
        return x + self.down(nn.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    def __init__(self, tokens, time, width, blocks, heads, tied):
        self.embedding, self.positions = nn.Embedding(tokens, width), pb.zeros((time, width))
        self.blocks = nn.Sequential(*[Block(width, heads) for _ in range(blocks)])
        self.norm, self.head = nn.LayerNorm(width), None if tied else nn.Linear(width, tokens)
        if tied:
            self.embedding.weight *= 0.02

    def __call__(self, tokens):
        x = self.norm(self.blocks(self.embedding(tokens) + self.positions))
        return x @ self.embedding.weight.mT if self.head is None else self.head(x)


class LSTM(nn.Module):
    def __init__(self, tokens, width, hidden):
        self.embedding, self.lstm = nn.Embedding(tokens, width), nn.LSTM(width, hidden)
        self.head = nn.Linear(hidden, tokens)

    def __call__(self, tokens):
        return self.head(self.lstm(self.embedding(tokens))[0])


def build(workload):
    pb.random.seed(0)
    kinds = {"mlp": mlp, "cnn": cnn, "resnet": resnet, "mobile": mobile, "gpt": GPT, "lstm": LSTM}
    return kinds[workload.kind](**workload.sizes)


def initial_weights(workload):
    """Return the trained tensors by path, in the order in which the layers were made."""
    leaves = pb.leaves(build(workload)).items()
    return {path: np.asarray(x) for path, x in leaves if not isinstance(x, nn.Buffer)}


def train_for(workload, steps, **options):
    """Return the time at the start and after each step, and each step's loss."""
    times, losses = [], []

    class Watch(train.Callback):
        def after_batch(self, learner):
            times.append(time.perf_counter())
            losses.append(learner.loss)

    learner = train.Learner(
        build(workload),
        optim.Adam(lr=LEARNING_RATE),
        loss=nn.cross_entropy,
        train=data.Loader(workload.data(steps), batch_size=workload.batch_shape[0]),
        callbacks=[Watch()],
        **options,
    )
    times.append(time.perf_counter())
    learner.fit(epochs=1)
    return times, [float(loss) for loss in losses]


def operations(workload):
    """Return the multiplications and additions that the products of one step perform."""
    with pb.profile() as profile:
        train_for(workload, 1, progress=False)
    return sum(row.gflops * 1e9 * row.seconds for row in profile.rows())
