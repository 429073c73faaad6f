"""Lesion types: the request, the segmentation, the measured lesion and the result."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lesionfield.errors import Message
from lesionfield.model.delegation import delegate
from lesionfield.model.estimate import Step
from lesionfield.model.flags import Flag
from lesionfield.model.grid import Point, to_point
from lesionfield.model.measurements import Analysis, Measurements, References
from lesionfield.model.prompt import Prompt
from lesionfield.model.scan import Scan
from lesionfield.model.volume import Volume

IMPORTED = "imported"  # the method name of an imported mask
SPHERE = "sphere"  # the method name of a plain spherical region
MAX_LESIONS = 2000  # in one scan
CENTRE_COLUMNS = ("centre_x_mm", "centre_y_mm", "centre_z_mm")


@dataclass(frozen=True)
class MaskSource:
    """The source of an imported mask: a file, and the structure's name or label in it.

    If `mask` is set, it is used and the file is not read.
    `drawn_on` is "pet" or "ct" if the user stated which frame of a registered scan the file uses.
    `sphere` is the LPS centre and the diameter of the plain region that `mask` was rasterised from.
    """

    path: str
    roi: str
    mask: Volume | None = field(default=None, repr=False)
    drawn_on: str | None = None
    sphere: tuple[float, float, float, float] | None = None


@dataclass(frozen=True)
class Request:
    """All that is needed to outline one lesion, or to outline it again.

    Attributes:
        name: The user's name for it.
        prompt: Its points, box and corrections.
        method: The name of a method, "imported" or "sphere".
        settings: The method's settings that differ from its defaults, as values or as typed.
        imported: The source of an imported outline.
        tracking_id: The lesion's ID, if it was outlined before. A new lesion is given one.
        number: The lesion's number, likewise.
        undecided: Whether it is a region that `find` could not classify, and that nobody has decided.
    """

    name: str
    prompt: Prompt
    method: str = "auto"
    settings: Mapping[str, Any] = field(default_factory=dict)
    imported: MaskSource | None = None
    tracking_id: str = ""
    number: int | None = None
    undecided: bool = False


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A lesion's final segmentation.

    Attributes:
        membership: Tumour membership, 0..1, on a crop of the scan's grid. Only mask voxels reach 0.5.
        flags: Reasons to review it.
        by_b: The method's mask in each b-image, if it computes them.
        steps: Computes the method's intermediate images on demand.
        seconds: The elapsed time from decoded images to the mask.
        model: The digest of the network weights, if a network was used.
    """

    membership: Volume
    flags: tuple[Message, ...] = ()
    by_b: Mapping[str, Volume] = field(default_factory=dict)
    steps: Callable[[], Sequence[Step]] = tuple
    seconds: float = 0.0
    model: str | None = None

    @property
    def found(self) -> bool:
        """Whether a lesion was detected. If not, the mask only marks the click."""
        return not Flag.NO_LESION.is_in(self.flags)

    @cached_property
    def mask(self) -> Volume:
        """The lesion's voxels, on the membership's grid."""
        return Volume(self.membership.grid, self.membership.array >= 0.5)

    @cached_property
    def centre_mm(self) -> Point:
        """The mean position of the mask's voxels."""
        voxels = self.mask.array
        counts = [voxels.sum(axis=other_axes) for other_axes in ((1, 2), (0, 2), (0, 1))]
        centre = self.mask.grid.to_patient([n @ np.arange(len(n)) / n.sum() for n in counts])
        return to_point(centre.round(7))  # rounded to be independent of the crop


