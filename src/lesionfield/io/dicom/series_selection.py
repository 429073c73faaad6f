"""Selects the series for each image of a scan, and raises `OpenChoice` if the input is ambiguous."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lesionfield.errors import Message, Refusal
from lesionfield.io.deferred_errors import raise_or_collect
from lesionfield.io.dicom.catalogue import Catalogue, SeriesEntry, build_catalogue, format_keys
from lesionfield.io.dicom.dwi import group_acquisitions, merge_station_groups
from lesionfield.io.dicom.suv import is_attenuation_corrected
from lesionfield.io.dicom.weighting import is_original
from lesionfield.io.inputs import (
    NONE,
    Candidate,
    OpenChoice,
    format_image_file_hint,
    get_named_images,
    is_dicom,
    is_series_key,
)
from lesionfield.io.times import parse_date_and_time
from lesionfield.model import Inputs, Modality
from lesionfield.model.flags import Flag

SeriesGroup = list[SeriesEntry]
"""The series of one image: a single series, or several for an MR scan."""

# The modality that is selected automatically with each one. An ADC map is added to a DWI only if named.
_PARTNERS = {Modality.PET: Modality.CT, Modality.CT: Modality.PET, Modality.ADC: Modality.DWI}
# Precedence of the primary modality, per patient, when no image option is set.
_PRECEDENCE = ((Modality.PET, Modality.DWI), (Modality.CT,), tuple(Modality))
_MIN_SLICES = 5


@dataclass(eq=False)
class SeriesSelection:
    """The DICOM series in the inputs, and those selected for each modality.

    Attributes:
        inputs: The validated user inputs.
        main: The series in `inputs.paths`.
        image_catalogues: The series in each directory that was passed as an image option.
        selected: Filled by `select_series`.
        flags: Flags for input that was ignored.
    """

    inputs: Inputs
    main: Catalogue
    image_catalogues: dict[Modality, Catalogue]
    selected: dict[Modality, SeriesGroup] = field(default_factory=dict)
    flags: list[Message] = field(default_factory=list)

    @classmethod
    def from_inputs(cls, inputs: Inputs) -> SeriesSelection:
        """Read the headers of all DICOM files that `inputs` specifies."""
        image_catalogues, catalogues = {}, {inputs.paths: build_catalogue(inputs.paths)}
        for modality, value in get_named_images(inputs).items():
            if is_dicom(value) and not is_series_key(value, inputs):
                paths = (os.fspath(value),)
                image_catalogues[modality] = catalogues[paths] = catalogues.get(paths) or build_catalogue(
                    paths
                )
        return cls(inputs, catalogues[inputs.paths], image_catalogues)

    def select_series(self) -> None:
        """Fill `selected` with the series that the user named and their partner series."""
        named = get_named_images(self.inputs)
        for modality, value in named.items():
            if modality in self.image_catalogues:
                self.selected[modality] = self._select_from_directory(modality, value)
            elif is_series_key(value, self.inputs):
                self.selected[modality] = self._select_by_keys(modality, value)
        unnamed = [
            candidate
            for candidate in Modality
            if getattr(self.inputs, candidate.key) is None and self.inputs.paths
        ]
        if not named:
            primary = self._select_primary(unnamed)
            self.selected[_get_modality(primary)] = primary
        present = {*named, *self.selected}
        for modality, partner in _PARTNERS.items():
            if modality in present and partner not in present and partner in unnamed:
                self._find_partner(partner, modality)
        self._check_consistency()
        if self.inputs.paths and self.selected.keys() <= self.image_catalogues.keys():
            self.flags.append(Flag.INPUT_UNUSED())

    def _select_primary(self, modalities: Sequence[Modality]) -> SeriesGroup:
        """Select the primary image among `modalities` when no image option is set."""
        groups: list[SeriesGroup] = []
        for tier in _PRECEDENCE:
            covered_patients = {group[0].patient for group in groups}
            tier_groups = (
                group
                for modality in tier
                if modality in modalities
                for group in _find_best_groups(modality, self.main.entries)
            )
            groups += [group for group in tier_groups if group[0].patient not in covered_patients]
        if not groups:
            raise _make_no_series_error(self.main, "The input", "PET, CT or diffusion MRI")
        if len(groups) > 1:
            raise self._make_open_choice(groups)
        return groups[0]

    def _select_from_directory(self, modality: Modality, path: Any) -> SeriesGroup:
        groups = _find_best_groups(modality, self.image_catalogues[modality].entries)
        if not groups:
            raise _make_no_series_error(self.image_catalogues[modality], str(path), modality.name)
        if len(groups) == 1:
            return groups[0]
        # Series keys are relative to `inputs.paths`, so each candidate adds the directory to the paths.
        directories = (getattr(self.inputs, key_modality.key) for key_modality in self.image_catalogues)
        paths = tuple(dict.fromkeys([*self.inputs.paths, *directories]))
        extra_changes: dict[str, Any] = {"paths": paths}
        partner = _PARTNERS.get(modality)
        if partner and not self.inputs.paths and getattr(self.inputs, partner.key) is None:
            extra_changes[partner.key] = NONE
        merged, instance_uids = (
            build_catalogue(paths),
            {entry.files[0].sop_instance for group in groups for entry in group},
        )
        contained = [
            entry
            for entry in merged.entries
            if any(file.sop_instance in instance_uids for file in entry.files)
        ]
        error = replace(self, main=merged)._make_open_choice(_find_best_groups(modality, contained))
        raise OpenChoice(
            error.question,
            [replace(candidate, also={**candidate.also, **extra_changes}) for candidate in error.candidates],
        )

    def _select_by_keys(self, modality: Modality, keys: str) -> SeriesGroup:
        entries = []
        for key in dict.fromkeys(re.split(r"[,+ ]+", keys.strip())):
            matches = [
                entry
                for entry in self.main.entries
                if key in (entry.key, entry.header.get_text("SeriesInstanceUID"))
                or entry.key.startswith((f"{key}.", f"{key}-"))
            ]
            if not matches:
                raise Refusal(
                    "no-such-series",
                    "The input has no series {series}. `lesionfield info` lists its series.",
                    series=key,
                )
            usable = [entry for entry in matches if entry.modality is modality]
            if not usable:
                raise Refusal(
                    "wrong-modality",
                    "Series {series} cannot be the {image}. Name another. It is: {cause}",
                    series=key,
                    image=modality.name,
                    cause=matches[0].problem or matches[0].description,
                )
            if len(usable) > 1:
                raise self._make_open_choice([[entry] for entry in usable])
            entries += usable
        if len(entries) > 1 and not modality.is_mr:
            raise Refusal(
                "several-series",
                "The {image} is one series. Name only one of {series}.",
                image=modality.name,
                series=keys,
            )
        return entries

    def _find_partner(self, modality: Modality, anchor: Modality) -> None:
        """Select the `modality` series for `anchor`: a PET's CT, a CT's PET, or an ADC map's DWI."""
        entries = [entry for entry in self.main.entries if entry.modality is modality]
        same_patient: list[SeriesEntry] = []
        if anchor in self.selected:
            first = self.selected[anchor][0]
            if (
                entries
                and anchor in self.image_catalogues
                and all(entry.patient != first.patient for entry in entries)
            ):
                raise _make_patient_mismatch_error()
            same_patient = [entry for entry in entries if entry.patient == first.patient]
            entries = [entry for entry in same_patient if entry.study == first.study]
            in_frame = [entry for entry in entries if entry.frame_of_reference == first.frame_of_reference]
            entries = in_frame if in_frame or modality.is_mr else entries
        if len(groups := _find_best_groups(modality, entries)) > 1:
            raise self._make_open_choice(groups, partner_of=anchor)
        if groups:
            self.selected[modality] = groups[0]
        elif not modality.is_mr:
            self._require_no_unreadable_series(modality, anchor)
            if same_patient:
                self._handle_other_study(_find_best_groups(modality, same_patient), anchor)

    def _require_no_unreadable_series(self, modality: Modality, anchor: Modality) -> None:
        """Reject a PET/CT whose `modality` series is present but unreadable."""
        patients = {entry.patient for entry in self.selected.get(anchor, self.main.entries)}
        causes = [
            entry.problem
            for entry in self.main.entries
            if entry.unreadable_modality is modality and entry.patient in patients
        ]
        files = [file for file in self.main.unreadable if file.modality == modality.dicom]
        unclassified = [file for file in self.main.unreadable if not file.sop_class]
        causes += [
            file.make_damaged_error().message
            for file in files + unclassified * (len(unclassified) >= _MIN_SLICES)
        ]
        if causes:
            error = Refusal(
                "unreadable-series",
                "The input seems to have a {image}, which cannot be read. {cause} {way_out}",
                image=modality.name,
                cause=causes[0],
                way_out=Message("do-without", f"To do without it, give <{modality.key}=none>."),
            )
            raise_or_collect(error)

    def _handle_other_study(self, groups: list[SeriesGroup], anchor: Modality) -> None:
        if anchor is Modality.PET and anchor not in self.image_catalogues and not self.inputs.register:
            self.flags.append(Flag.CT_OF_OTHER_STUDY(pet=self.selected[anchor][0].key, ct=groups[0][0].key))
            return
        question = Message("different-studies", "The PET and the CT are from different studies.")
        raise OpenChoice(question, self._make_open_choice(groups, partner_of=anchor).candidates)

    def _check_consistency(self) -> None:
        entries = [entry for group in self.selected.values() for entry in group]
        is_one_study = len({entry.study for entry in entries}) <= 1
        identifiers = zip(
            *((entry.patient or "unknown", *entry.demographics) for entry in entries), strict=True
        )
        if not is_one_study and any(len(set(filter(None, values))) > 1 for values in identifiers):
            raise _make_patient_mismatch_error()
        if not entries or _has_common_frame(entries):
            return
        if any(modality.is_mr for modality in self.selected):
            raise Refusal(
                "different-frames",
                "The MR series {series} are in different frames of reference. Name those of one scan.",
                series=format_keys(entries),
            )
        if not self.inputs.register:
            (ct,), pet = self.selected[Modality.CT], self._pin_selection(Modality.PET)
            aligned = Candidate(
                "ct",
                self.inputs.ct or ct.key,
                f"Align the PET to the {ct.description}",
                pet | {"register": True},
            )
            raise OpenChoice(
                Message("different-frames", "The PET and the CT are in different frames of reference."),
                [aligned, Candidate("ct", NONE, "Use the PET alone", pet)],
            )

    def _pin_selection(self, modality: Modality) -> dict[str, Any]:
        """Return the option that fixes the automatically selected `modality` while its partner is chosen."""
        is_automatic = modality in self.selected and getattr(self.inputs, modality.key) is None
        return {modality.key: _join_keys(self.selected[modality])} if is_automatic else {}

    def _make_open_choice(
        self, groups: Sequence[SeriesGroup], partner_of: Modality | None = None
    ) -> OpenChoice:
        """Make the `OpenChoice` among `groups`. A partner that may be unrelated can also be excluded."""
        last = max(self.main.entries, key=lambda entry: entry.study_number)
        pinned = self._pin_selection(partner_of) if partner_of else {}
        anchor_entries = self.selected.get(partner_of, []) if partner_of else []
        candidates, is_separate = [], False
        for entries in groups:
            first, description = entries[0], _describe_group(entries)
            if last.study_number > 1:
                start = parse_date_and_time(first.header.get_text("StudyDate"), "0000")
                description += f", study {first.study_number}" + (
                    f" of {start.day}" if start and start.day else ""
                )
            if last.patient_number > 1:
                description += f", patient {first.patient_number}"
            extra_changes = dict(pinned)
            is_separate |= any(entry.study != first.study for entry in anchor_entries)
            if anchor_entries and not _has_common_frame([*anchor_entries, first]):
                description, extra_changes["register"], is_separate = (
                    f"{description}, in another frame of reference",
                    True,
                    True,
                )
            description += ", cannot be read" * any(entry.problem for entry in entries)
            candidates.append(
                Candidate(_get_modality(entries).key, _join_keys(entries), description, extra_changes)
            )
        if partner_of and (is_separate or partner_of.is_mr):
            candidates.append(Candidate(candidates[0].role, NONE, f"Use the {partner_of.name} alone", pinned))
        patients = len({entries[0].patient for entries in groups})
        question = Message(
            "open-choice",
            "{count} series" + " of {patients} patients" * (patients > 1) + " could be the {images}.",
            count=len(groups),
            patients=patients,
            images=" or ".join(dict.fromkeys(_get_modality(entries).name for entries in groups)),
        )
        return OpenChoice(question, candidates)


