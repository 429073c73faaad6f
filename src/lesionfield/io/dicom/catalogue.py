"""Catalogue of the series in the input, with the modality of each or the reason that it is unusable."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from lesionfield.errors import Refusal
from lesionfield.io.dicom import stations, weighting
from lesionfield.io.dicom.file import DicomFile, HeaderReader
from lesionfield.io.dicom.header import Header
from lesionfield.io.dicom.slices import Slice, extract_slices
from lesionfield.io.dicom.sources import FileFinder
from lesionfield.io.dicom.stacks import group_parallel_slices, split_phases
from lesionfield.io.dicom.suv import is_attenuation_corrected
from lesionfield.io.diffusion import group_shells
from lesionfield.model import Modality

_BY_DICOM_NAME = {
    modality.dicom: modality for modality in reversed(Modality)
}  # an MR series is tried as a DWI
_SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
_DICOMDIR = "1.2.840.10008.1.3.10"
_NON_VOLUMETRIC_TYPE = re.compile(r"LOCALIZER|SCOUT|TOPOGRAM|SCREEN ?S|DOSE|.*\bMIP\b|(RE)?PROJECTION|VRT")


@dataclass(eq=False)
class SeriesEntry:
    """A series, or one of several volumes in a series.

    Attributes:
        files: All files of the series, without duplicates.
        modality: The modality that it can be read as, or None.
        slices: In ascending position, except in a DWI and in multi-station series.
        b_values: The b-value of each slice of a DWI.
        part: The label of this volume, if the series has several.
        problem: Why it has no modality, or why it cannot be read.
        unreadable_modality: The modality that it would have if it were intact.
        key: The identifier by which the user selects it.
        patient_number: The 1-based index of its patient in the input; likewise `study_number`.
    """

    files: list[DicomFile]
    modality: Modality | None = None
    slices: list[Slice] = field(default_factory=list)
    b_values: list[float] = field(default_factory=list)
    part: str = ""
    problem: str = ""
    unreadable_modality: Modality | None = None
    key: str = ""
    patient_number: int = 1
    study_number: int = 1

    @property
    def header(self) -> Header:
        return self.slices[0].header if self.slices else self.files[0].header

    @property
    def patient(self) -> str:
        return get_patient_key(self.files[0].header)

    @property
    def study(self) -> tuple[str, str]:
        return self.patient, self.files[0].header.get_text("StudyInstanceUID")

    @property
    def is_capture(self) -> bool:
        """Whether it is stored as secondary captures, as screenshots and some converted scans are."""
        return self.files[0].sop_class.startswith(_SECONDARY_CAPTURE)

    @property
    def demographics(self) -> tuple[str, str]:
        """The family name and birth date, which may distinguish patients with the same ID."""
        header = self.files[0].header
        family = header.get_free_text("PatientName").upper().split("^")[0]
        return re.sub(r"[\W_]", "", family), header.get_text("PatientBirthDate")

    @property
    def frame_of_reference(self) -> str:
        return self.files[0].header.get_text("FrameOfReferenceUID")

    @property
    def echo_ms(self) -> int:
        """The echo time, or 0."""
        return round(self.header.get_number("EchoTime") or self.header.get_number("EffectiveEchoTime") or 0)

    @cached_property
    def shells(self) -> list[float]:
        """The distinct b-values."""
        return list(group_shells(sorted(set(self.b_values))))

    @property
    def title(self) -> str:
        """The series description, with the patient's name, ID and birth date redacted."""
        header = self.files[0].header
        title, name = header.get_free_text("SeriesDescription"), header.get_free_text("PatientName")
        identifiers = [
            header.get_text("PatientID"),
            header.get_text("PatientBirthDate"),
            *re.split(r"[\^=, ]", name),
        ]
        for identifier in identifiers:
            if len(identifier) > 2:
                title = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(identifier)}(?![a-z0-9])", "…", title)
        return title

    @property
    def description(self) -> str:
        """A one-line summary for display."""
        modality_code = self.header.get_free_text("Modality")
        kind = "ADC map" if self.modality is Modality.ADC else {"PT": "PET"}.get(modality_code, modality_code)
        parts = [f'{kind} "{title}"' if (title := self.title) else kind, self.part]
        if self.slices:
            parts.append(f"{len(self.slices)} slices")
        if self.b_values:
            parts.append("b = " + " ".join(f"{b:g}" for b in self.shells))
        if self.modality is Modality.PET and not is_attenuation_corrected(self.header):
            parts.append("not attenuation-corrected")
        return ", ".join(filter(None, parts))


