"""Conversion of a result's outlines to a structure set for a planning system."""

import warnings
from dataclasses import dataclass, field
from pathlib import Path

from lesionfield.errors import Message
from lesionfield.model import Lesion, Result, Volume
from lesionfield.model.roi import Roi
from lesionfield.outputs.result_loading import DirectoryPath, load
from lesionfield.outputs.source_links import list_dependencies
from lesionfield.outputs.structures_directory import write_structures
from lesionfield.planning.margins import MarginOptions, parse_margins
from lesionfield.planning.pipeline import build_plan
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.record import get_result_directory


@dataclass(frozen=True, eq=False)
class Structures:
    """The return value of `structures`.

    Attributes:
        rois: The lesions, then any ITV, then the margins, on the planning CT's grid.
        notes: Warnings and remarks for the user.
        files: The paths written to the output directory.
        image: The image that the structures lie on.
    """

    rois: tuple[Roi, ...]
    notes: tuple[Message, ...]
    files: tuple[Path, ...]
    image: Volume = field(repr=False)


def structures(
    result: DirectoryPath | Result | Lesion,
    *,
    out: DirectoryPath,
    onto: DirectoryPath | None = None,
    margin: MarginOptions = (),
    inside_skin: MarginOptions = (),
    add_to: DirectoryPath | None = None,
    roi: str | None = None,
    series: str | None = None,
    phases: str | None = None,
    overwrite: bool = False,
) -> Structures:
    """Carry outlines onto a planning CT, grow margins, and write `rtstruct.dcm` and `reg.dcm`.

    Args:
        result: A result directory, or the return value of `segment` or `measure`.
        out: The output directory.
        onto: The planning CT's DICOM directory or zip, or its image file. By default the result's images.
            On an image file, such as NIfTI, each structure is written as a mask `roi-NAME.nii.gz`.
        margin: Such as `{"CTV": 5, "PTV": (5, 5, 8)}` or `["CTV=5", "PTV=5,5,8"]`, in millimetres: one
            size; left-right, anterior-posterior and superior-inferior; or right, left, anterior, posterior,
            inferior and superior. A negative size contracts. The first margin applies to all the lesions
            or to a 4-D CT's ITV, and each later one to the one before.
        inside_skin: The margins to crop to the body, such as `["CTV"]`, or `{"PTV": 3}` for 3 mm inside.
        add_to: An RTSTRUCT on the planning CT. The output is then a copy of it with the structures added.
        roi: The names or labels of the lesions to take, with commas between. By default all, except
            for spheres beside an outline.
        series: The planning CT's series number, where `onto` holds several.
        phases: The series numbers of a 4-D CT's phases if they are not recognised, or "none" for no ITV.
        overwrite: Replace a different earlier output. Files that you modified are backed up as `kept-*`.

    Raises:
        Refusal: The result was rejected, the CT is another patient's or matches poorly, or a lesion lies
            outside it.
    """
    margins = parse_margins(margin, inside_skin)
    if isinstance(result, Lesion):
        result = Result(result.scan, (result,))
    loaded_result = result if isinstance(result, Result) else load(result)
    directory = None if isinstance(result, Result) else get_result_directory(result)
    sources = list_dependencies([loaded_result], Aspect.OUTLINES, Path(out), [directory])
    with warnings.catch_warnings(action="ignore"):  # pydicom warns about invalid values in the input
        plan = build_plan(
            loaded_result, margins, onto=onto, add_to=add_to, roi=roi, series=series, phases=phases
        )
        files = write_structures(
            plan, Path(out), sources, [Path(path) for path in (onto, add_to) if path], overwrite
        )
    return Structures(plan.rois, plan.notes, files, plan.image)
