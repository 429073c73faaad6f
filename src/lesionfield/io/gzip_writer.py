"""Writes one gzip stream from blocks, and compresses a repeated block, such as an empty slice, once."""

import struct
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np
from zlib_ng import zlib_ng

_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"  # RFC 1952: deflate, with no name, time or operating system


def write_gzip(file: BinaryIO, blocks: Iterable[np.ndarray], level: int) -> None:
    """Write the bytes of the contiguous `blocks` to `file` at the compression `level`.

    A full flush after each block makes its compressed bytes independent of the others. They are reused while
    the same array object is yielded again.
    """
    compressor = zlib_ng.compressobj(level, wbits=-zlib_ng.MAX_WBITS)
    checksum = size = 0
    previous = None
    file.write(_HEADER)
    for block in blocks:
        if block is not previous:
            data, previous = block.reshape(-1).view(np.uint8), block
            compressed = compressor.compress(data) + compressor.flush(zlib_ng.Z_FULL_FLUSH)
            block_checksum = zlib_ng.crc32(data)
        file.write(compressed)
        checksum, size = zlib_ng.crc32_combine(checksum, block_checksum, block.nbytes), size + block.nbytes
    file.write(compressor.flush() + struct.pack("<II", checksum, size % 2**32))
