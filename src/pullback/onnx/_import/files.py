"""Reading a model's file and its tensors, trusting neither."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from pullback._base.errors import DamagedFileError, FormatError, StorageError
from pullback._graph.types import Array
from pullback._tensor.applying import MOST_AXES
from pullback.onnx._types import dtype_of

MOST_BYTES = 2**31 - 1  # Of one protobuf message.


def read_model(path: Path) -> onnx.ModelProto:
    """Return a file's model, without its external data."""
    if not os.path.isfile(path):
        raise StorageError(f"There is no file {path}.")
    model = onnx.ModelProto()
    try:
        if path.stat().st_size > MOST_BYTES:
            raise FormatError(f"{path} is not an ONNX model, which has at most 2 GB in one file.")
        model.ParseFromString(path.read_bytes())
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
    except DecodeError:
        raise DamagedFileError(
            f"{path} is not an ONNX model, or is cut short or damaged."
        ) from None
    if not _has_valid_text(model):
        raise DamagedFileError(f"{path} is damaged: it holds a name that is not UTF-8.")
    return model


def _has_valid_text(message: Any) -> bool:
    """protobuf gives bytes for a string that it cannot decode."""
    for field in message.DESCRIPTOR.fields:
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        value = getattr(message, field.name)
        if isinstance(value, str | bytes | Message):
            value = [value] if message.HasField(field.name) else []
        if not all(
            isinstance(x, str) or (isinstance(x, Message) and _has_valid_text(x)) for x in value
        ):
            return False
    return True


def array_of(tensor: onnx.TensorProto, folder: Path | None) -> Array:
    """Return a tensor's value. Its data must be there before its declared size is believed."""
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if len(shape) > MOST_AXES or min(shape, default=0) < 0:
        raise DamagedFileError(f"The tensor {tensor.name!r} has the impossible shape {shape}.")
    try:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        data = _external_bytes(tensor, folder, math.prod(shape) * dtype.itemsize)
        return data.view(dtype).reshape(shape)
    except FormatError:
        raise
    except ValueError:
        raise DamagedFileError(
            f"The data of the tensor {tensor.name!r} is not {dtype} of shape {shape}."
        ) from None


def _external_bytes(tensor: onnx.TensorProto, folder: Path | None, size: int) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if folder is None:
        raise FormatError(
            f"The data of {tensor.name!r} is in another file. Load the model by path."
        )
    path = Path(os.path.realpath(folder / location))
    if not path.is_relative_to(os.path.realpath(folder)):
        raise FormatError(
            f"The data of {tensor.name!r} is at {location!r}, outside the model's folder.",
            hint="If that is a link, copy the file into the folder.",
        )
    if not os.path.isfile(path):
        raise StorageError(f"The data of {tensor.name!r} is in {path}, which is not a file.")
    if int(entries.get("length", size)) != size or not 0 <= offset <= path.stat().st_size - size:
        raise DamagedFileError(f"{path} does not hold the {size} bytes of {tensor.name!r}.")
    try:
        return np.fromfile(path, np.uint8, size, offset=offset)
    except OSError as error:
        raise StorageError(f"Cannot read {path}: {error.strerror}.") from None