def _find_best_groups(modality: Modality, entries: Sequence[SeriesEntry]) -> list[SeriesGroup]:
    """Return the best-ranked groups of `entries` for `modality` in each study."""
    entries = [entry for entry in entries if entry.modality is modality]
    if modality is Modality.DWI:
        return group_acquisitions(entries)
    best: dict[tuple[str, str], tuple[bool, ...]] = {}
    for entry in entries:
        best[entry.study] = min(_rank_entry(entry), best.get(entry.study, _rank_entry(entry)))
    groups = [[entry] for entry in entries if _rank_entry(entry) == best[entry.study]]
    return merge_station_groups(groups) if modality.is_mr else groups


def _rank_entry(entry: SeriesEntry) -> tuple[bool, ...]:
    """Return a sort key; lower is better. An unreadable `entry` ranks first, so none silently replaces it."""
    is_uncorrected = entry.modality is Modality.PET and not is_attenuation_corrected(entry.header)
    if not entry.slices:
        return is_uncorrected, False, False, False, False
    first = entry.slices[0]
    is_axial = abs(first.orientation[2]) + abs(first.orientation[5]) < 0.7
    is_derived_ct = entry.modality is Modality.CT and not is_original(first)
    return is_uncorrected, entry.is_capture, len(entry.slices) < _MIN_SLICES, not is_axial, is_derived_ct


