"""Layers with state, noise or late sizes go on from a snapshot as if they had never stopped."""

from pullback import nn, optim, train
from tests.train.toy import classifier, fitted, lose_snapshots_after, outcome


def network():
    return nn.Sequential(
        nn.Reshape(2, 2),
        nn.DepthwiseConv1d(None, 1, multiplier=2),
        nn.BatchNorm(momentum=None),
        nn.PReLU(None),
        nn.Dropout1d(0.2),
        nn.GRU(None, 2),
        lambda result: result[0],
        nn.MultiheadAttention(None, 1, dropout=0.2),
        nn.AlphaDropout(0.2),
        nn.GaussianNoise(0.1),
        nn.RMSNorm(),
        nn.Flatten(),
        nn.Linear(None, 3, weight_init=nn.he_normal),
    )


def test_lazy_and_stateful_layers_resume_to_the_bit(tmp_path):
    def result():
        snapshots = train.Snapshots(train.Every(steps=3), keep=None)
        learner = classifier(tmp_path, snapshots, model=network, optimizer=optim.SGD(0.1))
        return outcome(fitted(learner, steps=6))

    unbroken = result()
    lose_snapshots_after(tmp_path, 3)
    assert result() == unbroken
