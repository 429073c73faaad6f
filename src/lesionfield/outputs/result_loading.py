"""Loading, refreshing and replaying a result directory."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from lesionfield.io.formats import read_image
from lesionfield.measurement.references import sphere_at
from lesionfield.model import (
    MaskSource,
    NormalUptake,
    Prompt,
    References,
    Request,
    Result,
    Scan,
    Segmentation,
    Volume,
)
from lesionfield.model.lesion import IMPORTED, Review, compute_mask_digest, generate_new_requests
from lesionfield.outputs.source_links import link_to_directory
from lesionfield.segmentation.pipeline import crop_membership
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import (
    open_recorded_scan,
)
from lesionfield.storage.dependencies import FileState, classify_files, compute_source_digest
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.masks import (
    MASK,
    MEMBERSHIP,
    NORMAL_UPTAKE,
    check_not_mirrored,
    get_b_mask_filename,
    get_layer_filename,
    read_masks,
)
from lesionfield.storage.record import LesionRecord, StoredResult, read_record
from lesionfield.storage.staging import lock_directory

DirectoryPath = str | os.PathLike[str]


def load(path: DirectoryPath, scan: Scan | None = None) -> Result:
    """Open a result directory and measure the outlines in its masks. Nothing is written.

    A mask that was edited in another program counts as it now is: a changed label is an imported outline,
    an erased one is gone, and an added one is a new lesion.

    Args:
        path: A result directory or its `result.json`.
        scan: The same images, if they lie elsewhere now or were given in memory.
    """
    stored = read_record(Path(path))
    scan = open_recorded_scan(stored, scan)
    requests, outlines = _load_outlines(stored, scan)
    outliner = SegmentationPipeline(scan)
    outliner.adopt(requests, outlines)
    result = _apply_decisions(outliner.run(requests), stored)
    link_to_directory(result, stored.directory)
    return result


def refresh_result(directory: Path, scan: Scan | None = None, *, overwrite: bool = False) -> Result:
    """Load the result in `directory` and rewrite its stale files. See `lesionfield.refresh`."""
    from lesionfield.outputs.result_directory import is_current, update_result  # lazy: slow import

    revision = compute_source_digest(Aspect.RESULT, directory)
    if is_current(directory, result := load(directory, scan)):
        return result
    with lock_directory(directory):
        if compute_source_digest(Aspect.RESULT, directory) != revision:
            result = load(directory, scan)
        update_result(result, directory, overwrite=overwrite)
    return result


def replay(path: DirectoryPath, scan: Scan | None = None) -> Result:
    """Outline a stored result's lesions again, from its prompts and settings. Arguments as for `load`."""
    stored = read_record(Path(path))
    scan = open_recorded_scan(stored, scan, strict=True)
    requests = list(map(stored.parse_request, stored.record.lesions))
    if any(map(_has_embedded_mask, requests)):
        stored_requests = {request.name: request for request in _load_outlines(stored, scan)[0]}
        requests = [
            stored_requests.get(request.name, request) if _has_embedded_mask(request) else request
            for request in requests
        ]
    return replace(_apply_decisions(SegmentationPipeline(scan).run(requests), stored), review=None)


def _has_embedded_mask(request: Request) -> bool:
    return request.imported is not None and not request.imported.path


def _load_outlines(stored: StoredResult, scan: Scan) -> tuple[list[Request], list[Segmentation]]:
    """Load the lesions in the masks of `stored`: recorded ones in order, then externally added ones."""
    outlines_by_label: dict[int, tuple[Request, Segmentation]] = {}
    added: list[Volume] = []
    records, recorded_scan = stored.record.lesions, replace(scan, fingerprint=stored.fingerprint)
    for layer in sorted({1, *(lesion.layer for lesion in records)}):
        lesions = {lesion.label: lesion for lesion in records if lesion.layer == layer}
        masks = read_masks(path := stored.directory / get_layer_filename(MASK, layer), scan.grid)
        membership = read_image(stored.directory / get_layer_filename(MEMBERSHIP, layer))
        by_b = {
            image.name: _load_b_masks(
                stored, get_layer_filename(get_b_mask_filename(image.name), layer), scan
            )
            for image in scan.dwi
        }
        digests = {label: compute_mask_digest(recorded_scan, mask) for label, mask in masks.items()}
        if not set(digests.values()) <= {lesion.digest for lesion in lesions.values()}:
            written_ml = sum(lesion.measurements.get("volume_ml", 0) for lesion in lesions.values())
            check_not_mirrored(path, masks.values(), scan.grid, membership, written_ml)
        labels = _match_labels(lesions, masks, digests, membership)
        for label, current_label in labels.items():
            lesion, mask = lesions[label], masks[current_label]
            request = stored.parse_request(lesion)
            if lesion.digest != digests[current_label]:
                outlines_by_label[label] = _import_edited_mask(request, mask)
                continue
            weights = np.clip(membership.sample(mask.grid, nearest=True, fill=0.0), 0, 1)
            # The membership file is shared by all lesions, so remove the neighbours' voxels.
            weights = np.where(mask.array, np.maximum(weights, 0.5), weights * (weights < 0.5))
            masks_by_b = {name: parts[label] for name, parts in by_b.items() if label in parts}
            outline = Segmentation(
                crop_membership(Volume(mask.grid, weights)),
                lesion.parse_flags()[: lesion.outline_flags],
                masks_by_b,
                seconds=lesion.seconds,
                model=lesion.model,
            )
            outlines_by_label[label] = _embed_mask(request, outline), outline
        added += [mask for label, mask in masks.items() if label not in labels.values()]

    pairs = [outlines_by_label[lesion.label] for lesion in records if lesion.label in outlines_by_label]
    if added:
        requests = list(map(stored.parse_request, [*records, *(stored.record.normal_uptake or ())]))
        prompt = Prompt(b=requests[0].prompt.b if requests else None)
        new_requests = generate_new_requests(requests, prompt)
        pairs += [_import_edited_mask(next(new_requests), mask) for mask in added]
    return [request for request, _ in pairs], [outline for _, outline in pairs]


