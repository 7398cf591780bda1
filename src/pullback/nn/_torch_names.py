"""What to use in the place of PyTorch's names that this module does not have."""

import re
from collections.abc import Collection

_OTHERS = {
    "Parameter": "a plain tensor: every float tensor of a module is trained",
    "ModuleList": "a plain list",
    "ModuleDict": "a plain dict",
    "ParameterList": "a plain list",
    "Unflatten": "nn.Reshape",
    "functional": "nn itself, as in nn.relu",
    "init": "nn itself, as in nn.he_normal(shape)",
    **{f"{kind}Pad": "nn.Pad" for kind in ("Zero", "Constant", "Reflection", "Replication")},
}


def no_such_name(name: str, public: Collection[str]) -> AttributeError:
    """`ReLU` is our `relu`, `BatchNorm2d` our `BatchNorm`, and `LazyLinear` our `Linear`."""
    ours = {each.replace("_", "").lower(): f"nn.{each}" for each in public}
    ours |= {each.lower(): advice for each, advice in _OTHERS.items()}
    whole = name.removeprefix("Lazy").replace("_", "").lower()
    advice = ours.get(whole) or ours.get(re.sub(r"([123]d|loss)$", "", whole))
    is_same_layer = advice and not whole.startswith("dropout")  # Dropout2d drops whole channels.
    text = f"module 'pullback.nn' has no attribute {name!r}"
    return AttributeError(f"{text}. Use {advice}." if is_same_layer else text)
