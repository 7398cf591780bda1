"""Transposing a square of vectors in registers."""

from pullback._backends.cpu.code import Value


def transpose(rows: list[Value]) -> list[Value]:
    """Return the columns of a square of vectors, whose missing rows repeat the last.

    x86 is slow to move single lanes between pieces of 16 bytes. So the small squares within the
    pieces are transposed first, and then the pieces move whole.
    """
    lanes = rows[0].lanes
    piece = min(lanes, 16 // rows[0].dtype.itemsize)
    rows = rows + rows[-1:] * (lanes - len(rows))
    squares = [_interleaved(rows[n : n + piece], 1) for n in range(0, lanes, piece)]
    columns = [_interleaved(list(each), piece) for each in zip(*squares, strict=True)]
    return [column for each in zip(*columns, strict=True) for column in each]


def _interleaved(rows: list[Value], unit: int) -> list[Value]:
    """Transpose each square of `len(rows)` by as many units, which are so many lanes each."""
    code, lanes, count, half = rows[0].code, rows[0].lanes, len(rows), len(rows) // 2

    def source(lane: int, start: int) -> int:
        n = lane // unit % count
        return lane + (start + n // 2 - n) * unit + n % 2 * lanes

    masks = [[source(lane, start) for lane in range(lanes)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [code.shuffle(rows[n], mask, rows[n + half]) for n in range(half) for mask in masks]
    return rows
