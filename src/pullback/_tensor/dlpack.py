"""Exchanging values with other libraries through DLPack.

NumPy speaks the protocol for us. It knows no bfloat16, so that passes through it as uint16.
"""

import ctypes
from typing import Any

import numpy as np

from pullback._base.errors import ArgumentError, ArgumentTypeError
from pullback._graph.types import Array, bfloat16, uint16

HOST = (1, 0)  # DLPack's number for the CPU, and the first of them.
_UNSIGNED, _BFLOAT = 1, 4


class CopyNeededError(ArgumentError, BufferError):
    """`copy=False` where memory cannot be shared. The standard names both built-ins for it."""


class _NoProtocolError(ArgumentTypeError, AttributeError):
    """An object without `__dlpack__`, for which the standard asks for an `AttributeError`."""


def refuse_to_share(copy: bool | None) -> None:
    if copy is False:
        raise CopyNeededError(
            "A tensor shares its memory with nothing else, so this needs a copy.",
            hint="Leave out copy=False.",
        )


def capsule_of(array: Array, **options: Any) -> Any:
    if array.dtype != bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(uint16).__dlpack__(**options)
    _header(capsule).code = _BFLOAT
    return capsule


def array_of(source: Any) -> Array:
    """Return another library's array on the host. It may share that array's memory."""
    if not hasattr(source, "__dlpack__"):
        raise _NoProtocolError(
            f"A {type(source).__name__} does not support DLPack.", hint="Use pb.asarray."
        )
    relay = _CapsuleHolder(source)
    array = np.from_dlpack(relay, device=None if source.__dlpack_device__() == HOST else "cpu")
    return array.view(bfloat16) if relay.was_bfloat16 else array


class _CapsuleHolder:
    def __init__(self, source: Any) -> None:
        self._source, self.was_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        header = _header(capsule)
        if (header.code, header.bits) == (_BFLOAT, 16):
            header.code, self.was_bfloat16 = _UNSIGNED, True
        return capsule


class _DLTensorHead(ctypes.Structure):
    """The start of a `DLTensor`."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a `DLManagedTensorVersioned`."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensorHead),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_address_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _header(capsule: Any) -> Any:
    if _name_of(capsule) == b"dltensor_versioned":
        return _Versioned.from_address(_address_in(capsule, b"dltensor_versioned")).tensor
    return _DLTensorHead.from_address(_address_in(capsule, b"dltensor"))