@dataclass(frozen=True, eq=False)
class Lesion:
    """An outlined and measured lesion. `request.settings` holds every setting that was used."""

    scan: Scan = field(repr=False)
    request: Request
    outline: Segmentation = field(repr=False)
    analysis: Analysis

    @property
    def name(self) -> str:
        """The user's name for it."""
        return self.request.name

    @property
    def found(self) -> bool:
        """False if no lesion was detected: the mask then only marks the click, and has no measurements."""
        return self.outline.found

    @property
    def mask(self) -> Volume:
        """Its voxels, on a crop of the scan's grid."""
        return self.outline.mask

    @property
    def membership(self) -> Volume:
        """Degree of tumour, 0..1, on the mask's grid."""
        return self.outline.membership

    @property
    def centre_mm(self) -> Point:
        """Its centroid, in LPS millimetres."""
        return self.outline.centre_mm

    @property
    def masks_by_b(self) -> Mapping[str, Volume]:
        """The lesion's mask in each b-image, keyed by the image's name."""
        if not self.scan.b_values:
            return {}
        prompted = self.scan.b_image(self.request.prompt.b).name
        return {**self.analysis.by_b, **self.outline.by_b, prompted: self.mask}

    @property
    def measurements(self) -> Measurements:
        """The lesion's measurements."""
        return self.analysis.measurements

    @property
    def flags(self) -> tuple[Message, ...]:
        """Reasons to review the segmentation or the measurements."""
        return tuple(dict.fromkeys(self.outline.flags + self.analysis.flags + self.scan.flags))

    @cached_property
    def digest(self) -> str:
        """A digest of the scan and the mask's voxels."""
        return compute_mask_digest(self.scan, self.mask)

    def save(self, out: str | Path, *, export: Iterable[str] = (), overwrite: bool = False) -> Path:
        """Write a result directory `out` with only this lesion. See `Result.save`."""
        return Result(self.scan, (self,)).save(out, export=export, overwrite=overwrite)

    def to_numpy(self) -> np.ndarray:
        """Return the boolean mask on the whole input image. See `Result.to_numpy`."""
        return delegate("io.arrays:to_numpy", self.scan, self._label_masks).view(bool)

    def to_sitk(self) -> Any:
        """Return the mask as a SimpleITK image of 0 and 1, with the input image's geometry."""
        return delegate("io.arrays:to_sitk", self.scan, self._label_masks)

    def to_nibabel(self) -> Any:
        """Return the mask as a `Nifti1Image` of 0 and 1, with the input image's geometry."""
        return delegate("io.arrays:to_nibabel", self.scan, self._label_masks)

    @property
    def _label_masks(self) -> dict[int, Volume]:
        return {1: self.mask} if self.found else {}

    def _repr_html_(self) -> str:
        return Result(self.scan, (self,))._repr_html_()

    @property
    def tracking_id(self) -> str:
        """Its ID, which is fixed when it is created and is the same at every visit."""
        return self.request.tracking_id

    @property
    def number(self) -> int:
        """Its number on screen, its label in the masks and its colour's index. It is fixed like the ID."""
        return self.request.number or 1


def compute_mask_digest(scan: Scan, mask: Volume) -> str:
    """Return a digest of `scan` and the voxels of `mask` that is stable across saving and loading."""
    start = [axis_slice.start for axis_slice in scan.grid.window_of(mask.grid)]
    voxels = np.ascontiguousarray(np.argwhere(mask.array) + start, "<i4")
    return hashlib.sha256(scan.fingerprint.encode() + voxels.tobytes()).hexdigest()[:16]


class Reason(StrEnum):
    """Why a hot spot is excluded: its organ, the user's label map, or the user's decision."""

    BRAIN = "brain"
    HEART = "heart"
    KIDNEY = "kidney"
    URETER = "ureter"
    BLADDER = "bladder"
    PHARYNX = "pharynx"
    EXCLUDED = "excluded"
    USER = "user"


@dataclass(frozen=True, eq=False)
class NormalUptake:
    """An excluded hot spot. Its request and segmentation are retained, so that it can be restored."""

    request: Request
    outline: Segmentation = field(repr=False)
    reason: Reason
    centre_mm: Point
    volume_ml: float
    suv_max: float | None

    @property
    def name(self) -> str:
        """The name that it has as a lesion."""
        return self.request.name

    @property
    def number(self) -> int:
        """The number that it has as a lesion."""
        return self.request.number or 1


@dataclass(frozen=True)
class DetectionRule:
    """The parameters of `find`: the rule's name, the resulting SUV threshold and the minimum volume."""

    rule: str
    threshold_suv: float
    min_ml: float


class Review(StrEnum):
    """A person's decision on a whole result."""

    ACCEPTED = "accepted"
    REJECTED = "rejected"


