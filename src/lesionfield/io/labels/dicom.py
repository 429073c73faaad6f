"""Reading of RTSTRUCT and SEG files."""

import os
import struct
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pydicom
from pydicom.errors import BytesLengthException, InvalidDicomError

from lesionfield.errors import Refusal
from lesionfield.io.labels.rtstruct import read_rtstruct_structures
from lesionfield.io.labels.seg import read_seg_structures
from lesionfield.io.labels.selection import Structure
from lesionfield.model import Volume

_PARSE_ERRORS = (
    AttributeError,
    BytesLengthException,
    EOFError,
    InvalidDicomError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
)


def read_dicom_structures(path: Path) -> list[Structure]:
    """Return the structures of the RTSTRUCT or SEG at `path`."""
    with _translate_errors(path):
        dataset = pydicom.dcmread(path, force=True)  # planning systems still write files with no preamble
        if "StructureSetROISequence" in dataset:
            structures = read_rtstruct_structures(dataset)
        elif "SegmentSequence" in dataset:
            structures = read_seg_structures(dataset)
        else:
            raise Refusal(
                "not-a-mask",
                "{file} is not a mask. Give a label image (NIfTI, NRRD or MetaImage), an RTSTRUCT or a SEG.",
                file=path.name,
            )
    return [
        replace(structure, draw=partial(_rasterise_structure, path, structure.name, structure.draw))
        for structure in structures
    ]


def read_structure_set(source: str | os.PathLike[str]) -> pydicom.Dataset:
    """Read the RTSTRUCT at `source`: a file, or a directory that contains only that file."""
    path = Path(source)
    if path.is_dir() and len(files := list(path.glob("[!.]*"))) == 1:
        path = files[0]
    if path.is_file():
        with _translate_errors(path):
            if "StructureSetROISequence" in (dataset := pydicom.dcmread(path, force=True)):
                read_rtstruct_structures(dataset)  # raises if the file is damaged
                return dataset
    raise Refusal("not-a-structure-set", "{path} is not an RTSTRUCT file.", path=str(path))


def _rasterise_structure(path: Path, name: str, draw: Callable[..., Volume], *arguments: Any) -> Volume:
    with _translate_errors(path):
        mask = draw(*arguments)
    if not mask.array.any():
        raise Refusal(
            "structure-too-small",
            '"{name}" is too small to hold the centre of any voxel. Choose another with <roi>.',
            name=name,
        )
    return mask.trimmed()


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    """Suppress warnings about harmless invalid tags, and raise `Refusal` if `path` is damaged."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Refusal:
        raise
    except _PARSE_ERRORS as error:
        raise Refusal(
            "damaged-outline",
            "{file} is damaged or incomplete, and cannot be read. Export it again.",
            file=path.name,
        ) from error
