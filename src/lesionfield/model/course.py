"""A patient's visits, and the status of each lesion at each visit."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path

from lesionfield.errors import Refusal
from lesionfield.model.admission import Operand
from lesionfield.model.grid import Point
from lesionfield.model.inputs import Inputs
from lesionfield.model.lesion import Lesion, Result

BASELINE = "baseline"
MAX_VISITS = 100
SINGLE_SCAN_OPTIONS = {item.name for item in fields(Inputs)} - {
    *("pet_units", "b_values", "adc_units", "register", "use_b", "uptake_min", "weight_kg", "height_cm")
}
"""The options of `read` that `follow` lacks. A visit that needs one is given as a result directory."""


class Status(StrEnum):
    """The status of a lesion at a visit. docs/reference/response.md defines the values."""

    BASELINE = "baseline"
    FOUND = "found"
    CARRIED = "carried"
    NOT_FOUND = "not found"
    OUTSIDE = "outside scan"
    CORRECTED = "corrected"
    NEW = "new"
    REMOVED = "removed"
    PROPOSED = "proposed"


@dataclass(frozen=True)
class Track:
    """What became of one lesion at one later visit.

    The status follows from what the visit holds, beside what the search found there. It is never a memory
    of an edit, so an edit that is undone leaves no trace.

    Attributes:
        status: The search's answer, or what the user made of it.
        site: Where registration puts it, if the visit could be aligned.
        note: Why it was not found, or how it was.
        quiet: Whether its site was searched, and nothing stood out there.
        source: The digests of the outlines that were followed. When one changes, the lesion is sought again.
        outlined: The digest of the outline that the search drew. Any other outline is the user's.
        overruled: The search's own answer, where the user has put another in its place.
        tracking_id: The lesion's ID, which keeps the track with it when it is renamed.
    """

    status: Status
    site: Point | None = None
    note: str = ""
    quiet: bool = False
    source: str = ""
    outlined: str = ""
    overruled: Track | None = None
    tracking_id: str = ""

    @property
    def is_gone(self) -> bool:
        """Whether the search or the user confirmed that the lesion's site is empty."""
        return self.status == Status.REMOVED or (self.status == Status.NOT_FOUND and self.quiet)

    @property
    def searched(self) -> Track | None:
        """The result of the automatic search, if it has run."""
        return self.overruled or (None if self.status in (Status.CORRECTED, Status.NEW) else self)


@dataclass(frozen=True)
class Focus:
    """A region of PET uptake that is not classified as physiological.

    Attributes:
        peak_mm: The position of its maximum.
        baseline_mm: The corresponding baseline position, if the scans could be registered.
        is_new: Whether the baseline had no such uptake there.
        baseline_suv_peak: The baseline's SUVpeak around `baseline_mm`, for a later visit.
        is_marrow: Whether it is part of a diffuse rise along the spine, as in rebounding marrow.
    """

    peak_mm: Point
    volume_ml: float
    suv_max: float
    suv_peak: float
    baseline_mm: Point | None
    is_new: bool
    baseline_suv_peak: float | None = None
    is_marrow: bool = False

    @property
    def position(self) -> str:
        """`peak_mm` in the X,Y,Z syntax of the command line."""
        return ",".join(f"{value:g}" for value in self.peak_mm)


@dataclass(frozen=True)
class Survey:
    """The foci and reference positions of a whole PET, independent of its segmented lesions.

    Attributes:
        basis: A digest of the scans and the liver point. The survey is recomputed when it changes.
        foci: In descending order of uptake.
        liver: The centre of the automatically placed reference, as is `blood_pool`.
    """

    basis: str
    foci: tuple[Focus, ...] = ()
    liver: Point | None = None
    blood_pool: Point | None = None


