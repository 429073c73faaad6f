"""In-memory migration of records from earlier formats to the current one."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.formats import read_image
from lesionfield.measurement.coverage import extract_masked_values, select_covered_voxels
from lesionfield.model import Scan, Volume
from lesionfield.model.lesion import compute_mask_digest
from lesionfield.storage.masks import MASK, MEMBERSHIP, read_masks
from lesionfield.storage.staging import RESULT_FILE, compute_file_digest

_LEGACY_VERSION = "0.1.0"  # release 0.2.0 wrote this too
# Outline flags of format 1. Scan and measurement flags are recomputed when a result is loaded.
_OUTLINE_FLAGS = {
    r"There seems to be no lesion at the click\..*": "no-lesion",
    r"No lesion was found at the click: .*": "no-lesion",
    r"The outline reaches the edge of the scan: .*": "scan-edge",
    r"The outline reaches the box: .*": "box-edge",
    r"The outline ran into that of (?P<neighbour>.*): the shared part was split between them\.": "split",
    r"The points lie in separate pieces, .*": "separate-pieces",
    r"The outline changes when the click moves a little\..*": "unsteady",
    r"Much of the lesion's edge is unclear in the images\..*": "unclear-edge",
    r"The outline disagrees with that of the paper's method, (?P<method>.*)\. Check it\.": "methods-disagree",
    r"On the clicked slice the lesion could not be told from what surrounds it\..*": "unsettled",
    r"The scan has no CT, so guo2014 used the PET alone\.": "no-ct",
    r"Up to 1% of the imported outline lies outside the (?P<image>.*) and is left out\.": "import-clipped",
    r"The imported outline holds (?P<drawn_ml>.*) mL on its own grid, "
    r"and (?P<placed_ml>.*) mL on the (?P<image>.*)'s\.": "import-resampled",
}


def migrate_result(record: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the `result.json` `record` of `directory`, of format 1 or 2, in the current format."""
    if record["format"] == 1:
        record = _migrate_format_1_result(record, directory)
    fingerprint = record["scan"]["fingerprint"]

    def add_id(region: dict[str, Any]) -> dict[str, Any]:
        default = hashlib.sha256(f"{fingerprint} {region['name']}".encode()).hexdigest()[:32]
        return region | dict.fromkeys(("id", "tracking_id"), region.get("tracking_id") or default)

    record = record | {
        "lesions": [add_id(lesion) | {"label": label} for label, lesion in enumerate(record["lesions"], 1)]
    }
    if "normal_uptake" in record:
        numbered = enumerate(record["normal_uptake"], len(record["lesions"]) + 1)
        record["normal_uptake"] = [add_id(uptake) | {"number": number} for number, uptake in numbered]
    return record


def _migrate_format_1_result(record: dict[str, Any], directory: Path) -> dict[str, Any]:
    inputs, lesions = record["inputs"], record["lesions"]
    paths = [*inputs.get("paths", ()), *(inputs.get(role) for role in ("pet", "ct", "dwi"))]
    paths += [lesion["imported"]["path"] for lesion in lesions if lesion.get("imported")]
    relative_paths = {path: _find_relocated_input(path, directory) for path in paths if isinstance(path, str)}
    volumes_ml = tuple(lesion["measurements"].get("volume_ml", 0.0) for lesion in lesions)
    digests = ("",) * len(lesions)
    with suppress(OSError, Refusal):
        content = compute_file_digest(directory / MASK)
        digests = _infer_mask_digests(directory.resolve(), content, record["scan"]["fingerprint"], volumes_ml)
    return record | {
        "lesions": [
            _migrate_lesion(lesion) | {"digest": digest}
            for lesion, digest in zip(lesions, digests, strict=True)
        ],
        "relative_paths": {
            path: relative_path for path, relative_path in relative_paths.items() if relative_path
        },
        "totals": record.get("totals", {}),
    }


@lru_cache(maxsize=256)
def _infer_mask_digests(
    directory: Path, _content: str, fingerprint: str, volumes_ml: tuple[float, ...]
) -> tuple[str, ...]:
    """Return each lesion's digest, or "" if its label was edited. `_content` only keys the cache.

    Format 1 stored no digests. An unedited label has the stored volume and lies within the membership.
    """
    image = read_image(directory / MASK)
    masks, membership = read_masks(directory / MASK, image.grid), read_image(directory / MEMBERSHIP)
    scan = Scan(ct=image, fingerprint=fingerprint)

    def infer_digest(mask: Volume | None, volume_ml: float) -> str:
        if mask is None or round(volume_ml / mask.grid.voxel_ml) != mask.array.sum():
            return ""
        is_within = (membership.sample(mask.grid, nearest=True, fill=0.0)[mask.array] >= 0.5).all()
        return compute_mask_digest(scan, mask) if is_within else ""

    return tuple(infer_digest(masks.get(label), volume_ml) for label, volume_ml in enumerate(volumes_ml, 1))


