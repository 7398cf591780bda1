"""What to write in place of the names of PyTorch, JAX and NumPy that Pullback spells otherwise.

Each gets an error that shows our spelling. None is an alias.
"""

import dis
import functools
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterable
from types import CodeType, FrameType
from typing import Any, NoReturn, TypeVar

from pullback._base import trees
from pullback._base.errors import ArgumentTypeError

Function = TypeVar("Function", bound=Callable[..., Any])

_GRADIENT = "grads = pb.gradient(f, model), which returns new gradients at each call"
_FUNCTIONS = """abs acos asin atan ceil cos cosh erf exp expm1 flip floor isfinite isinf isnan log
    log1p log2 log10 maximum minimum moveaxis nonzero pow reciprocal repeat roll sign sin sinh sort
    argsort sqrt square take tan tanh tile tril triu where add subtract multiply divide matmul"""

# For each owner, their names and ours. A `{}` in the advice stands for the name.
HABITS: dict[str, dict[str, str]] = {
    "Tensor": {
        _FUNCTIONS: "the function pb.{}",
        "relu sigmoid softmax log_softmax logsumexp": "nn.{}(x)",
        "detach": "pb.without_derivative(x)",
        "view view_as reshape_as unflatten": "x.reshape(shape)",
        "ravel": "x.flatten()",
        "permute": "x.transpose(*axes)",
        "t": "x.T",
        "unsqueeze": "x[:, None] or pb.expand_dims(x, axis)",
        "expand expand_as": "pb.broadcast_to(x, shape)",
        "contiguous data": "x itself: a tensor is never a view",
        "clone": "x.copy()",
        "dim ndimension": "x.ndim",
        "numel nelement": "x.size",
        "numpy": "np.asarray(x)",
        "cpu": 'x.to_device("cpu"), or np.asarray(x) from any device',
        "cuda": 'x.to_device("gpu:0")',
        "to type type_as": "x.astype(dtype) or x.to_device(device)",
        "float": "x.astype(pb.float32)",
        "double": "x.astype(pb.float64)",
        "half": "x.astype(pb.float16)",
        "long": "x.astype(pb.int64)",
        "int": "x.astype(pb.int32)",
        "bool bfloat16": "x.astype(pb.{})",
        "backward grad requires_grad requires_grad_ retain_grad": _GRADIENT,
        "clamp clamp_ clamp_min clamp_max": "x.clip(min, max)",
        "masked_fill masked_fill_": "pb.where(mask, value, x)",
        "gather": "pb.take_along_axis(x, indices, axis=axis)",
        "index_select": "pb.take(x, indices, axis=axis)",
        "scatter_add scatter_add_ index_add index_add_": "pb.scatter_add(x, indices, values, axis)",
        "at scatter scatter_": "x[indices] = values, or pb.scatter_add(x, indices, values)",
        "fill fill_ zero_ copy_": "x[...] = value",
        "add_ sub_ mul_ div_ sub mul div eq ne": "an operator, such as x += y or x == y",
        "mm bmm dot": "x @ y",
        "norm": "pb.linalg.vector_norm(x)",
        "topk": "pb.top_k(x, k)",
        "cumprod": "pb.cumulative_prod(x, axis=axis)",
        "repeat_interleave": "pb.repeat(x, repeats, axis=axis)",
        "chunk split unbind": "pb.split(x, parts, axis=axis), or pb.unstack(x, axis=axis)",
        "new_zeros new_ones new_full": "pb.full(shape, value, dtype=x.dtype)",
        "block_until_ready": "pb.barrier()",
    },
    "Module": {
        "parameters": "pb.leaves(model); an optimizer needs none, as `update` is given the model",
        "named_parameters buffers named_buffers": "pb.leaves(model)",
        "named_modules children named_children apply get_submodule": "the dict model.modules()",
        "register_forward_hook register_forward_pre_hook": "nn.record(model, path)",
        "state_dict": "pb.leaves(model), or nn.save_weights(model, path)",
        "load_state_dict": "nn.load_weights(model, path)",
        "register_buffer": "self.name = nn.Buffer(tensor)",
        "register_parameter add_module": "self.name = value",
        "requires_grad_": "model.freeze() or model.unfreeze()",
        "zero_grad": _GRADIENT,
        "forward": "model(x)",
        "to float double half bfloat16": "model = pb.to_device(model, device), or pb.map_leaves "
        "for another dtype",
        "cuda": 'model = pb.to_device(model, "gpu:0")',
        "cpu": 'model = pb.to_device(model, "cpu")',
    },
    "Optimizer": {
        "step apply_gradients": "optimizer.update(model, grads)",
        "init": "optimizer.update(model, grads), which makes the state that it needs",
        "zero_grad": _GRADIENT,
        "param_groups add_param_group": "attributes such as optimizer.lr, and optimizer.groups",
        "state_dict load_state_dict": "run_dir= of train.Learner or train.Run, whose snapshots "
        "hold the optimizer",
    },
    "pullback": {
        "jit": "pb.compile",
        "grad autograd": "pb.gradient(f, x)",
        "value_and_grad": "pb.value_with_gradient(f, x)",
        "vjp": "pb.value_with_pullback(f, x)",
        "jacfwd jacrev": "pb.jacobian(f, x)",
        "stop_gradient detach": "pb.without_derivative(x)",
        "no_grad inference_mode": "nothing: only the arguments of pb.gradient are differentiated",
        "custom_vjp custom_jvp": "pb.custom_derivative",
        "remat": "pb.checkpoint",
        "lax numpy": "pb itself, as in pb.scan and pb.exp",
        "fori_loop": "pb.scan or pb.while_loop",
        "tree tree_util tree_map": "pb.map_leaves and pb.leaves",
        "device_put cuda": 'pb.to_device(tree, "gpu:0")',
        "autocast": 'train.Learner(precision="bfloat16") or pb.precision',
        "save load": "nn.save_weights and nn.load_weights",
        "tensor array as_tensor from_numpy": "pb.asarray",
        "ndarray": "pb.Tensor",
        "float": "pb.float32",
        "double": "pb.float64",
        "half": "pb.float16",
        "long": "pb.int64",
        "cumsum": "pb.cumulative_sum",
        "cumprod": "pb.cumulative_prod",
        "cat concatenate hstack vstack": "pb.concat",
        "chunk unbind": "pb.split, or pb.unstack",
        "transpose permute": "pb.permute_dims, or x.swapaxes(a, b)",
        "swapaxes": "x.swapaxes(a, b)",
        "movedim": "pb.moveaxis",
        "unsqueeze": "pb.expand_dims",
        "flatten ravel": "x.flatten()",
        "clamp": "pb.clip",
        "gather": "pb.take_along_axis",
        "index_select": "pb.take",
        "index_add": "pb.scatter_add",
        "bincount": "pb.segment_sum(pb.ones_like(x), x, count)",
        "repeat_interleave": "pb.repeat",
        "unique": "pb.unique_values",
        "dot mm bmm": "x @ y",
        "mul": "pb.multiply",
        "div true_divide": "pb.divide",
        "sub": "pb.subtract",
        "power": "pb.pow",
        "mod": "pb.remainder",
        "absolute": "pb.abs",
        "rsqrt": "1 / pb.sqrt(x)",
        "amax": "pb.max",
        "amin": "pb.min",
        "arcsin": "pb.asin",
        "arccos": "pb.acos",
        "arctan": "pb.atan",
        "arctan2": "pb.atan2",
        "identity": "pb.eye",
        "norm": "pb.linalg.vector_norm",
        "complex": "real + 1j * imag",
        "angle": "pb.atan2(z.imag, z.real)",
        "isclose": "pb.allclose, or abs(a - b) <= atol + rtol * abs(b)",
        "polygamma trigamma": "pb.digamma and its derivatives",
        "outer trace diagonal cross": "pb.linalg.{}",
        "relu sigmoid softmax log_softmax logsumexp": "nn.{}",
        "randn": "pb.random.normal(shape)",
        "rand": "pb.random.uniform(shape)",
        "randint": "pb.random.integers",
        "randperm": "pb.random.permutation",
        "multinomial": "pb.random.categorical, which takes logits",
        "manual_seed": "pb.random.seed",
    },
    "pullback.nn": {
        "Parameter": "a plain tensor: every float tensor of a module is trained",
        "ModuleList ParameterList": "a plain list",
        "ModuleDict ParameterDict": "a plain dict",
        "Unflatten": "nn.Reshape",
        "Dense": "nn.Linear",
        "Embed": "nn.Embedding",
        "EmbeddingBag": "nn.Embedding and pb.segment_sum",
        "StochasticDepth": "nn.DropPath",
        "TransformerEncoderLayer": "nn.TransformerBlock",
        "TransformerDecoderLayer": "nn.TransformerBlock(..., cross_attention=True)",
        "BCE BCEWithLogits binary_cross_entropy": "nn.binary_cross_entropy_with_logits",
        "NLL": "nn.cross_entropy, which takes log-probabilities too",
        "SmoothL1": "nn.huber_loss",
        "ScaledDotProductAttention dot_product_attention": "nn.attention",
        "swish": "nn.silu",
        "one_hot": "pb.one_hot",
        "interpolate": "nn.Upsample",
        "functional": "nn itself, as in nn.relu",
        "init initializers": "nn itself, as in nn.he_normal(shape)",
        "utils": "optim.clip_by_norm, nn.SpectralNorm or data.pad",
        "ZeroPad ConstantPad ReflectionPad ReplicationPad": "nn.Pad",
        "DataParallel parallel": "the command `pullback launch`, with the same script",
    },
    "pullback.optim": {
        "SparseAdam": "optim.Adam, with nn.Embedding(..., sparse=True)",
        "LBFGS": "optim.minimize",
        "lr_scheduler": "a schedule as the rate, as in lr=optim.cosine(1e-3, steps)",
        "clip_grad_norm clip_by_global_norm": "optim.clip_by_norm",
        "apply_updates": "optimizer.update(model, grads), which changes the model in place",
    },
    "pullback.data": {
        "DataLoader": "data.Loader",
        "Dataset IterableDataset": "any class with __len__ and __getitem__, or with __iter__",
        "TensorDataset": "a tuple of arrays",
        "ConcatDataset ChainDataset": "data.concat",
        "random_split": "data.split",
        "WeightedRandomSampler": "data.Loader(..., shuffle=True, weights=weights)",
        "RandomSampler": "data.Loader(..., shuffle=True)",
        "DistributedSampler": "data.Loader, which gives each rank its part",
        "Compose": "data.map(source, first, second)",
        "pad_sequence": "data.Loader(..., collate=data.pad())",
    },
    "pullback.random": {
        "randn standard_normal": "pb.random.normal(shape)",
        "rand random": "pb.random.uniform(shape)",
        "randint": "pb.random.integers",
        "randperm shuffle": "pb.random.permutation",
        "multinomial": "pb.random.categorical, which takes logits",
        "PRNGKey key split default_rng manual_seed": "pb.random.seed(n), and draw without keys",
    },
    "pullback.linalg": {"norm": "linalg.vector_norm or linalg.matrix_norm"},
}

