"""Train a convolutional network on Fashion-MNIST for three epochs.

Fashion-MNIST is by Zalando Research, under the MIT licence:
https://github.com/zalandoresearch/fashion-mnist
"""

import argparse
import gzip
import math
import struct
import sys
import zlib
from pathlib import Path

import numpy as np

import pullback as pb
from pullback import data, nn, optim, train

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # The package dataset-fashion-mnist.
URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
# These are for downloads only: Debian's files are compressed differently.
SHA256 = {
    "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",  # noqa: E501
    "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",  # noqa: E501
    "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
}


def download() -> Path:
    """Return a folder in the user's cache that holds the four files."""
    try:
        import pooch
    except ImportError:
        raise data.DataError(
            "Downloading Fashion-MNIST needs pooch.", hint="Run: pip install pooch"
        ) from None
    folder = pooch.os_cache("pullback") / "fashion-mnist"
    for name, checksum in SHA256.items():
        try:
            pooch.retrieve(URL + name, f"sha256:{checksum}", fname=name, path=folder)
        except (OSError, ValueError) as error:
            raise data.DataError(
                f"Cannot download {URL + name}: {error}",
                hint="Try again, or pass a folder that holds the four files.",
            ) from None
    return folder


def read_idx(path: Path, axes: int) -> np.ndarray:
    """Read a compressed IDX file of bytes: a signature, the size of each axis, then the values."""
    try:
        content = gzip.decompress(path.read_bytes())
    except FileNotFoundError:
        raise data.DataError(
            f"{path} is missing.", hint=f"The folder must hold {', '.join(SHA256)}."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise data.DataError(f"Cannot unpack {path}: {error}.", hint="Fetch it again.") from None
    start = 4 + 4 * axes
    if len(content) < start or content[:4] != bytes([0, 0, 8, axes]):
        raise data.DataError(f"{path} is not an IDX file of bytes with {axes} axes.")
    shape = struct.unpack(f">{axes}I", content[4:start])
    if len(content) - start != math.prod(shape):
        raise data.DataError(f"{path} has {len(content) - start} values for the shape {shape}.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def read_part(folder: Path, part: str) -> tuple[np.ndarray, np.ndarray]:
    """Return images from 0 to 1, of shape (count, 28, 28, 1), and their labels."""
    images = read_idx(folder / f"{part}-images-idx3-ubyte.gz", axes=3)
    labels = read_idx(folder / f"{part}-labels-idx1-ubyte.gz", axes=1)
    if images.shape != (len(labels), 28, 28) or labels.max(initial=0) > 9:
        raise data.DataError(
            f"The {part} files in {folder} are not Fashion-MNIST: they hold images of shape "
            f"{images.shape}, and {len(labels)} labels up to {labels.max(initial=0)}."
        )
    return images[..., None] / np.float32(255), labels.astype(np.int64)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help=f"holds the four .gz files (default: {DEBIAN_FOLDER}, or else a download)",
    )
    parser.add_argument("--run-dir", help="keep a log and snapshots here, and resume from them")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args(arguments)
    folder = options.folder or (DEBIAN_FOLDER if DEBIAN_FOLDER.is_dir() else download())
    training, test = read_part(folder, "train"), read_part(folder, "t10k")

    pb.random.seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 32, 3, padding="same"), nn.relu, nn.MaxPool2d(2),
        nn.Conv2d(32, 64, 3, padding="same"), nn.relu, nn.MaxPool2d(2),
        nn.Flatten(), nn.Linear(None, 128), nn.relu, nn.Linear(128, 10),
    )  # fmt: skip
    learner = train.Learner(
        model,
        optim.Adam(lr=2e-3),
        loss=nn.cross_entropy,
        train=data.Loader(training, batch_size=128, shuffle=True),
        valid=data.Loader(test, batch_size=500),
        metrics=[train.accuracy],
        callbacks=[train.EarlyStopping("valid/loss", patience=3)],
        run_dir=options.run_dir,
        precision=options.precision,
    )
    learner.fit(epochs=3)
    print(f"Test accuracy: {learner.history[-1]['valid/accuracy']:.4f}")
    print(pb.counters())


if __name__ == "__main__":
    try:
        main()
    except pb.PullbackError as error:
        sys.exit(str(error))
