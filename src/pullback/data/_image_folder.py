"""Images in a folder for each class."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pullback._base.errors import ArgumentError
from pullback._graph.types import Array
from pullback.data._errors import DataError, MissingFileError, import_extra

_SUFFIXES = (
    *(".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png"),
    *(".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
)
# Pillow needs a plugin for these, but to skip them would lose samples.
_PLUGINS = {".heic": "pillow-heif", ".heif": "pillow-heif", ".jxl": "pillow-jxl-plugin"}


class ImageFolder:
    """The images under `root/<class>/`, as samples `(image, label)`.

    An image is float32 from 0 to 1, of shape `(height, width, channels)`. It is turned upright, and
    whatever is transparent is laid on white. A label is a position in `classes`, which by default
    are the sorted names of the folders that hold images. Other files, and hidden ones, are ignored.

    Grey, 16-bit grey, palette and RGBA files are all converted, and extensions may have any case.
    An image that cannot be read is an error that names the file.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        channels: Literal[1, 3] = 3,
        classes: Sequence[str] | None = None,
    ) -> None:
        import_extra("PIL.Image", "Reading images")
        if channels not in (1, 3):
            raise ArgumentError(f"channels must be 1 for grey or 3 for colour, not {channels!r}.")
        if not (root := Path(root).expanduser()).is_dir():
            raise MissingFileError(f"There is no folder at {root}.")
        found = {
            folder.name: paths
            for folder in _visible(root)
            if folder.is_dir() and (paths := list(_images(folder, {root.resolve()})))
        }
        if not found:
            raise DataError(
                f"{root} has no folders with images in them.",
                hint=f"Lay them out as {root / 'cat' / 'one.jpg'}. Known: {' '.join(_SUFFIXES)}",
            )
        self.channels, self.classes = channels, list(found if classes is None else classes)
        labels = {name: label for label, name in enumerate(self.classes)}
        if unknown := [name for name in found if name not in labels]:
            raise DataError(f"{root} has the folders {unknown}, which are not among the classes.")
        self.paths = [path for paths in found.values() for path in paths]
        self.labels = [labels[name] for name, paths in found.items() for _ in paths]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> tuple[Array, int]:
        from PIL import Image, ImageOps

        path = self.paths[index]
        try:
            # Given a path, Pillow maps an uncompressed TIFF with its sides already swapped.
            with open(path, "rb") as file, Image.open(file) as image:
                pixels = _pixels(ImageOps.exif_transpose(image), self.channels)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise DataError(f"Cannot read the image {path}: {error}.") from None
        return pixels, self.labels[index]


def _visible(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir(), key=str)  # On Windows, paths sort without case.
    except OSError as error:
        raise DataError(f"Cannot list {folder}: {error.strerror}.") from None
    return [path for path in paths if not path.name.startswith((".", "__MACOSX"))]


def _images(folder: Path, above: set[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # A link that leads back up.
        return
    for path in _visible(folder):
        if path.is_dir():
            yield from _images(path, {*above, real})
        elif (suffix := path.suffix.lower()) in _SUFFIXES:
            yield path
        elif suffix in _PLUGINS:
            if suffix not in import_extra("PIL.Image", "Reading images").registered_extensions():
                raise DataError(
                    f"Pillow cannot read {path} without a plugin.",
                    hint=f"Install and register {_PLUGINS[suffix]}, or move such files away.",
                )
            yield path


def _pixels(image: Any, channels: int) -> Array:
    from PIL import Image

    # Pillow's conversions would clip these deep grey modes at 255.
    if image.mode.startswith(("I", "F")):
        peak = 1 if image.mode == "F" else 65535
        grey = np.asarray(image, np.float32) / peak
        if not ((grey >= 0) & (grey <= 1)).all():
            raise ValueError(f"its values are not all from 0 to {peak}")
        return np.repeat(grey[..., None], channels, axis=-1)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(
        np.asarray(image.convert("RGB" if channels == 3 else "L"), np.float32) / 255
    )