def has_edited_format_1_mask(directory: Path, digests: Sequence[str]) -> bool:
    """Return whether the mask in `directory`, whose lesions have the migrated `digests`, was edited."""
    return not all(digests) or read_image(directory / MASK).array.max() > len(digests)


def migrate_course(record: dict[str, Any], _: Path) -> dict[str, Any]:
    """Return the `course.json` `record`, of format 1 or 2, in the current format."""
    if record["format"] > 1:  # its tracks lack only the lesions' IDs, which the next update adds
        return record
    visits = [
        visit | {"lesions": {name: _migrate_track(track) for name, track in visit["lesions"].items()}}
        for visit in record["visits"]
    ]
    return record | {"visits": visits}


def matches_legacy_scan(directory: Path, scan: Scan) -> bool:
    """Return whether the result in `directory` belongs to `scan` despite another fingerprint.

    The fingerprint covers the SUV scale and the b-values, which releases 0.1.0 and 0.2.0 misread in some
    DICOM headers. The voxels match if the masks are on the same grid and reproduce the stored measurements.
    """
    record = json.loads((directory / RESULT_FILE).read_bytes())
    if record["version"] != _LEGACY_VERSION or not (
        scan.series_in_use and read_image(directory / MASK).grid.matches(scan.grid)
    ):
        return False
    masks, image, matches = read_masks(directory / MASK, scan.grid), scan.primary_image(), []
    for label, lesion in enumerate(record["lesions"], 1):
        inside = select_covered_voxels(masks[label], image.grid)[0] if label in masks else None
        if inside is None:
            continue
        values, measurements = extract_masked_values(image, inside), lesion["measurements"]
        if measurements.get("suv_max"):
            matches.append(
                np.isclose(
                    values.mean() / values.max(), measurements["suv_mean"] / measurements["suv_max"], 1e-3
                )
            )
        elif record["format"] == 1 and lesion.get("signals") and "b" not in lesion["prompt"]:
            matches.append(np.isclose(values.mean(), lesion["signals"][-1]["mixed"], 0.1))
    return bool(matches) and all(matches)


def _migrate_lesion(lesion: dict[str, Any]) -> dict[str, Any]:
    is_painted = any(not stroke.get("erase") for stroke in lesion["prompt"].get("strokes", ()))
    flags = [
        (sentence, code, match.groupdict())
        for sentence in lesion["flags"]
        for pattern, code in _OUTLINE_FLAGS.items()
        if (match := re.fullmatch(pattern, sentence)) and not (code == "no-lesion" and is_painted)
    ]
    columns = {
        key: [flag[index] for flag in flags]
        for index, key in enumerate(("flags", "flag_codes", "flag_parameters"))
    }
    return {"settings": {}, "seconds": 0.0} | lesion | columns | {"outline_flags": len(flags), "layer": 1}


def _migrate_track(track: dict[str, Any]) -> dict[str, Any]:
    """Migrate `track`. For a correction or removal, format 1 stored only the automatic mask's digest."""
    if track["status"] not in ("corrected", "removed"):
        return track
    automatic_track = track | {"status": "found", "note": "", "outlined": track["outlined"] or "unknown"}
    is_known = track["outlined"] or track["status"] == "removed"
    return track | {"outlined": "", "overruled": automatic_track if is_known else None}


def _find_relocated_input(path: str, directory: Path) -> str | None:
    """Return the relative path of the missing input `path` if it moved together with `directory`.

    Each suffix of `path` is tried under `directory` and its ancestors.
    """
    old_path, directory = Path(path), directory.resolve()
    if not old_path.is_absolute() or old_path.exists():
        return None
    suffixes = (Path(*old_path.parts[start:]) for start in range(1, len(old_path.parts)))
    candidates = (ancestor / suffix for suffix in suffixes for ancestor in (directory, *directory.parents))
    return next(
        (os.path.relpath(candidate, directory) for candidate in candidates if candidate.exists()), None
    )
