"""Every optimizer and schedule goes on from a snapshot as if it had never stopped."""

import numpy as np

import pullback as pb
from pullback import optim, train
from tests.train.toy import lose_snapshots_after


def optimizers():
    staged = optim.chain(optim.warm_up(0.1, 2), optim.cosine(0.1, 2), lambda n: 0.01 / (n + 1))
    return [
        optim.SGD(staged, optim.linear(0, 0.9, 5), nesterov=True),
        optim.Adam(optim.one_cycle(0.1, 6), amsgrad=True),
        optim.AdamW(groups={"w": {"lr": optim.exponential(0.1, 0.5), "betas": (0.5, 0.6)}}),
        optim.Adamax(lambda n: 0.1 / (n + 1)),
        optim.RAdam(pb.asarray(0.1)),
        optim.RMSprop(optim.step_decay(0.1, 2), momentum=0.5, centered=True),
        optim.Adagrad(lr_decay=0.1),
        optim.Adadelta(),
        optim.LARS(),
        optim.Muon(ns_steps=1),
    ]


def test_every_optimizer_resumes_to_the_bit(tmp_path):
    grads = list(np.random.default_rng(0).normal(size=(7, 2, 2)).astype(np.float32))

    def script():
        pairs = [({"w": pb.ones((2, 2))}, optimizer) for optimizer in optimizers()]
        objects = {"models": [m for m, _ in pairs], "optimizers": [o for _, o in pairs]}
        snapshots = train.Snapshots(train.Every(steps=3), keep=None)
        run = train.Run(objects, tmp_path, callbacks=[snapshots], progress=False)
        count = 0
        for grad in run.batches(grads, epochs=1):
            count += 1
            for model, optimizer in pairs:
                optimizer.update(model, {"w": grad})
        return count, [model["w"].tolist() for model, _ in pairs]

    _, unbroken = script()
    lose_snapshots_after(tmp_path, 3)
    assert script() == (4, unbroken)
