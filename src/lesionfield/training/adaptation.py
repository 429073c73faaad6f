"""`adapt`: fine-tunes `auto` on a user's outlines, and validates it on held-back patients."""

import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lesionfield.cohort.case_table import (
    TABLE_FORMATTER,
    Case,
    Row,
    parse_cell,
    read_table,
    resolve_cell_path,
)
from lesionfield.cohort.workers import show_progress
from lesionfield.errors import Refusal
from lesionfield.imageops.components import label_components
from lesionfield.imageops.morphology import compute_distance_map_mm
from lesionfield.io.labels import read_labels
from lesionfield.model import Prompt, Request, Scan, Volume
from lesionfield.model.grid import to_point
from lesionfield.model.lesion import Review
from lesionfield.outputs.result_loading import load
from lesionfield.segmentation.auto.network import find_weights
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import open_scan
from lesionfield.storage.staging import build_different_output_error, stage_output
from lesionfield.training.scenes.real_lesion import RealLesion
from lesionfield.version import __version__

MINUTES = 5.0
MAX_MINUTES = 1440.0
SUMMARY = "model.json"
_OWNED_PATTERNS = (SUMMARY, "*.onnx")
_VALIDATION_FRACTION = 0.25  # of the patients
_MIN_VOXEL_COUNT = 8  # a smaller component beside a lesion is a drawing error


@dataclass(frozen=True)
class _LabelledScan:
    """A row with masks. Its scan is reopened for each use, so that only one is in memory.

    Attributes:
        patient: The identifier of its patient.
        weights: The initial model file for its modality.
        lesions: Its masks, by name.
    """

    case: str
    patient: str
    weights: Path
    open_scan: Callable[[], Scan]
    lesions: dict[str, Volume]


