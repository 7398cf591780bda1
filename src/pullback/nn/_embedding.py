"""A table of vectors, one for each token."""

from pullback import random
from pullback._base.errors import ArgumentError, ShapeError
from pullback._graph import ops
from pullback._graph.types import Shape
from pullback._tensor.applying import apply
from pullback._tensor.arguments import as_integer
from pullback._tensor.creation import as_tensor, constant
from pullback._tensor.elementwise import where
from pullback._tensor.following import followed
from pullback._tensor.indexing import checked
from pullback._tensor.tensor import Operand, Tensor
from pullback.nn._deferred import Deferred, sized
from pullback.nn._module import Module


class Embedding(Module):
    """`weight[tokens]`, where `weight` is `(num_embeddings, embedding_dim)`.

    The row `padding_idx` starts as zeros, and looking it up gives it no gradient. If the table
    is `sparse`, its gradient is a `pb.SparseGradient`, and optimizers touch only the rows used.

    A token that is negative or too large raises an `IndexError`.

    In a sparse table, a row whose gradient is all zeros keeps its value and its optimizer state,
    and does not decay. The other rows take the optimizer's usual step. Plain `SGD` and `Adagrad`
    therefore give the same weights as with a dense table. `Adam` follows PyTorch's `SparseAdam`,
    apart from where `eps` is added, and counts steps for the table as a whole. Unlike `SparseAdam`,
    it leaves alone a row that was looked up but has a zero gradient. `LARS` and `Muon` need the
    whole matrix, so put the table in a group with `adapt` or `orthogonalize` set to False.

    A step costs as much as with a dense table, though it gives the same weights, in these cases:

    - The whole table is also used, as by `attend` or a penalty on all its weights.
    - The lookup or the gradient is inside `scan`, `cond`, `while_loop`, `vmap` or `pb.eager()`.
    - Something holds the old table, as `train.WeightAverage` or a copy of the model does.
    """

    sparse = False

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        sparse: bool = False,
    ) -> None:
        rows = as_integer(num_embeddings, "num_embeddings", least=1)
        width = as_integer(embedding_dim, "embedding_dim", least=0)
        if padding_idx is not None and not -rows <= as_integer(padding_idx, "padding_idx") < rows:
            raise ArgumentError(f"padding_idx {padding_idx} is not one of the {rows} rows.")
        self.padding_idx = None if padding_idx is None else int(padding_idx) % rows
        if sparse:  # A dense layer keeps the attributes that stored snapshots have.
            self.sparse = True

        def draw(shape: Shape) -> Tensor:
            weight = random.normal(shape)
            if self.padding_idx is not None:
                weight[self.padding_idx] = 0
            return weight

        self.weight = sized(Deferred(initialiser=draw), (rows, width))

    @property
    def num_embeddings(self) -> int:
        return self.weight.shape[0]

    @property
    def embedding_dim(self) -> int:
        return self.weight.shape[1]

    def _sparse_tables(self) -> tuple[str, ...]:
        return ("weight",) if self.sparse else ()

    @followed
    def __call__(self, tokens: Operand) -> Tensor:
        tokens = checked(as_tensor(tokens), self.num_embeddings, "token")
        rows = apply(ops.gather, self.weight, tokens)
        if self.padding_idx is None:
            return rows
        is_padding = tokens[..., None] == constant(self.padding_idx, tokens.dtype)
        return where(is_padding, apply(ops.without_derivative, rows), rows)

    def attend(self, x: Operand) -> Tensor:
        """`x @ weight.T`: a score for each token, from an output head tied to this table."""
        x = as_tensor(x)
        if x.shape[-1:] != (self.embedding_dim,):
            raise ShapeError(
                f"Embedding.attend expects {self.embedding_dim} features on the last axis, but "
                f"the input is {x.shape}."
            )
        return x @ self.weight.T
