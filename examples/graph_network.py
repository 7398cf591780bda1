"""Classify graphs of 8 to 24 nodes by passing messages along their edges.

Each graph is a random tree with one red node and one blue node. The question is whether the two
are within three steps of each other, which no count of nodes or colours can answer.
"""

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train

STEPS = 3


def generated_graph(random):
    count = random.integers(8, 25)
    edges = np.array([(node, random.integers(node)) for node in range(1, count)])
    edges = np.concatenate([edges, edges[:, ::-1]])
    red, blue = random.choice(count, 2, replace=False)
    colours, reached = np.zeros(count, int), [red]
    colours[[red, blue]] = 1, 2
    for _ in range(STEPS):
        reached = np.union1d(reached, edges[np.isin(edges[:, 0], reached), 1])
    return {"nodes": colours, "edges": edges}, int(blue in reached)


class GraphNetwork(nn.Module):
    def __init__(self, width):
        self.colours = nn.Embedding(3, width, padding_idx=0)
        self.layers = [nn.Linear(2 * width, width) for _ in range(STEPS)]
        self.norms = [nn.LayerNorm(width) for _ in range(STEPS)]
        self.head = nn.Linear(width, 2)

    def __call__(self, graph):
        x, sources, targets = self.colours(graph["nodes"]), *graph["edges"].T
        for layer, norm in zip(self.layers, self.norms, strict=True):
            messages = pb.segment_sum(x[sources], targets, x.shape[0])
            x = x + nn.relu(norm(layer(pb.concat([x, messages], axis=1))))
        is_coloured = graph["nodes"][:, None] > 0
        totals = pb.segment_sum(x * is_coloured, graph["graph_ids"], graph["node_counts"].shape[0])
        return self.head(totals)


def main() -> None:
    random = np.random.default_rng(0)
    graphs = [generated_graph(random) for _ in range(2000)]
    training, held_out = data.split(graphs, [0.8, 0.2])
    pb.random.seed(0)
    loader, epochs = data.Loader(training, 32, shuffle=True, collate=data.join_graphs()), 2
    learner = train.Learner(
        GraphNetwork(width=32),
        optim.Adam(lr=optim.one_cycle(0.01, epochs * len(loader))),
        loss=nn.cross_entropy,
        train=loader,
        valid=data.Loader(held_out, 400, collate=data.join_graphs()),
        metrics=[train.accuracy],
    )
    learner.fit(epochs=epochs)
    share = np.mean([label for _, label in graphs])
    accuracy = learner.history[-1]["valid/accuracy"]
    print(f"Held-out accuracy: {accuracy:.3f} (the commoner class: {max(share, 1 - share):.3f})")


if __name__ == "__main__":
    main()
