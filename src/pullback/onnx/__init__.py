"""Export models to ONNX, and import ONNX models as modules that can be trained."""

from pullback._base.errors import MissingExtraError
from pullback._base.extras import install_command

try:
    from pullback.onnx._export.model import export
    from pullback.onnx._import.model import load
except ModuleNotFoundError as error:
    raise MissingExtraError(
        f"pullback.onnx needs onnx, which cannot be imported: {error}.",
        hint=f"Run: {install_command('onnx')}",
    ) from None

__all__ = ["export", "load"]