def _load_b_masks(stored: StoredResult, name: str, scan: Scan) -> dict[int, Volume]:
    """Read the per-b masks in the file `name`. They are derived, so an edited file is ignored."""
    state = classify_files(stored.directory, [name], sources=())[name]
    return read_masks(stored.directory / name, scan.grid) if state is FileState.CURRENT else {}


def _match_labels(
    lesions: Mapping[int, LesionRecord],
    masks: Mapping[int, Volume],
    digests: Mapping[int, str],
    membership: Volume,
) -> dict[int, int]:
    """Map each stored label in `lesions` to its label in `masks`. An editor may renumber labels on saving."""

    def contains_centre(label: int, current_label: int) -> bool:
        return (centre := lesions[label].centre_mm) is not None and masks[current_label].grid.contains(centre)

    def overlaps_written(mask: Volume) -> bool:
        return bool((membership.sample(mask.grid, nearest=True, fill=0.0)[mask.array] >= 0.5).any())

    labels: dict[int, int] = {}
    unmatched_labels = sorted(masks)
    for matches in (
        lambda label, current_label: lesions[label].digest == digests[current_label],
        lambda label, current_label: label == current_label and contains_centre(label, current_label),
        contains_centre,
        lambda label, current_label: label == current_label and overlaps_written(masks[label]),
    ):
        for label in sorted(lesions.keys() - labels.keys()):
            if (
                current_label := next(
                    (current_label for current_label in unmatched_labels if matches(label, current_label)),
                    None,
                )
            ) is not None:
                labels[label] = current_label
                unmatched_labels.remove(current_label)
    return labels


def _import_edited_mask(stored_request: Request, mask: Volume) -> tuple[Request, Segmentation]:
    """Return the request and outline of an externally edited `mask`. Later edits start from its voxels."""
    outline = Segmentation(crop_membership(Volume(mask.grid, mask.array.astype(np.float32))))
    request = replace(
        stored_request,
        prompt=Prompt(b=stored_request.prompt.b),
        method=IMPORTED,
        settings={},
        imported=MaskSource("", ""),
    )
    return _embed_mask(request, outline), outline


def _embed_mask(request: Request, outline: Segmentation) -> Request:
    """Embed the membership of `outline` in `request` if that is imported and has no source file."""
    if request.imported is None or request.imported.path:
        return request
    return replace(request, imported=replace(request.imported, mask=outline.membership))


def _apply_decisions(result: Result, stored: StoredResult) -> Result:
    """Add the decisions in `stored` to `result`. The review is dropped if the outlines changed."""
    record, recorded_scan = stored.record, replace(result.scan, fingerprint=stored.fingerprint)
    is_same = record.review and [lesion.digest for lesion in record.lesions] == [
        compute_mask_digest(recorded_scan, lesion.mask) for lesion in result.lesions
    ]
    return replace(
        result,
        normal_uptake=_load_normal_uptake(stored, result.scan),
        search=record.search,
        review=record.review if is_same else None,
        references=_remeasure_references(record.parse_references(), result.scan),
    )


def rebase_decisions(decided: Result, measured: Result) -> Result:
    """Return `decided` with the scan and lesions of `measured`, which are its outlines on a reread scan.

    A rejection stays. An acceptance lapses if the scan's values have changed.
    """
    references = _remeasure_references(decided.references, measured.scan)
    result = replace(decided, scan=measured.scan, lesions=measured.lesions, references=references)
    return replace(result, review=Review.REJECTED) if decided.review == Review.REJECTED else result


def _remeasure_references(references: References, scan: Scan) -> References:
    liver, blood_pool = (
        sphere and sphere_at(scan, sphere.centre_mm, sphere.diameter_mm)
        for sphere in (references.liver, references.blood_pool)
    )
    return replace(references, liver=liver, blood_pool=blood_pool)


def _load_normal_uptake(stored: StoredResult, scan: Scan) -> tuple[NormalUptake, ...]:
    records = stored.record.normal_uptake or []
    masks, uptakes = read_masks(stored.directory / NORMAL_UPTAKE, scan.grid) if records else {}, []
    for label, record in enumerate(records, 1):
        if mask := masks.get(label):
            membership = crop_membership(Volume(mask.grid, mask.array.astype(np.float32)))
            outline = Segmentation(membership, record.parse_flags()[: record.outline_flags])
            request = _embed_mask(stored.parse_request(record), outline)
            centre_mm = record.centre_mm or outline.centre_mm
            uptakes.append(
                NormalUptake(request, outline, record.reason, centre_mm, record.volume_ml, record.suv_max)
            )
    return tuple(uptakes)
