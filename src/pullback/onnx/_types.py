"""ONNX's element types."""

import onnx

from pullback._base.errors import UnsupportedError as UnsupportedError
from pullback._graph.types import DTYPES, Dtype

CODES: dict[Dtype, int] = {dtype: onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in DTYPES}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
# The key under which an exported initializer says whether it is a parameter.
TRAINED = "pullback.trained"


def dtype_of(code: int) -> Dtype:
    if code in _DTYPES:
        return _DTYPES[code]
    names = {number: name.lower() for name, number in onnx.TensorProto.DataType.items()}
    raise UnsupportedError(f"the element type {names.get(code, code)}")
