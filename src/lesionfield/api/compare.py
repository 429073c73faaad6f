"""Agreement between two or more outlines, and their consensus."""

import glob
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.labels import read_structures
from lesionfield.io.labels.selection import Structure, list_lesion_structures, select_structures
from lesionfield.measurement.agreement import TOLERANCE_MM, compute_agreement
from lesionfield.measurement.consensus import build_consensus, count_majority, merge_structures
from lesionfield.model import Lesion, Result, Scan, Volume
from lesionfield.model.admission import Difference, Operand, allow_all_but, check_admission
from lesionfield.model.scan import Study
from lesionfield.outputs.result_loading import load
from lesionfield.segmentation.scans import read
from lesionfield.storage.record import is_result


def compare(
    a: Any,
    b: Any,
    *others: Any,
    scan: Scan | str | os.PathLike[str] | None = None,
    roi: str | Sequence[str] | None = None,
    tolerance_mm: float = TOLERANCE_MM,
    picture: str | os.PathLike[str] | None = None,
    consensus: str | os.PathLike[str] | None = None,
    min_readers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Compare two or more outlines of one lesion. The selected structures of each are merged.

    Args:
        a: A label image, RTSTRUCT or SEG as for `measure`, a result directory, a lesion or a result.
        b: Another outline. In each pair the later outline is the reference, on whose voxels it is scored.
        *others: Further readers' outlines.
        scan: The images, or their directory. Contours are then filled on their voxels, and the figure shows
            them. By default they are those of a result among the outlines.
        roi: Names or numbers with commas between, or "all", for whichever outlines have them. Or one such
            text for each outline.
        tolerance_mm: The distance tolerance of the surface Dice.
        picture: A PNG file to write.
        consensus: A `.nii.gz` file to write the consensus mask to.
        min_readers: How many outlines must contain a voxel of the consensus. Default: at least half.
        overwrite: Replace a different existing `consensus` file.

    Returns:
        `pairs`, `mean_dice`, `readers` and `consensus`, as `compare --json` prints them. For two outlines,
        also the pair's scores, and in `a` and `b` the names of the compared structures.
    """
    sources = (a, b, *others)
    min_readers = count_majority(len(sources)) if min_readers is None else min_readers
    if not 1 <= min_readers <= len(sources):
        template = "<min_readers> must be from 1 to {count}, got {min_readers}."
        raise Refusal("bad-min-readers", template, count=len(sources), min_readers=min_readers)
    if not 0 <= tolerance_mm < np.inf:
        template = "The tolerance must be a finite number of millimetres from 0, got {tolerance_mm}."
        raise Refusal("bad-tolerance", template, tolerance_mm=tolerance_mm)
    scans = [_try_get_scan(source) for source in sources]
    selected = _select_structures([_load_structures(source) for source in sources], roi)
    operands = [
        _describe_outline(number, *pair) for number, pair in enumerate(zip(selected, scans, strict=True), 1)
    ]
    for first, second in itertools.combinations(operands, 2):
        check_admission(first, second, allow=allow_all_but(Difference.PATIENT, Difference.FRAME))
    images = (
        read(scan) if isinstance(scan, str | os.PathLike) else next(filter(None, [scan, *scans[::-1]]), None)
    )
    # Without images, contours are rasterized on the grid of the last outline that has voxels.
    leader = next((side for side in selected[::-1] if not side[0].is_contours), selected[-1])
    leading_mask = merge_structures(leader, images, None)
    masks = [
        leading_mask if side is leader else merge_structures(side, images, leading_mask.grid)
        for side in selected
    ]
    consensus_mask = build_consensus(masks, min_readers)
    names = [[structure.name for structure in side] for side in selected]
    scores = _score_readers(masks, names, consensus_mask, tolerance_mm)
    scores["consensus"] = {"min_readers": min_readers, "volume_ml": _compute_volume_ml(consensus_mask)}
    if not others:
        scores = scores["pairs"][0] | {"a": names[0], "b": names[1]} | scores
    if consensus is not None:
        _write_consensus(consensus_mask, Path(consensus), sources, overwrite=overwrite)
    if picture is not None:
        _write_figure([mask.trimmed(1) for mask in masks], consensus_mask, images, scores, Path(picture))
    return scores


def _score_readers(
    masks: Sequence[Volume], names: Sequence[list[str]], consensus: Volume, tolerance_mm: float
) -> dict[str, Any]:
    labels = [chr(ord("A") + index) if len(masks) <= 26 else str(index + 1) for index in range(len(masks))]
    pairs: list[dict[str, Any]] = [
        {"pair": [labels[i], labels[j]]} | compare_masks(masks[i], masks[j], tolerance_mm)
        for i, j in itertools.combinations(range(len(masks)), 2)
    ]
    readers = [
        {
            "reader": label,
            "structures": structures,
            "volume_ml": _compute_volume_ml(mask),
            "mean_dice": fmean(pair["dice"] for pair in pairs if label in pair["pair"]),
            "consensus_dice": compute_agreement(mask.trimmed(), mask.grid, consensus).dice
            if consensus.array.any()
            else 0.0,
        }
        for label, structures, mask in zip(labels, names, masks, strict=True)
    ]
    return {"pairs": pairs, "mean_dice": fmean(pair["dice"] for pair in pairs), "readers": readers}


def _compute_volume_ml(mask: Volume) -> float:
    return float(np.count_nonzero(mask.array) * mask.grid.voxel_ml)


def compare_masks(mask: Volume, reference: Volume, tolerance_mm: float = TOLERANCE_MM) -> dict[str, Any]:
    """Return the metrics of `evaluate`, `volume_ml` and `centre_distance_mm` for `mask` and `reference`."""
    mask, full_grid = mask.trimmed(), mask.grid
    centre, reference_centre = (
        volume.grid.to_patient(np.argwhere(volume.array).mean(axis=0))
        for volume in (mask, reference.trimmed())
    )
    return asdict(compute_agreement(mask, full_grid, reference, tolerance_mm)) | {
        "volume_ml": _compute_volume_ml(mask),
        "centre_distance_mm": float(np.linalg.norm(centre - reference_centre)),
        "tolerance_mm": tolerance_mm,
    }


def _try_get_scan(source: Any) -> Scan | None:
    """Return the scan of `source` if it is a result whose scan can be opened, else None."""
    if isinstance(source, Lesion | Result):
        return source.scan
    if isinstance(source, str | os.PathLike) and Path(source).is_dir() and is_result(Path(source)):
        with suppress(Refusal):
            return load(source).scan
    return None


def _load_structures(source: Any) -> list[Structure]:
    if isinstance(source, Lesion):
        source = Result(source.scan, (source,))
    return list_lesion_structures(source) if isinstance(source, Result) else read_structures(source)


def _select_structures(
    sides: list[list[Structure]], roi: str | Sequence[str] | None
) -> list[list[Structure]]:
    rois = [roi] if isinstance(roi, str) else list(roi or ())
    if len(rois) not in (0, 1, len(sides)):
        template = "Give <roi> once, or once for each outline, not {count} times. Put commas between names."
        raise Refusal("too-many-rois", template, count=len(rois))
    if len(rois) > 1:
        return [select_structures(side, selection) for side, selection in zip(sides, rois, strict=True)]
    if not rois:
        names = [{structure.name for structure in side if not structure.is_empty} for side in sides]
        return [
            select_structures(side, "all" if names.count(names[0]) == len(names) else None) for side in sides
        ]
    selected, errors = [], []
    for side in sides:
        try:
            selected.append(select_structures(side, rois[0]))
        except Refusal as refusal:
            # Fall back to all structures only if the selection is unambiguous.
            if refusal.code != "no-such-structure" or (side[0].grid is None and len(side) > 1):
                raise
            selected.append(select_structures(side, None))
            errors.append(refusal)
    if len(errors) == len(sides):
        raise errors[-1]
    return selected


def _write_consensus(mask: Volume, path: Path, sources: Sequence[Any], *, overwrite: bool) -> None:
    from lesionfield.io.nifti_writer import write_parts
    from lesionfield.storage.staging import stage_output

    if not path.name.endswith(".nii.gz"):
        raise Refusal("bad-consensus-path", "<consensus> must end in .nii.gz, got {path}.", path=str(path))
    if not mask.array.any():
        template = (
            "The consensus is empty: too few outlines overlap. Check the files, or lower <min_readers>."
        )
        raise Refusal("empty-consensus", template)
    inputs = [Path(source) for source in sources if isinstance(source, str | os.PathLike)]
    with stage_output(
        path.parent,
        owned_patterns=(),
        identity_patterns=(glob.escape(path.name),),
        overwrite=overwrite,
        inputs=inputs,
    ) as directory:
        write_parts(directory / path.name, mask.grid, [mask.trimmed()], np.uint8)


def _write_figure(
    masks: Sequence[Volume], consensus: Volume, scan: Scan | None, scores: dict[str, Any], path: Path
) -> None:
    from lesionfield.reports.comparison import render_comparison_png

    content = render_comparison_png(masks, consensus, scan, scores)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise Refusal(
            "cannot-write", "Cannot write {path}: {cause}.", path=str(path), cause=error.strerror
        ) from error


def _describe_outline(number: int, structures: Sequence[Structure], scan: Scan | None) -> Operand:
    """Describe outline `number`, which consists of `structures` on any `scan`, for the admission check."""
    frames = {structure.frame_of_reference_uid for structure in structures}
    if scan and (series := scan.image(scan.mask_modality).series):
        frames.add(series.frame_of_reference_uid)
    return Operand(f"outline {number}", study=scan.study if scan else Study(), frames=frozenset(frames))
