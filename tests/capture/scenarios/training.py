"""Models and optimizers."""

import copy

import pullback as pb
from pullback import nn, optim
from tests.capture.scenarios.common import batches, scenario


class Tracking(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(None, 4), nn.relu, nn.Dropout(0.3), nn.Linear(4, 2))
        self.seen = nn.Buffer(pb.zeros(()))

    def __call__(self, x):
        if self.training:
            self.seen = self.seen + x.shape[0]
        return self.layers(x)


def _loss(model, x):
    return nn.cross_entropy(model(x), pb.asarray([0, 1, 1, 0]))


@scenario
def buffers_dropout_and_modes(compiled):
    model = Tracking()
    function = compiled(model)
    for mode, p in [(True, 0.3), (False, 0.3), (True, 0.6)]:
        model.train(mode).layers[2].p = p
        yield from ([function(x), model] for x in batches((4, 3)))


@scenario
def lazy_models_one_after_another(compiled):
    function = compiled(_loss)
    for model in (Tracking(), Tracking(), Tracking()):
        yield from (pb.gradient(function, model, x) for x in batches((4, 3)))


@scenario
def compiled_layer_within_a_model(compiled):
    model = nn.Sequential(compiled(Tracking()), nn.Linear(2, 2))
    optimizer = optim.SGD(0.1)
    for x in batches((4, 3)):
        optimizer.update(model, pb.gradient(_loss, model, x)[0])
        yield list(pb.leaves(model).values())
    yield from map(model.eval(), batches((4, 3)))


def _training(compiled):
    @compiled
    def step(model, optimizer, x):
        loss, grads = pb.value_with_gradient(lambda model: _loss(model, x), model)
        optimizer.update(model, grads)
        return loss

    return step


@scenario
def optimizer_with_a_schedule(compiled):
    model, optimizer = Tracking(), optim.Adam(lr=lambda updates: 0.1 / (1 + updates))
    step = _training(compiled)
    yield from ([step(model, optimizer, x), model] for x in batches((4, 3)) * 3)
    yield optimizer.updates


@scenario
def edits_between_training_steps(compiled):
    model, optimizer, step = Tracking(), optim.SGD(0.1), _training(compiled)
    edits = [
        lambda: None,
        lambda: setattr(optimizer, "lr", 0.3),
        lambda: setattr(optimizer, "momentum", 0.9),
        model.layers[0].freeze,
        model.unfreeze,
    ]
    for edit in edits:
        edit()
        yield from ([step(model, optimizer, x), model] for x in batches((4, 3)))
    yield sorted(vars(optimizer))


@scenario
def copies_of_a_model_and_its_optimizer(compiled):
    pair, step = (Tracking(), optim.Adam(lambda updates: 0.1 * 0.5**updates)), _training(compiled)
    yield from (step(*pair, x) for x in batches((4, 3)))
    twin = copy.deepcopy(pair)
    yield from ([step(*twin, x), twin[0], pair[0]] for x in batches((4, 3)))
    yield pair[1].updates, twin[1].updates


@scenario
def optimizer_setting_changed_and_changed_back(compiled):
    weight, optimizer = pb.zeros(3), optim.SGD(1.0)

    @compiled
    def function(x):
        optimizer.lr = 0.1
        optimizer.update(weight, x)
        optimizer.lr = 1.0

    for x in batches():
        function(x)
        yield weight


@scenario
def optimizer_made_inside(compiled):
    @compiled
    def function(x):
        weight = pb.zeros(3)
        optim.SGD(lambda updates: 1 + updates).update(weight, x)
        return weight

    yield from map(function, batches())


@scenario
def compiled_method(compiled):
    class Scale(nn.Module):
        def __init__(self, factor):
            self.factor = pb.asarray(factor)

        @compiled
        def __call__(self, x, *, power=1):
            return (x * self.factor) ** power

    first, second = Scale(2.0), Scale(3.0)
    yield from ([first(x), second(x), first(x, power=2)] for x in batches())