# Their keywords, and those of ours that may be meant.
KEYWORDS = {
    "dim": ("axis", "axes"),
    "dims": ("axis", "axes"),
    "keepdim": ("keepdims",),
    "ddof": ("correction",),
    "unbiased": ("correction",),
}


def advice_for(owner: str) -> dict[str, str]:
    return {x: ours.format(x) for names, ours in HABITS[owner].items() for x in names.split()}


_ADVICE = {owner: advice_for(owner) for owner in HABITS}


def refuse_habit(owner: str, name: str) -> None:
    """Raise if `name` is one that another library's tensors, modules or optimizers have."""
    if advice := _ADVICE[owner].get(name):
        article = "An" if owner == "Optimizer" else "A"
        raise AttributeError(f"{article} {owner.lower()} has no {name!r}. Use {advice}.")


def module_getattr(module: str, public: Collection[str]) -> Callable[[str], NoReturn]:
    """Return a module's `__getattr__`. It also finds `relu` for `ReLU`, and so on."""
    prefix = module.partition(".")[2] or "pb"

    def __getattr__(name: str) -> NoReturn:
        ours = {_plain(x): f"{prefix}.{x}" for x in public}
        ours |= {_plain(x): advice for x, advice in _ADVICE[module].items()}
        whole = _plain(name.removeprefix("Lazy"))
        advice = ours.get(whole) or ours.get(re.sub(r"([123]d|loss)$", "", whole))
        text = f"module {module!r} has no attribute {name!r}"
        raise AttributeError(f"{text}. Use {advice}." if advice and name[0] != "_" else text)

    return __getattr__


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


