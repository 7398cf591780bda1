"""Train a small convolutional network on scikit-learn's 8 x 8 handwritten digits."""

from sklearn.datasets import load_digits

import pullback as pb
from pullback import data, nn, optim, train

RUN_DIR = "runs/digits"


def main() -> None:
    digits = load_digits()
    images = digits.images[..., None] / 16  # Channels go last.
    training, held_out = data.split((images, digits.target), [0.8, 0.2])

    pb.random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding="same"), nn.relu,
        nn.Conv2d(32, 32, 3, padding="same"), nn.relu, nn.MaxPool2d(2),
        nn.Flatten(), nn.Dropout(0.5), nn.Linear(None, 10),
    )  # fmt: skip
    learner = train.Learner(
        model,
        optim.Adam(lr=3e-3),
        loss=nn.cross_entropy,
        train=data.Loader(training, batch_size=32, shuffle=True, drop_last=True),
        valid=data.Loader(held_out, batch_size=512),
        metrics=[train.accuracy],
        run_dir=RUN_DIR,
    )
    learner.fit(epochs=25)
    print(f"Held-out accuracy: {learner.history[-1]['valid/accuracy']:.4f}")
    print(f"The curves are in {RUN_DIR}/curves.png. Delete that folder to train afresh.")


if __name__ == "__main__":
    main()
