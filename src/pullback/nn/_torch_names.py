"""What to use in the place of PyTorch's names that `nn` and its modules do not have."""

import re
from collections.abc import Collection

_OTHERS = {
    "Parameter": "a plain tensor: every float tensor of a module is trained",
    "ModuleList": "a plain list",
    "ModuleDict": "a plain dict",
    "ParameterList": "a plain list",
    "Unflatten": "nn.Reshape",
    "TransformerEncoderLayer": "nn.TransformerBlock",
    "TransformerDecoderLayer": "nn.TransformerBlock(..., cross_attention=True)",
    "BCEWithLogits": "nn.binary_cross_entropy_with_logits",
    "NLL": "nn.cross_entropy, which takes log-probabilities too",
    "SmoothL1": "nn.huber_loss",
    "ScaledDotProductAttention": "nn.attention",
    "interpolate": "nn.Upsample",
    "functional": "nn itself, as in nn.relu",
    "init": "nn itself, as in nn.he_normal(shape)",
    **{f"{kind}Pad": "nn.Pad" for kind in ("Zero", "Constant", "Reflection", "Replication")},
}

METHODS = {
    "parameters": "pb.leaves(model); an optimizer needs none, since `update` is given the model",
    "named_parameters": "pb.leaves(model)",
    "state_dict": "pb.leaves(model), or nn.save_weights(model, path)",
    "load_state_dict": "nn.load_weights(model, path)",
    "register_buffer": "self.name = nn.Buffer(tensor)",
    "requires_grad_": "model.freeze() or model.unfreeze()",
    "zero_grad": "pb.gradient(f, model), which returns new gradients at each call",
    "forward": "model(x)",
    "to": "model = pb.to_device(model, device), or pb.map_leaves for another dtype",
    "cuda": 'model = pb.to_device(model, "gpu:0")',
}


def no_such_name(name: str, public: Collection[str]) -> AttributeError:
    """`ReLU` is our `relu`, `BatchNorm2d` our `BatchNorm`, and `LazyLinear` our `Linear`."""
    ours = {each.replace("_", "").lower(): f"nn.{each}" for each in public}
    ours |= {each.lower(): advice for each, advice in _OTHERS.items()}
    whole = name.removeprefix("Lazy").replace("_", "").lower()
    advice = ours.get(whole) or ours.get(re.sub(r"([123]d|loss)$", "", whole))
    text = f"module 'pullback.nn' has no attribute {name!r}"
    return AttributeError(f"{text}. Use {advice}." if advice else text)