@dataclass(frozen=True, eq=False)
class Result:
    """The lesions of one scan. Only imported ones and spheres may overlap. A notebook shows their overlay.

    A lesion that has no ID or number, or has another lesion's, is given an unused one on construction.

    Attributes:
        normal_uptake: What `find` or the user set aside. It is in no mask, total or export.
        search: Where the lesions come from `find`, its rule.
        review: None until a person has decided. A copy with other outlines or references loses it.
        references: The spheres in the liver and the blood pool, where they were placed.
        reviewed_digest: The digest of the findings that `review` was given for. It is set on construction.
    """

    scan: Scan = field(repr=False)
    lesions: tuple[Lesion, ...]
    normal_uptake: tuple[NormalUptake, ...] = ()
    search: DetectionRule | None = None
    review: Review | None = None
    references: References = field(default_factory=References)
    reviewed_digest: str = field(default="", repr=False)

    def __post_init__(self) -> None:
        regions = _assign_identities(self.scan, (*self.lesions, *self.normal_uptake))
        object.__setattr__(self, "normal_uptake", regions[len(self.lesions) :])
        object.__setattr__(self, "lesions", regions[: len(self.lesions)])
        digest = self._compute_findings_digest() if self.review else ""
        if self.reviewed_digest not in ("", digest):
            object.__setattr__(self, "review", None)
        object.__setattr__(self, "reviewed_digest", digest if self.review else "")

    def _compute_findings_digest(self) -> str:
        """Return a digest of all that a review judges. Names and numbers are only labels."""
        spheres = (self.references.liver, self.references.blood_pool)
        findings = (
            sorted((lesion.digest, lesion.request.undecided) for lesion in self.lesions),
            sorted((uptake.centre_mm, uptake.reason) for uptake in self.normal_uptake),
            [sphere and sphere.centre_mm for sphere in spheres],
        )
        return hashlib.sha256(repr(findings).encode()).hexdigest()[:32]

    @property
    def found(self) -> tuple[Lesion, ...]:
        """The detected lesions. Only these are totalled, exported and assessed."""
        return tuple(lesion for lesion in self.lesions if lesion.found)

    @property
    def undecided(self) -> tuple[Lesion, ...]:
        """The lesions that may be normal uptake. Accepting the result decides them all as lesions."""
        is_accepted = self.review == Review.ACCEPTED
        return tuple(lesion for lesion in self.found if lesion.request.undecided and not is_accepted)

    def rows(self) -> list[dict[str, Any]]:
        """Return a row per lesion (label, centroid, measurements, flags), for `pandas.DataFrame`."""
        undecided = set(self.undecided)
        return [
            {"lesion": lesion.name, "label": lesion.number, "method": lesion.request.method}
            | lesion.measurements.as_dict()
            | (dict(zip(CENTRE_COLUMNS, lesion.centre_mm, strict=True)) if lesion.found else {})
            | {"flags": " | ".join(lesion.flags)}
            | ({"undecided": lesion in undecided} if undecided else {})
            for lesion in self.lesions
        ]

    def to_numpy(self) -> np.ndarray:
        """Return the label map, in which each detected lesion has its number, on the whole input image.

        It is indexed like the array that was passed to `read`, or as (slice, row, column) for files.

        Raises:
            Refusal: Lesions overlap. Convert each `Lesion` instead.
        """
        return delegate("io.arrays:to_numpy", self.scan, self._label_masks)

    def to_sitk(self) -> Any:
        """Return the label map as a SimpleITK image with the input image's geometry."""
        return delegate("io.arrays:to_sitk", self.scan, self._label_masks)

    def to_nibabel(self) -> Any:
        """Return the label map as a `Nifti1Image` with the input image's geometry."""
        return delegate("io.arrays:to_nibabel", self.scan, self._label_masks)

    @property
    def _label_masks(self) -> dict[int, Volume]:
        return {lesion.number: lesion.mask for lesion in self.found}

    def totals(self) -> dict[str, Any]:
        """Return the totals, as in `result.json`. One that the undecided regions could change is absent."""
        return delegate("measurement.lesion:compute_totals_with_review", self)

    def save(
        self,
        out: str | Path,
        *,
        export: Iterable[str] = (),
        explain: bool = False,
        overwrite: bool = False,
        expected: str | None = None,
    ) -> Path:
        """Write the result directory atomically.

        If it is a course's visit or a batch's case, their tables and reports that this outdates are removed.
        `update_course` and `update_tables` write them again.

        Args:
            out: The output directory.
            export: Any of "rtstruct", "seg", "sr" and "seg.nrrd".
            explain: Add figures of the method's steps.
            overwrite: Replace a different earlier result. Files that you changed are kept under other names.
            expected: The directory's revision when it was read. If that has changed, nothing is written.
        """
        options = {"export": export, "explain": explain, "overwrite": overwrite, "expected": expected}
        return delegate("outputs.result_directory:write_result", self, Path(out), **options)

    def _repr_html_(self) -> str:
        return delegate("reports.report:render_notebook_html", self)


def generate_new_requests(existing: Iterable[Request], prompt: Prompt) -> Iterator[Request]:
    """Yield requests for new lesions with `prompt`, with numbers and names unused in `existing`."""
    existing = list(existing)
    names, last_number = (
        {request.name for request in existing},
        max((request.number or 0 for request in existing), default=0),
    )
    for number in itertools.count(last_number + 1):
        if (name := f"lesion {number}") not in names:
            yield Request(name, prompt, number=number)


def _assign_identities(scan: Scan, regions: Sequence[Any]) -> tuple[Any, ...]:
    """Give each of `regions` of `scan` an ID and a number, unless it is the first to hold its own.

    A new ID derives from the scan and the click, so that a rerun gives the same files.
    """
    reserved_ids = {region.request.tracking_id for region in regions}
    free_numbers = itertools.count(max((region.request.number or 0 for region in regions), default=0) + 1)
    seen: set[str | int | None] = {"", None}
    identified = []
    for region in regions:
        request = region.request
        tracking_id, number = request.tracking_id, request.number
        if tracking_id in seen:
            site = request.prompt.at[:1] or region.outline.centre_mm
            candidates = (f"{scan.fingerprint} {site} {attempt}".encode() for attempt in itertools.count())
            digests = (hashlib.sha256(candidate).hexdigest()[:32] for candidate in candidates)
            tracking_id = next(
                digest for digest in digests if digest not in seen and digest not in reserved_ids
            )
        if number in seen:
            number = next(free_numbers)
        seen |= {tracking_id, number}
        if (tracking_id, number) != (request.tracking_id, request.number):
            region = replace(region, request=replace(request, tracking_id=tracking_id, number=number))
        identified.append(region)
    return tuple(identified)
