"""Write a `bcryptprimitives.dll`, which Rust's extensions need and Wine 8 lacks, to a given path.

It has no code: its one export forwards to the older function that does the same.
"""

import struct
import sys
from pathlib import Path

START, BLOCK = 0x1000, 0x200  # Where its one section is in memory, and in the file.
NAMES = b"bcryptprimitives.dll\0", b"ProcessPrng\0", b"advapi32.SystemFunction036\0"

own, export, forward = (START + 50 + len(b"".join(NAMES[:n])) for n in range(3))
directory = struct.pack("<12x7I", own, 1, 1, 1, START + 40, START + 44, START + 48)
section = directory + struct.pack("<IIH", forward, export, 0) + b"".join(NAMES)
headers = [
    struct.pack("<2s58xI", b"MZ", 64),
    struct.pack("<4sHH12xHH", b"PE", 0x8664, 1, 240, 0x2022),  # A DLL for x86-64.
    struct.pack(
        "<H22xQIIH6xH6xII4xHH", 0x20B, 2**33, START, BLOCK, 6, 6, 2 * START, BLOCK, 3, 0x140
    ),
    struct.pack("<36xIII120x", 16, START, len(section)),  # Of 16 tables, it has only exports.
    struct.pack("<8s4I12xI", b".edata", len(section), START, BLOCK, BLOCK, 0x4000_0040),
]
Path(sys.argv[1]).write_bytes(b"".join(x.ljust(BLOCK, b"\0") for x in (b"".join(headers), section)))
