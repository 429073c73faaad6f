"""Input size limits. Each is well above real use, and is checked before memory is allocated."""

import math
from collections.abc import Sequence

from lesionfield.errors import Refusal

MAX_FILES = 200_000
MAX_FRAMES = 100_000  # in one multi-frame file
MAX_VOXELS = 2**31  # in one image: 1024 × 1024 × 2048
MAX_SLICES = 20_000  # of one volume, gaps included
MAX_PLANE_PIXELS = 4096 * 4096
MAX_UNPACKED_BYTES = 20 * 2**30  # in all the zips of one input
MAX_DEFLATED_BYTES = 256 * 2**20  # of one file in the deflated transfer syntax
MAX_ZIP_DEPTH = 3
MAX_HEADER_BYTES = 128 * 2**20  # of one DICOM file, before its pixels
MAX_TEXT_BYTES = 2**20  # a .bval file, or the header of a NRRD or MetaImage file


def check_voxel_count(shape: Sequence[int], name: str) -> None:
    """Reject the image `name` if `shape` (ending in rows and columns) is empty or over the limits."""
    sizes = [int(n) for n in shape]
    size_text = " × ".join(map(str, reversed(sizes)))
    if min(sizes, default=0) < 1:
        raise Refusal(
            "no-voxels",
            "{name} has no voxels: its size is {size}. Export it again.",
            name=name,
            size=size_text,
        )
    if math.prod(sizes) > MAX_VOXELS or math.prod(sizes[-2:]) > MAX_PLANE_PIXELS:
        raise Refusal(
            "over-limit",
            "{name} has {size} voxels, over the limit of {limit:,} in all and {plane_limit:,} in a slice. "
            "Crop it, or export it again if that size is wrong.",
            name=name,
            size=size_text,
            limit=MAX_VOXELS,
            plane_limit=MAX_PLANE_PIXELS,
        )