def adapt(
    table: str | Path,
    out: str | Path,
    *,
    minutes: float = MINUTES,
    model: str | os.PathLike[str] | None = None,
    roi: str | None = None,
    pet_units: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Fine-tune `auto` on the outlines in a table, and write the weights. It needs the `train` extra.

    A quarter of the patients are held back. If their mean Dice does not rise, the initial weights are written
    instead of the new ones. A CUDA GPU is used if there is one.

    Args:
        table: A CSV file whose rows each have `case`, the images and `truth`, or a `result` directory.
        out: The directory for the weights, which other functions then take as `model`.
        minutes: How long to train.
        model: The weights to start from, by default the shipped ones.
        roi: The structure or label to take from each truth, where a row's `roi` names none.
        pet_units: "suv" declares that each PET whose files state no units is in SUV by body weight.
        overwrite: Replace earlier weights in `out`.
        progress: Show progress on standard error.

    Returns:
        For each held-back lesion: `case`, `lesion`, and its `dice_before` and `dice_after` from one click.
        `dice_after` is that of the new weights, also where they were discarded.

    Raises:
        Refusal: A row is unusable, or the table holds fewer than two patients. Nothing is trained then.
    """
    out, initial_model = Path(out), os.fspath(model or "")
    if not 0 < minutes <= MAX_MINUTES:
        raise Refusal(
            "bad-minutes",
            "minutes must be in (0, {most:g}], got {given:g}.",
            most=MAX_MINUTES,
            given=minutes,
        )
    if not overwrite and any(any(out.glob(pattern)) for pattern in _OWNED_PATTERNS):
        raise build_different_output_error(out)
    try:
        from lesionfield.training.fine_tuning import fine_tune
    except ModuleNotFoundError as error:
        raise Refusal(
            "no-train-extra",
            "adapt needs {module}. Install lesionfield's extra train, as in: ./install train",
            module=error.name,
        ) from error

    trained, held_back = _split_patients(list(_read_sources(table, roi, pet_units, initial_model)))
    files = list(dict.fromkeys(source.weights for source in trained))
    rows: list[dict[str, Any]] = []
    step_count, unchanged = 0, []
    with stage_output(out, owned_patterns=_OWNED_PATTERNS, overwrite=overwrite, inputs=[table]) as directory:
        for file in files:
            training, validation = (
                [source for source in part if source.weights == file] for part in (trained, held_back)
            )
            lesions = [RealLesion.extract(scan, mask) for scan, mask in _iter_lesions(training)]
            with show_progress(100, is_enabled=progress) as show:
                step_count += fine_tune(
                    lesions,
                    minutes / len(files),
                    file,
                    directory / file.name,
                    _make_progress_callback(show),
                )
            before, after = (
                _compute_dice(validation, directory) for directory in (initial_model, os.fspath(directory))
            )
            if validation and fmean(after) <= fmean(before):
                shutil.copyfile(file, directory / file.name)
                unchanged.append(file.name)
            names = [(source.case, name) for source in validation for name in source.lesions]
            rows += [
                {"case": case, "lesion": name, "dice_before": old, "dice_after": new}
                for (case, name), old, new in zip(names, before, after, strict=True)
            ]
        summary = {
            "version": __version__,
            "minutes": minutes,
            "steps": step_count,
            "trained_lesions": sum(len(source.lesions) for source in trained),
            "held_back_lesions": len(rows),
            **{key: round(fmean(row[key] for row in rows), 3) for key in ("dice_before", "dice_after")},
            "unchanged_files": unchanged,
        }
        (directory / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n", "utf-8")
    return rows


def _read_sources(
    table: str | Path, roi: str | None, pet_units: str | None, initial_model: str
) -> Iterator[_LabelledScan]:
    """Yield the rows' masks, without those that an earlier row gave for the same scan."""
    cohort, known_keys = read_table(table, pet_units), set()
    for case in cohort.cases:
        for row in case.rows:
            if row.error:
                raise row.error
            try:
                opener, scan, masks = _read_masks(case, row, cohort.directory, roi)
            except Refusal as cause:
                raise Refusal(
                    cause.code,
                    "Line {line}: {cause}",
                    line=row.line.number,
                    cause=cause.format_for(TABLE_FORMATTER),
                ) from None
            lesions = {}
            for name, mask in masks.items():
                if (key := (scan.fingerprint, mask.grid, zlib.crc32(mask.array.tobytes()))) not in known_keys:
                    known_keys.add(key)
                    lesions[name] = mask
            if lesions:
                patient = case.patient or scan.study.patient or scan.fingerprint
                yield _LabelledScan(
                    case.name, patient, find_weights(scan.modality, initial_model), opener, lesions
                )


def _read_masks(
    case: Case, row: Row, directory: Path, roi: str | None
) -> tuple[Callable[[], Scan], Scan, dict[str, Volume]]:
    """Return a function that opens a row's scan, that scan, and its lesions' masks."""
    result, truth = (
        parse_cell(row.line, column, partial(resolve_cell_path, directory)) for column in ("result", "truth")
    )
    if result and not truth:
        stored = load(result)
        if stored.review is Review.REJECTED:
            raise Refusal(
                "rejected-result", "The result was rejected in review. Correct it, or remove the row."
            )
        scan, highest = stored.scan, stored.scan.b_image().name if stored.scan.dwi else ""
        masks = {
            lesion.name: lesion.masks_by_b.get(highest, lesion.mask).trimmed() for lesion in stored.found
        }
        return lambda: load(result).scan, scan, masks
    if result or not truth:
        raise Refusal("no-outline", "Fill in either truth or result, with an outline to learn from.")
    scan = open_scan(case.inputs)
    labels = read_labels(truth, scan, parse_cell(row.line, "roi", str) or roi)
    return (
        partial(open_scan, case.inputs),
        scan,
        dict(component for label in labels for component in _split_components(label.name, label.mask)),
    )


def _split_components(name: str, mask: Volume) -> Iterator[tuple[str, Volume]]:
    """Yield each connected component of a structure as a lesion, since a click segments only one."""
    labels, _ = label_components(mask.array, diagonal=True)
    sizes = np.bincount(labels.ravel())[1:]
    selected = np.flatnonzero(sizes >= min(_MIN_VOXEL_COUNT, int(sizes.max()))) + 1
    for number, label in enumerate(selected, 1):
        yield (
            name if len(selected) == 1 else f"{name} ({number})",
            Volume(mask.grid, labels == label).trimmed(),
        )


def _split_patients(sources: Sequence[_LabelledScan]) -> tuple[list[_LabelledScan], list[_LabelledScan]]:
    """Return the training and the validation sources. No patient is in both."""
    validation_patients: set[str] = set()
    for weights in dict.fromkeys(source.weights for source in sources):
        patients = list(dict.fromkeys(source.patient for source in sources if source.weights == weights))
        count = min(max(round(_VALIDATION_FRACTION * len(patients)), 1), len(patients) - 1)
        validation_patients |= {
            patients[index] for index in np.random.default_rng(0).permutation(len(patients))[:count]
        }
    trained = [source for source in sources if source.patient not in validation_patients]
    if not validation_patients or {source.weights for source in trained} != {
        source.weights for source in sources
    }:
        raise Refusal(
            "too-few-patients",
            "adapt needs outlines of at least two patients, since it holds some back. "
            "If the scans share one patient ID, tell them apart in a column patient.",
        )
    return trained, [source for source in sources if source.patient in validation_patients]


def _iter_lesions(sources: Sequence[_LabelledScan]) -> Iterator[tuple[Scan, Volume]]:
    for source in sources:
        scan = source.open_scan()
        yield from ((scan, mask) for mask in source.lesions.values())


def _compute_dice(sources: Sequence[_LabelledScan], model: str) -> list[float]:
    """Return, for each lesion, the Dice of `auto` from one click at its deepest voxel."""
    scores: list[float] = []
    for scan, truth in _iter_lesions(sources):
        depth_mm = compute_distance_map_mm(~np.pad(truth.array, 1), truth.grid.spacing_mm)
        click = truth.grid.to_patient(np.subtract(np.unravel_index(depth_mm.argmax(), depth_mm.shape), 1))
        request = Request("lesion", Prompt(at=(to_point(click),)), settings={"model": model})
        mask = SegmentationPipeline(scan).run([request]).lesions[0].outline.mask
        overlap = np.count_nonzero(mask.mask_on(truth.grid) & truth.array)
        scores.append(float(2 * overlap / (mask.array.sum() + truth.array.sum())))
    return scores


def _make_progress_callback(show: Callable[[int, str], object]) -> Callable[[float], None]:
    """Return a callback that passes each whole percent to `show` once."""
    percent = 0

    def update(fraction: float) -> None:
        nonlocal percent
        while percent < int(100 * fraction):
            percent += 1
            show(percent, f"Training: {percent}%")

    return update