def _get_modality(entries: SeriesGroup) -> Modality:
    assert entries[0].modality is not None
    return entries[0].modality


def _describe_group(entries: SeriesGroup) -> str:
    if len(entries) == 1:
        return entries[0].description
    slices, b_values = (
        [slice_ for e in entries for slice_ in e.slices],
        [b for e in entries for b in e.b_values],
    )
    return replace(entries[0], slices=slices, b_values=b_values, part=f"{len(entries)} series").description


def _join_keys(entries: SeriesGroup) -> str:
    return ",".join(entry.key for entry in entries)


def _has_common_frame(entries: Sequence[SeriesEntry]) -> bool:
    frames = {entry.frame_of_reference for entry in entries}
    return len(frames) == 1 and (frames != {""} or len({entry.study for entry in entries}) == 1)


def _make_no_series_error(catalogue: Catalogue, path: str, expected: str) -> Refusal:
    if catalogue.unreadable:
        return catalogue.unreadable[0].make_damaged_error()
    if not catalogue.entries:
        return Refusal(
            "no-dicom", "{path} has no DICOM files. {way_out}", path=path, way_out=format_image_file_hint()
        )
    available = "; ".join(
        f"{entry.description} ({entry.problem.rstrip('.') or 'not of that kind'})"
        for entry in catalogue.entries[:3]
    )
    return Refusal(
        "no-usable-series",
        "{path} has no usable {wanted}, only: {held}. Export the acquired series.",
        path=path,
        wanted=expected,
        held=available + "; and more" * (len(catalogue.entries) > 3),
    )


def _make_patient_mismatch_error() -> Refusal:
    return Refusal(
        "different-patients",
        "The series are of different patients, by ID, name or birth date. Give the images of one patient.",
    )