@dataclass(frozen=True, eq=False)
class Visit:
    """One scan of a course. A lesion has the same ID, number and name at every visit.

    Attributes:
        name: "baseline", "visit-1", and so on.
        result: Its outlines. There may be none.
        folder: Its result directory, once it has one.
        day: Days since the baseline, where both dates are known.
        tracks: By lesion name. The baseline has none.
        liver: The user's point for the middle of PERCIST's liver reference.
        blood_pool: The user's point in the aorta, which tells a complete response from a partial one.
        new_lesions: The user's word on whether the scan shows any.
        normal_uptake: Points in uptake that the user says is no lesion.
        same_patient: Whether the headers, the images or the user show it to be the baseline's patient.
            None until that has been checked.
        survey: For a PET in SUV.
        dormant: Removals of lesions that are no longer followed. They hold again if the lesion comes back.
    """

    name: str
    result: Result = field(repr=False)
    folder: Path | None = None
    day: int | None = None
    tracks: Mapping[str, Track] = field(default_factory=dict)
    liver: Point | None = None
    blood_pool: Point | None = None
    new_lesions: bool | None = None
    normal_uptake: tuple[Point, ...] = ()
    same_patient: bool | None = None
    survey: Survey | None = field(default=None, repr=False)
    dormant: Mapping[str, Track] = field(default_factory=dict, repr=False)

    @property
    def title(self) -> str:
        """The display name, such as "Visit 2, day 11"."""
        name = self.name.replace("-", " ").capitalize()
        return name if self.day is None or self.name == BASELINE else f"{name}, day {self.day}"

    def lesion(self, name: str) -> Lesion | None:
        """Return the lesion called `name`, or None if it is absent or was not detected at this visit."""
        return next((lesion for lesion in self.result.lesions if lesion.name == name and lesion.found), None)

    def status(self, name: str) -> Status | None:
        """Return the status of the lesion called `name`, or None before its first appearance."""
        if track := self.tracks.get(name):
            return track.status
        if self.lesion(name) is None:
            return None
        return Status.BASELINE if self.name == BASELINE else Status.NEW

    def to_operand(self) -> Operand:
        """Describe this visit for the admission check."""
        return Operand.from_result(self.name, self.result)

    def renamed(self, old: str, new: str) -> Visit:
        """Return this visit with the lesion `old` renamed to `new`."""
        return self.rename_lesions({old: new})

    def rename_lesions(self, names: Mapping[str, str]) -> Visit:
        """Return this visit with its lesions and tracks renamed by `names`, from old name to new."""
        result = self.result
        if any(lesion.name in names for lesion in result.lesions):
            lesions = (
                replace(lesion, request=replace(lesion.request, name=names.get(lesion.name, lesion.name)))
                for lesion in result.lesions
            )
            result = replace(result, lesions=tuple(lesions))
        tracks, dormant = (
            {names.get(name, name): track for name, track in group.items()}
            for group in (self.tracks, self.dormant)
        )
        return replace(self, result=result, tracks=tracks, dormant=dormant)


@dataclass(frozen=True, eq=False)
class Course:
    """The baseline and the later visits, in order.

    Attributes:
        organ: Chooses QIBA's limit for a change in ADC.
        repeatability: The user's own coefficients in percent, by measurement. They replace QIBA's limits.
        export: The DICOM objects that each visit's directory gets.
        model: The directory of weights from `adapt` with which `auto` outlines, in place of the baseline's.
    """

    visits: tuple[Visit, ...]
    organ: str = "liver"
    export: tuple[str, ...] = ()
    model: str | None = None
    repeatability: Mapping[str, float] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        """Every lesion's name, in order of first appearance."""
        return tuple(dict.fromkeys(lesion.name for visit in self.visits for lesion in visit.result.found))

    def first_seen(self, name: str) -> tuple[Visit, Lesion]:
        """Return the earliest visit with the lesion `name`, and that lesion: the reference for changes."""
        return next((visit, lesion) for visit in self.visits if (lesion := visit.lesion(name)))

    def renamed(self, old: str, new: str) -> Course:
        """Return the course with lesion `old` renamed to `new` at every visit."""
        if new != old and any(lesion.name == new for visit in self.visits for lesion in visit.result.lesions):
            raise Refusal("name-taken", "The course has a lesion named {name!r} already.", name=new)
        return replace(self, visits=tuple(visit.renamed(old, new) for visit in self.visits))
