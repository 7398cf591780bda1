"""Keeping a folder of compiled code within its size."""

import contextlib
import random
from pathlib import Path

# A file takes whole blocks of the disk.
_BLOCK = 4096
_random = random.SystemRandom()  # It leaves the user's generator alone.


def trim(
    folder: Path, pattern: str, most_bytes: int, chance: float, by_reads: bool = False
) -> None:
    """With this `chance`, delete the least recently used files that exceed the size.

    Leaving it to chance spreads the cost of listing a large folder, and needs no count that
    processes share. One that finds a file gone compiles it again. A use touches a file,
    unless it goes `by_reads`, which a virus scanner's reads upset.
    """
    if _random.random() >= chance:
        return
    files = []
    with contextlib.suppress(OSError):
        for path in folder.glob(pattern):
            with contextlib.suppress(OSError):
                status = path.stat()
                files.append(
                    (max(by_reads * status.st_atime, status.st_mtime), status.st_size, path)
                )
    for _, size, path in sorted(files, reverse=True):
        most_bytes -= on_disk(size)
        if most_bytes < 0:
            with contextlib.suppress(OSError):
                path.unlink()


def on_disk(size: int) -> int:
    return -(-size // _BLOCK) * _BLOCK
