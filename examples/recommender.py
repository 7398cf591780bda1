"""Predict ratings by matrix factorisation, with tables of which a step updates only a few rows."""

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train

USERS, ITEMS, RATINGS, NOISE = 4000, 1000, 300_000, 0.3


def generated_ratings():
    """Ratings around 3 that follow from six hidden tastes. A few items get most of them."""
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(USERS, 6)), random.normal(size=(ITEMS, 6)) / 6**0.5
    users = random.integers(0, USERS, RATINGS)
    items = (ITEMS * random.random(RATINGS) ** 2).astype(int)
    ratings = 3 + (tastes[users] * traits[items]).sum(1) + random.normal(0, NOISE, RATINGS)
    return users, items, ratings


class Recommender(nn.Module):
    def __init__(self, width):
        self.users = nn.Embedding(USERS, width, sparse=True)
        self.items = nn.Embedding(ITEMS, width, sparse=True)
        self.users.weight *= 0.1
        self.items.weight *= 0.1
        self.mean = pb.asarray(3.0)

    def __call__(self, users, items):
        return self.mean + (self.users(users) * self.items(items)).sum(-1)


def main() -> None:
    training, held_out = data.split(generated_ratings(), [0.9, 0.1])
    pb.random.seed(0)
    loader, epochs = data.Loader(training, batch_size=500, shuffle=True), 6
    learner = train.Learner(
        Recommender(width=8),
        optim.AdamW(lr=optim.cosine(0.03, epochs * len(loader)), weight_decay=0.05),
        loss=nn.mse_loss,
        train=loader,
        valid=data.Loader(held_out, batch_size=10_000),
    )
    learner.fit(epochs=epochs)
    error = learner.history[-1]["valid/loss"] ** 0.5
    print(f"Held-out RMS error: {error:.3f} (always guessing the mean: {held_out[2].std():.3f})")
    print(f"The noise in the ratings alone is {NOISE}.")


if __name__ == "__main__":
    main()
