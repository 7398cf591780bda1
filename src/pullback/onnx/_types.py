"""ONNX's element types, and the error for what has no counterpart on the other side."""

import onnx

from pullback._base.errors import FormatError
from pullback._graph.types import DTYPES, Dtype

CODES: dict[Dtype, int] = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
# The key under which an exported initializer says whether it is a parameter.
TRAINED = "pullback.trained"


class UnsupportedError(FormatError, NotImplementedError):
    """A valid model that cannot cross between Pullback and ONNX."""


def dtype_of(code: int) -> Dtype:
    if code in _DTYPES:
        return _DTYPES[code]
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    raise UnsupportedError(f"the element type {names.get(code, code)}")
