"""Reads a planning CT and, for a 4-D CT, its respiratory phases."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io.dicom.catalogue import SeriesEntry
from lesionfield.io.dicom.series_selection import SeriesSelection
from lesionfield.io.formats import get_image_suffix
from lesionfield.io.inputs import NONE, OpenChoice, is_none, validate_inputs
from lesionfield.io.scans import assemble_scan, read_scan
from lesionfield.model import Inputs, Modality, Scan
from lesionfield.model.flags import Flag

_PERCENT = re.compile(r"(?<![\d.-])(\d+(?:\.\d+)?) ?%(?: ?(In|Ex)(?:hal|[sp]|(?![a-z])))?", re.IGNORECASE)
_AVERAGE = re.compile(r"(?<![a-z])(ave?(rage)?|avg|aip|mean)(?![a-z])", re.IGNORECASE)
_PROJECTION = re.compile(r"(?<![a-z])(t?-?m(ax|in)?-?ip|max(imum)?|min(imum)?)(?![a-z])", re.IGNORECASE)
_CARDIAC = re.compile(r"cardi|diast|syst|coronar|(?<![a-z])(ecg|ekg|ccta|r-r)(?![a-z])", re.IGNORECASE)
# Reconstruction settings that are given as a percentage, before or after their name.
_SETTING = r"(?:asir(?:-?v)?|idose|safire|admire|aidr|imr|dlir|iter[a-z]*|ir|dose|blend[a-z]*|mix[a-z]*)"
_SETTING_PERCENT = re.compile(
    rf"(?<![a-z]){_SETTING}[\W_]*[\d.]+ ?%|[\d.]+ ?%[ _]?{_SETTING}(?![a-z]|-v|[\W_]*[\d.]+ ?%)",
    re.IGNORECASE,
)
_MIN_PHASE_COUNT = 4  # two or three unlabelled volumes in a series are more likely contrast phases
_MAX_PHASE_GAP_PERCENT = 30
_MIN_AMPLITUDE_RANGE_PERCENT = 75


class PlanningScan(NamedTuple):
    """The scan on which structures are defined.

    Attributes:
        scan: The planning CT.
        phases: The respiratory phases in its frame of reference, in order. `scan` may be one of them.
        is_composite: Whether `scan` is described as an average or an intensity projection of phases.
        phase_flags: Reasons to review an ITV from `phases`.
    """

    scan: Scan
    phases: Sequence[Scan] = ()
    is_composite: bool = False
    phase_flags: tuple[Message, ...] = ()


def read_planning_ct(
    path: str | os.PathLike[str], series: str | None, phases: str | None, preferred_uids: Collection[str] = ()
) -> PlanningScan:
    """Read the planning CT and its respiratory phases.

    Args:
        path: A DICOM directory, zip or file, or an image file such as NIfTI.
        series: The CT's series number. By default the only CT, or a 4-D CT's average or else its first phase.
        phases: Comma-separated series numbers, or "none". By default the phases are detected.
        preferred_uids: Series UIDs that take precedence, such as those that a structure set references.
    """
    if get_image_suffix(path):
        if series is not None or not (phases is None or is_none(phases)):
            template = "{path} is an image file, which has no series. Omit <series> and <phases>."
            raise Refusal("no-such-series", template, path=os.fspath(path))
        return PlanningScan(read_scan(Inputs(ct=os.fspath(path))))
    selection = SeriesSelection.from_inputs(validate_inputs(Inputs((os.fspath(path),))))
    entries = [entry for entry in selection.main.entries if entry.modality is Modality.CT]
    if not entries:
        raise Refusal(
            "no-planning-ct",
            "{path} contains no DICOM CT. Give the planning CT's DICOM directory or image file.",
            path=os.fspath(path),
        )

    def read_entry(entry: SeriesEntry | None) -> Scan:
        image_keys = {modality.key: NONE for modality in Modality} | {"ct": entry and entry.key}
        inputs = replace(selection.inputs, **image_keys)  # type: ignore[arg-type]
        return assemble_scan(inputs, SeriesSelection(inputs, selection.main, {}))

    if phases is None:
        phase_sets = _find_phase_sets(entries)
    elif is_none(phases):
        phase_sets = []
    else:
        matches = (_find_series_by_key(entries, key) for key in re.split("[, ]+", phases.strip()))
        phase_sets = [list(dict.fromkeys(entry for match in matches for entry in match))]
    phase_entries = [entry for phase_set in phase_sets for entry in phase_set]
    others = [
        entry for entry in entries if entry not in phase_entries and not _PROJECTION.search(entry.title)
    ]
    preferred = [entry for entry in entries if entry.header.get_text("SeriesInstanceUID") in preferred_uids]
    if series is not None:
        selected = _find_series_by_key(entries, str(series))[0]
    elif preferred:
        selected = preferred[0]
    elif not phase_sets:
        try:
            return PlanningScan(read_entry(None))
        except OpenChoice:
            raise _make_ambiguous_ct_error(entries) from None
    elif len(phase_sets) == 1 and len(others) <= 1 and all(_AVERAGE.search(entry.title) for entry in others):
        selected = [*others, *phase_entries][0]
    else:
        raise _make_ambiguous_ct_error(entries)

    matching_sets = [phase_set for phase_set in phase_sets if selected in phase_set] or [
        phase_set
        for phase_set in phase_sets
        if all(entry.frame_of_reference == selected.frame_of_reference for entry in phase_set)
    ]
    frame_uids = {entry.frame_of_reference for phase_set in matching_sets for entry in phase_set}
    if len(matching_sets) > 1 or len(frame_uids) > 1 or (phases and phase_sets and not matching_sets):
        raise Refusal(
            "which-phases",
            "The phases must be those of one 4-D CT, in the planning CT's frame of reference. "
            "Give their series numbers with <phases>, or <phases=none>.",
        )
    phase_set = matching_sets[0] if matching_sets else []
    flags = _check_phase_coverage(phase_set, is_explicit=phases is not None) if phase_set else ()
    scans = {entry: read_entry(entry) for entry in dict.fromkeys([selected, *phase_set])}
    return PlanningScan(
        scans[selected], [scans[entry] for entry in phase_set], _is_composite(selected), flags
    )


def _is_composite(entry: SeriesEntry) -> bool:
    """Return whether `entry` is an average or a projection. "Max inspiration" is a breath-hold CT."""
    title = re.sub(r"(?i)m(ax|in)(imum)?[\W_]*(in[hs]|ex[hp])", "", entry.title)
    return bool(_AVERAGE.search(title) or _PROJECTION.search(title))


def _parse_phase_label(entry: SeriesEntry) -> tuple[float, str] | None:
    """Return the respiratory percentage of `entry`, with "in" or "ex" for a Siemens amplitude."""
    match = _PERCENT.search(_SETTING_PERCENT.sub("", entry.part or entry.title))
    return (float(match[1]), (match[2] or "").lower()) if match and float(match[1]) <= 100 else None


def _find_phase_sets(entries: Sequence[SeriesEntry]) -> list[list[SeriesEntry]]:
    """Group `entries` into 4-D CTs: volumes of one series, or series whose titles differ in a percentage."""

    def get_group_key(entry: SeriesEntry) -> tuple[str, ...]:
        if entry.part:
            return entry.frame_of_reference, entry.header.get_text("SeriesInstanceUID")
        title = re.sub(r"\d+", "", _PERCENT.sub("", _SETTING_PERCENT.sub("", entry.title)))
        return entry.frame_of_reference, title, *_SETTING_PERCENT.findall(entry.title)

    def get_cycle_position(entry: SeriesEntry) -> float:
        percent, direction = _parse_phase_label(entry) or (0, "")
        return 200.5 - percent if direction == "ex" else percent

    candidates = [
        entry
        for entry in entries
        if (entry.part or _parse_phase_label(entry))
        and not (_is_composite(entry) or _CARDIAC.search(f"{entry.title} {entry.part}"))
    ]
    phase_sets = []
    for _, group in groupby(sorted(candidates, key=get_group_key), get_group_key):
        members = list(group)
        labels = list(map(_parse_phase_label, members))
        if None not in labels and len(set(labels)) > 1:
            phase_sets.append(sorted(members, key=get_cycle_position))
        elif members[0].part and len(members) >= _MIN_PHASE_COUNT:
            phase_sets.append(members)
    return phase_sets


def _check_phase_coverage(phase_set: Sequence[SeriesEntry], *, is_explicit: bool) -> tuple[Message, ...]:
    """Return a flag if `phase_set` lacks part of the respiratory cycle.

    Raises:
        Refusal: It lacks much of the cycle, and the user did not select these phases (`is_explicit`).
    """
    labels = [label for entry in phase_set if (label := _parse_phase_label(entry))]
    percentages = np.array([percent for percent, _ in labels])
    is_sparse, has_gap = len(phase_set) < _MIN_PHASE_COUNT, False
    if any(direction for _, direction in labels):
        is_sparse |= bool(np.ptp(percentages) < _MIN_AMPLITUDE_RANGE_PERCENT)
    elif len(labels) == len(phase_set):
        positions = np.unique(percentages % 100)
        gaps = np.diff(positions, append=positions[0] + 100)
        is_sparse |= bool(gaps.max() > _MAX_PHASE_GAP_PERCENT)
        has_gap = bool(gaps.max() > 1.6 * gaps.min())
    if is_sparse and not is_explicit:
        raise Refusal(
            "incomplete-phases",
            "These phases cover only part of the respiratory cycle, so an ITV would be too small: {choices}. "
            "Export all phases. Or give <phases=none> for no ITV. To use only these, list them in <phases>.",
            choices=_format_series_list(phase_set),
        )
    return (Flag.PARTIAL_CYCLE(count=len(phase_set)),) if is_sparse or has_gap else ()


def _find_series_by_key(entries: Sequence[SeriesEntry], key: str) -> list[SeriesEntry]:
    if matches := [entry for entry in entries if key in (entry.key, entry.key.partition(".")[0])]:
        return matches
    template = "The planning CT has no series {key}. It has: {choices}."
    raise Refusal("no-such-series", template, key=key, choices=_format_series_list(entries))


def _make_ambiguous_ct_error(entries: Sequence[SeriesEntry]) -> Refusal:
    template = "There are several CTs: {choices}. Give the planning CT's number with <series>."
    return Refusal("which-planning-ct", template, choices=_format_series_list(entries))


def _format_series_list(entries: Sequence[SeriesEntry]) -> str:
    return "; ".join(f"{entry.key}: {entry.description}" for entry in entries[:40])