@dataclass(frozen=True, eq=False)
class Catalogue:
    """The series in some paths.

    Attributes:
        entries: Sorted by patient, study and series number.
        unreadable: DICOM files too damaged to be assigned to a series.
        other_files: The number of non-DICOM files.
    """

    entries: list[SeriesEntry]
    unreadable: list[DicomFile]
    other_files: int = 0


def get_patient_key(header: Header) -> str:
    """Return the patient ID in `header`, or the name if there is no ID."""
    return header.get_text("PatientID") or header.get_text("PatientName").upper().rstrip("^")


def build_catalogue(paths: Iterable[str]) -> Catalogue:
    """Read the header of every file at or under `paths`, and group the files into series."""
    reader, sources = HeaderReader(), FileFinder().find_files(paths)
    with warnings.catch_warnings(action="ignore"):  # pydicom warns about every non-conformant value
        files = [file for file in map(reader.read, sources) if file is not None]
        series, unreadable = _group_by_series(files)
        entries = [_build_entries(members) for members in series]
    _assign_keys(entries)
    return Catalogue([entry for parts in entries for entry in parts], unreadable, len(sources) - len(files))


def _group_by_series(files: list[DicomFile]) -> tuple[list[list[DicomFile]], list[DicomFile]]:
    series: dict[tuple[str, ...], dict[tuple[str, ...], DicomFile]] = defaultdict(dict)
    assignable: list[DicomFile] = []
    unassignable: list[DicomFile] = []
    for file in files:
        is_assignable = not file.is_truncated or file.header.get_text("ImagePositionPatient")
        (assignable if is_assignable else unassignable).append(file)
    for file in assignable:
        header = file.header
        if file.sop_class == _DICOMDIR:
            continue
        uids = (
            header.get_text("StudyInstanceUID"),
            header.get_text("SeriesInstanceUID") or header.get_text("SeriesNumber"),
        )
        members = series[get_patient_key(header), *uids, header.get_text("Modality")]
        # Some anonymisers give every file one UID, so a duplicate must also be the same slice.
        instance_key = (
            file.sop_instance,
            header.get_text("ImagePositionPatient"),
            header.get_text("InstanceNumber"),
        )
        if instance_key not in members or not members[instance_key].is_complete():
            members[instance_key] = file
    known_uids = {file.sop_instance for file in assignable} if unassignable else set()
    ordered = sorted((list(members.values()) for members in series.values()), key=_get_sort_key)
    return ordered, [file for file in unassignable if file.sop_instance not in known_uids]


def _get_sort_key(files: list[DicomFile]) -> tuple[str, str, str, float, str]:
    header = files[0].header
    study = header.get_text("StudyDate"), header.get_text("StudyInstanceUID")
    return (
        get_patient_key(header),
        *study,
        header.get_number("SeriesNumber") or 0,
        header.get_text("SeriesInstanceUID"),
    )


def _build_entries(files: list[DicomFile]) -> list[SeriesEntry]:
    modality, base_entry = _BY_DICOM_NAME.get(files[0].modality), SeriesEntry(files)
    images = [file for file in files if file.pixels or file.is_truncated]
    if modality is None or not images:
        return [replace(base_entry, problem="Not a PET, CT or diffusion image.")]
    images = [file for file in images if not _is_non_volumetric(file.header)]
    if not images:
        return [replace(base_entry, problem="A scout, screenshot or projection.")]
    unreadable_modality = None if base_entry.is_capture else modality
    try:
        if truncated := next((file for file in images if file.is_truncated), None):
            raise truncated.make_damaged_error()
        slices = [slice_ for file in images for slice_ in extract_slices(file)]
    except Refusal as refusal:
        is_relevant = not modality.is_mr or any(map(weighting.may_be_diffusion, images))
        return [SeriesEntry(files, unreadable_modality if is_relevant else None, problem=refusal.message)]
    positioned = [slice_ for slice_ in slices if slice_.has_geometry]
    if not positioned:
        return [
            replace(
                base_entry,
                problem="Its slices have no position or orientation.",
                unreadable_modality=unreadable_modality,
            )
        ]
    split_volumes = _split_mr_volumes if modality.is_mr else _split_volumes
    entries = [
        entry
        for members in group_parallel_slices(positioned)
        for entry in split_volumes(SeriesEntry(files, modality), members)
    ]
    if len(positioned) < len(slices) and unreadable_modality:
        damaged = (
            next(slice_ for slice_ in slices if not slice_.has_geometry).file.make_damaged_error().message
        )
        return [replace(entry, problem=damaged) if entry.modality else entry for entry in entries]
    return entries


