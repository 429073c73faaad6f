"""Runs ANTs Atropos for `benchmarks.peers`, in a Python 3.13 environment: ANTsPy has no build for 3.14.

It reads pickled (image, spacing) pairs from standard input, and writes a pickled mask or error for each.
"""

import os
import pickle
import sys

import ants
import numpy as np


def segment(values: np.ndarray, spacing_mm: tuple[float, ...]) -> np.ndarray:
    """Use two classes initialised by k-means, an MRF smoothing factor of 0.2, and five iterations."""
    image = ants.from_numpy(values, spacing=spacing_mm)
    domain = image.new_image_like(np.ones_like(values))
    result = ants.atropos(a=image, x=domain, i="kmeans[2]", m="[0.2,1x1x1]", c="[5,0]")
    return result["segmentation"].numpy() == 2


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as responses:
        os.dup2(2, 1)  # ANTs prints to standard output
        while sys.stdin.buffer.peek():
            try:
                response = segment(*pickle.load(sys.stdin.buffer))
            except Exception as error:  # ANTsPy raises the base class
                response = RuntimeError(str(error))
            pickle.dump(response, responses)
            responses.flush()