class Absent:
    """An attribute that only raises. A `__getattr__` would slow every other one of a tensor."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, kind: object = None) -> None:
        refuse_habit(self._owner, self._name)

    __set__ = __get__


def refuse_call_of_size(caller: FrameType) -> None:
    """`x.size` must stay a plain integer, so only its reader's code shows that it is called."""
    if _loads_a_method(caller.f_code, caller.f_lasti):
        raise ArgumentTypeError(
            "A tensor's size is its number of elements, as in NumPy, and cannot be called.",
            hint="Use x.shape, or x.shape[0] for one axis.",
        )


def refuse_keywords(function: Callable[..., Any], given: Collection[str]) -> None:
    """Raise if `function` takes one of these keywords under another name."""
    if KEYWORDS.keys().isdisjoint(given):
        return
    taken = inspect.signature(function).parameters
    found = {x: ours for x in given for ours in KEYWORDS.get(x, ()) if ours in taken}
    if found:
        raise ArgumentTypeError(
            f"{function.__name__} takes no {' or '.join(f'{x}=' for x in found)}.",
            hint=f"Use {' and '.join(f'{x}=' for x in found.values())}.",
        )


def checks_keywords(function: Function) -> Function:
    """Decorate a function that takes axes. One that is `followed` needs none."""

    @functools.wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            refuse_keywords(function, kwargs)
        return function(*args, **kwargs)

    return checking  # type: ignore[return-value]


def refuse_parameters(optimizer: str, first: object) -> None:
    is_number = isinstance(first, str | trees.Leaf) or getattr(first, "shape", None) == ()
    if isinstance(first, Iterable | trees.Struct) and not is_number:
        raise ArgumentTypeError(
            f"{optimizer} was given a {type(first).__name__} where its lr goes.",
            hint="An optimizer takes no parameters: pass the model to `update`, as in "
            f"optim.{optimizer}(lr=1e-3).update(model, grads).",
        )


def _loads_a_method(code: CodeType, offset: int) -> bool:
    words = code.co_code
    while dis.opname[words[offset]] == "CACHE":
        offset -= 2
    name, argument = dis.opname[words[offset]], words[offset + 1]
    is_flagged = sys.version_info >= (3, 12) and name == "LOAD_ATTR" and argument % 2 == 1
    return is_flagged or name == "LOAD_METHOD"