def _is_non_volumetric(header: Header) -> bool:
    kinds = header.get_codes("ImageType")[2:] + header.get_codes("SeriesType")[1:]
    return (
        any(map(_NON_VOLUMETRIC_TYPE.match, kinds))
        or header.get_text("PhotometricInterpretation").startswith(("RGB", "YBR", "PALETTE"))
        or header.get_text("Units") == "1CM"  # an attenuation map
    )


def _split_mr_volumes(entry: SeriesEntry, slices: list[Slice]) -> list[SeriesEntry]:
    """Split the `slices` of an MR series into DWI and ADC entries. Philips may store both in one series."""
    weighted_slices = weighting.select_weighted_slices(slices)
    is_dwi = len(group_shells([b for b, _ in weighted_slices])) > 1  # regardless of the series description
    acquired = {slice_ for _, slice_ in weighted_slices} if is_dwi else set()
    maps = [slice_ for slice_ in slices if slice_ not in acquired and weighting.is_adc(slice_)]
    if len(maps) == len(slices):
        weighted_slices = []
    entries = (
        [
            replace(
                entry,
                slices=[slice_ for _, slice_ in weighted_slices],
                b_values=[b for b, _ in weighted_slices],
            )
        ]
        if weighted_slices
        else []
    )
    if maps:
        adc = replace(entry, modality=Modality.ADC, slices=maps)
        entries += (
            [adc] if len(stations.split_stations(maps, lambda _: None)) > 1 else _split_volumes(adc, maps)
        )
    is_computed = not entries and any(map(weighting.is_computed, slices))
    problem = "Computed by the scanner, not acquired." if is_computed else "An MR image without b-values."
    return entries or [replace(entry, modality=None, slices=slices, problem=problem)]


def _split_volumes(entry: SeriesEntry, slices: list[Slice]) -> list[SeriesEntry]:
    try:
        volumes = split_phases(slices)
    except Refusal as refusal:
        return [replace(entry, slices=slices, problem=refusal.message)]
    if volumes is None:
        problem = (
            "It has different slices at the same position, and no attribute distinguishes them. "
            "Export one of each."
        )
        return [replace(entry, slices=slices, problem=problem)]
    # A PET/CT may contain single CT slices for bolus tracking. A single PET slice is an incomplete series.
    unreadable_modality = entry.modality if entry.modality is Modality.PET and not entry.is_capture else None
    return [
        replace(entry, slices=members, part=part)
        if len(members) > 1
        else replace(
            entry,
            modality=None,
            slices=members,
            problem="A single slice.",
            unreadable_modality=unreadable_modality,
        )
        for part, members in volumes.items()
    ]


def _assign_keys(series: list[list[SeriesEntry]]) -> None:
    """Assign each entry in `series` a key: the series number, plus -n if not unique, plus .n for a part."""
    numbers = [f"{int(parts[0].files[0].header.get_number('SeriesNumber') or 0)}" for parts in series]
    is_usable = [any(entry.modality for entry in parts) for parts in series]
    usable_counts, seen = (
        Counter(number for number, has_modality in zip(numbers, is_usable, strict=True) if has_modality),
        Counter[str](),
    )
    total_counts = Counter(numbers)
    patients: dict[str, int] = {}
    studies: dict[tuple[str, str], int] = {}
    for number, has_modality, parts in zip(numbers, is_usable, series, strict=True):
        seen[number] += 1
        key = (
            number
            if (usable_counts if has_modality else total_counts)[number] == 1
            else f"{number}-{seen[number]}"
        )
        for entry in parts:
            siblings = [
                part for part in parts if (part.modality is Modality.ADC) == (entry.modality is Modality.ADC)
            ]
            entry.key = key if len(siblings) == 1 else f"{key}.{siblings.index(entry) + 1}"
            entry.patient_number = patients.setdefault(entry.patient, len(patients) + 1)
            entry.study_number = studies.setdefault(entry.study, len(studies) + 1)


def format_keys(entries: Iterable[SeriesEntry]) -> str:
    """Return the keys of `entries`, by which the user selects them, as a list for a message."""
    return ", ".join(entry.key for entry in entries)
