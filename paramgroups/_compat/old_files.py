"""The checksum of the state files that release 0.1 wrote."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np


def version_1_checksum(entries: Iterable[tuple[bytes, Any]]) -> str:
    """Return the CRC-32 over the sums of 4 KiB blocks. Each entry is a tensor's label, and its bytes as an array."""
    crc = 0
    for label, data in entries:
        whole = len(data) // 4096 * 4096
        crc = zlib.crc32(label, crc)
        crc = zlib.crc32(data[:whole].view("<u8").reshape(-1, 512).sum(axis=1, dtype=np.uint64).tobytes(), crc)
        crc = zlib.crc32(data[whole:].tobytes(), crc)
    return f"{crc:08x}"
