"""Patient and injection parameters of a PET, and the decay interval up to its reference time."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from functools import cached_property

import numpy as np

from lesionfield.errors import Message, Refusal
from lesionfield.io.body import is_plausible_bmi
from lesionfield.io.dicom import tags
from lesionfield.io.dicom.header import EMPTY, Header, Key
from lesionfield.io.times import (
    DAY_S,
    Timestamp,
    parse_date_and_time,
    parse_dicom_time,
    parse_user_time,
    parse_utc_offset_s,
)
from lesionfield.model import Inputs
from lesionfield.model.flags import Flag

_HOUR_S = 3600.0
_LONG_LIVED_S = 11.5 * _HOUR_S  # such nuclides are imaged days later, so the time of day is insufficient
_LATE_IMAGING_S = 4 * DAY_S  # copper-64 is imaged until the third day, after over five half-lives
_MAX_SCAN_DURATION_S = 4 * _HOUR_S
_ROUNDING_S = 1.0
_CLOCK_TOLERANCE_S = 60.0  # times this close change an SUV of ¹⁸F by 0.6%
_HALF_LIFE_TOLERANCE = 0.03
_ZONE_STEP_S = 900  # UTC offsets are multiples of it

# The half-life in seconds, the element's name as a pattern, and the codes of DICOM's context group 4020.
_NUCLIDES = {
    "F-18": (6586.2, "fluor(?:ine|ide)?", "77004003", "C-111A1"),
    "C-11": (1222.0, "carbon", "40565003", "C-105A1"),
    "N-13": (597.9, "nitrogen", "21576001", "C-107A1"),
    "O-15": (122.2, "oxygen", "129504001", "C-B1038"),
    "Ga-68": (4062.6, "gallium", "35337001", "C-131A3"),
    "Rb-82": (75.5, "rubidium", "79197006", "C-159A2"),
    "Cu-64": (45_721.0, "copper", "3932008", "C-127A2"),
    "Zr-89": (282_276.0, "zirconium", "63360001", "C-168A4"),
    "Y-90": (230_580.0, "yttrium", "14691008", "C-162A7"),
    "I-124": (360_806.0, "iodine", "40937006", "C-114A5"),
}
_FDG = re.compile(r"(?i)(?<![a-z])fdg|fl(uoro|u)deoxyglucose")
_OPTION_LABELS = {
    "weight_kg": "patient's weight",
    "height_cm": "patient's height",
    "sex": "patient's sex",
    "dose_mbq": "injected dose",
    "half_life_s": "half-life",
    "injection_time": "time of injection",
}


class SuvUnavailable(Refusal):
    """SUV cannot be computed. The message gives the cause and remedy, and completes `Flag.NO_SUV`."""


class Injection:
    """Patient and injection parameters. A missing, implausible or inconsistent one raises `SuvUnavailable`.

    Attributes:
        headers: The header of every slice.
        inputs: User overrides, which take precedence over the headers.
    """

    def __init__(self, headers: Sequence[Header], inputs: Inputs) -> None:
        self.headers, self.inputs = headers, inputs

    @cached_property
    def radiopharmaceuticals(self) -> list[Header]:
        """The distinct items of the Radiopharmaceutical Information Sequence."""
        distinct = {id(header.elements.get(0x00540016)): header for header in self.headers}
        return [
            item
            for header in distinct.values()
            for item in header.get_items("RadiopharmaceuticalInformationSequence")
        ]

    def get_weight_kg(self) -> float:
        if self.inputs.weight_kg:
            return self.inputs.weight_kg
        weight = _require_unique((h.get_number("PatientWeight") for h in self.headers), "weight_kg")
        return _require_in_range(weight / 1000 if weight >= 1000 else weight, 0.005, 500, "weight_kg")

    def get_height_cm(self) -> float:
        if self.inputs.height_cm:
            return self.inputs.height_cm
        height = _require_unique((h.get_number("PatientSize") for h in self.headers), "height_cm")
        return _require_in_range(height * 100 if height <= 3 else height, 30, 260, "height_cm")

    def get_sex(self) -> str:
        values = (header.get_text("PatientSex").upper() for header in self.headers)
        return self.inputs.sex or _require_unique((s for s in values if s in ("M", "F", "O")), "sex")

    def get_dose_bq(self) -> float:
        if self.inputs.dose_mbq:
            return self.inputs.dose_mbq * 1e6
        dose = _require_unique(
            (item.get_number("RadionuclideTotalDose") for item in self.radiopharmaceuticals), "dose_mbq"
        )
        return _require_in_range(dose * 1e6 if dose < 1e4 else dose, 1e6, 1e10, "dose_mbq")

    def get_half_life_s(self) -> float:
        if self.inputs.half_life_s:
            return self.inputs.half_life_s
        half_life_s = _require_unique(
            (item.get_number("RadionuclideHalfLife") for item in self.radiopharmaceuticals), "half_life_s"
        )
        return _require_in_range(half_life_s, 10, 1e9, "half_life_s")

    def get_injection_times(self) -> list[Timestamp]:
        """Return the injection time, followed by any conflicting start time in the headers."""
        if self.inputs.injection_time:
            return [parse_user_time(self.inputs.injection_time)]
        zone_s = _find_zone_s(self.headers[0])
        datetimes = [
            parse_dicom_time(item.get_text("RadiopharmaceuticalStartDateTime"), zone_s)
            for item in self.radiopharmaceuticals
        ]
        times = [
            parse_dicom_time(item.get_text("RadiopharmaceuticalStartTime"), zone_s)
            for item in self.radiopharmaceuticals
        ]
        first = _require_unique(datetimes if any(datetimes) else times, "injection_time")
        return [first, *{other for other in times if other and abs(other.subtract_time_of_day(first)) >= 60}]

    def get_nuclide(self) -> str | None:
        """Return the coded radionuclide, else the one that the tracer name implies, else None."""
        item = next(iter(self.radiopharmaceuticals), EMPTY)
        coded, tracer = item.get_item("RadionuclideCodeSequence"), self.get_tracer() or ""
        text = coded.get_free_text("CodeMeaning") or tracer
        for name, (_, element, *codes) in _NUCLIDES.items():
            symbol, mass = name.split("-")
            either = f"(?:{element}|{symbol})"
            pattern = rf"(?i)(?<![a-z0-9])({mass}\W*{either}(?![a-z])|{either}\W*{mass}(?!\d))"
            if coded.get_text("CodeValue") in codes or re.search(pattern, text):
                return name
        return "F-18" if _FDG.search(text) else None

    def require_consistent(self) -> None:
        """Raise `SuvUnavailable` if the headers are contradictory and `inputs` does not override them."""
        weight_kg, height_cm = get_or_none(self.get_weight_kg), get_or_none(self.get_height_cm)
        if not (self.inputs.weight_kg or is_plausible_bmi(weight_kg, height_cm)):
            raise SuvUnavailable(
                "weight-against-height",
                "the patient cannot weigh {weight_kg:g} kg at {height_cm:g} cm. "
                "Give the right weight with <weight_kg>, or the right height with <height_cm>.",
                weight_kg=weight_kg,
                height_cm=height_cm,
            )
        nuclide, half_life_s = self.get_nuclide(), get_or_none(self.get_half_life_s)
        if not nuclide or not half_life_s or self.inputs.half_life_s:
            return
        if not math.isclose(half_life_s, _NUCLIDES[nuclide][0], rel_tol=_HALF_LIFE_TOLERANCE):
            raise SuvUnavailable(
                "nuclide-against-half-life",
                "the headers give a half-life of {stated_s:g} s for {nuclide}, which has {true_s:g} s. "
                "Give the right one with <half_life_s>.",
                nuclide=nuclide,
                true_s=_NUCLIDES[nuclide][0],
                stated_s=half_life_s,
            )

    def get_tracer(self) -> str | None:
        for item in self.radiopharmaceuticals:
            codes = (
                item.get_item("RadiopharmaceuticalCodeSequence"),
                item.get_item("RadionuclideCodeSequence"),
            )
            if name := item.get_free_text("Radiopharmaceutical") or codes[0].get_free_text("CodeMeaning"):
                return name
            return codes[1].get_free_text("CodeMeaning").replace("^", "") or None
        return None


def get_or_none[T](getter: Callable[[], T]) -> T | None:
    """Return `getter()`, or None if it raises `SuvUnavailable`."""
    try:
        return getter()
    except SuvUnavailable:
        return None


def _require_unique[T](values: Iterable[T | None], option: str) -> T:
    distinct = {value for value in values if value}
    if not distinct:
        raise SuvUnavailable(
            "missing-value", f"the headers lack the {_OPTION_LABELS[option]}. Give it with <{option}>."
        )
    if len(distinct) > 1:
        raise SuvUnavailable(
            "slices-disagree",
            f"the headers disagree on the {_OPTION_LABELS[option]}. Give it with <{option}>.",
        )
    return distinct.pop()


def _require_in_range(value: float, low: float, high: float, option: str) -> float:
    if not low <= value <= high:
        raise SuvUnavailable(
            "implausible-value",
            f"the {_OPTION_LABELS[option]} in the headers is not plausible. Give it with <{option}>.",
        )
    return value


def _find_zone_s(header: Header) -> int | None:
    """Return the UTC offset of the times in `header` that have none (PS3.3 C.12.1.1.8), or None if unknown.

    Without the attribute, an event that is stated both as a local time and with an offset implies it.
    """
    if (zone_s := parse_utc_offset_s(header.get_text("TimezoneOffsetFromUTC"))) is not None:
        return zone_s
    item = header.get_item("RadiopharmaceuticalInformationSequence")
    for source, event in ((header, "Acquisition"), (item, "RadiopharmaceuticalStart")):
        instant, local = (parse_dicom_time(source.get_text(event + vr)) for vr in ("DateTime", "Time"))
        if instant and local and instant.offset_s is not None:
            difference_s = local.subtract_time_of_day(instant)
            # Injection times are typed, so their difference may be a correction and not a zone.
            steps = round(difference_s / _ZONE_STEP_S) if source is header else 0
            if abs(difference_s - steps * _ZONE_STEP_S) < _CLOCK_TOLERANCE_S:
                return instant.offset_s + steps * _ZONE_STEP_S
    return None


def _get_datetime(header: Header, key: Key) -> Timestamp | None:
    return parse_dicom_time(text, _find_zone_s(header)) if (text := header.get_text(key)) else None


def get_acquisition_time(header: Header) -> Timestamp | None:
    """Return the acquisition start time in `header`."""
    day = header.get_text("AcquisitionDate") or header.get_text("SeriesDate")
    return (
        _get_datetime(header, "FrameAcquisitionDateTime")
        or parse_date_and_time(day, header.get_text("AcquisitionTime"), _find_zone_s(header))
        or _get_datetime(header, "AcquisitionDateTime")
    )


def get_scan_start(headers: Sequence[Header]) -> Timestamp | None:
    """Return the earliest acquisition time in `headers`, or the series time if they have none."""
    times = [timestamp for timestamp in map(get_acquisition_time, headers) if timestamp]
    return (
        min(times, key=lambda timestamp: timestamp.subtract_time_of_day(times[0]))
        if times
        else _get_series_time(headers[0])
    )


def compute_mean_activity_time_s(duration_s: float, half_life_s: float) -> float:
    """Return the offset into a frame of `duration_s` at which the activity equals the frame mean."""
    rate = math.log(2) / half_life_s
    return math.log(rate * duration_s / -math.expm1(-rate * duration_s)) / rate if duration_s > 0 else 0.0


class Timing:
    """Decay timing of a PET, relative to the start of the scan.

    Dates are used only if the time of day is insufficient, because anonymisers shift dates inconsistently.

    Attributes:
        flags: How contradictory dates and times were resolved.
    """

    def __init__(self, injection: Injection) -> None:
        self._injection, self._headers = injection, injection.headers
        self.flags: list[Message] = []

    @cached_property
    def _start(self) -> Timestamp:
        if (start := get_scan_start(self._headers) or _get_decay_correction_time(self._headers[0])) is None:
            raise SuvUnavailable(
                "no-scan-time", "the headers lack the time of the scan. Export it with its times."
            )
        return start

    @cached_property
    def _starts_s(self) -> np.ndarray | None:
        """The acquisition start offset of each slice."""
        return self._compute_offsets([get_acquisition_time(header) for header in self._headers])

    @cached_property
    def _durations_s(self) -> list[float]:
        """The frame duration of each slice, or 0 if it is missing."""
        return [_get_frame_duration_s(header) or 0 for header in self._headers]

    def _add_flag(self, flag: Message) -> None:
        self.flags += [flag] * (flag not in self.flags)

    def get_uptake_s(self) -> float:
        """Return the time from injection to scan start. It is negative if a dynamic scan started first."""
        first, *others = self._injection.get_injection_times()
        try:
            seconds = self._compute_elapsed_s(first)
        except SuvUnavailable:
            if len(others) != 1:
                raise
            return self._compute_elapsed_s(others[0])
        if others:
            self._add_flag(Flag.TWO_INJECTION_TIMES())
        return seconds

    def _compute_elapsed_s(self, injected: Timestamp) -> float:
        if not (self._injection.inputs.injection_time or injected.is_comparable_to(self._start)):
            raise SuvUnavailable(
                "unknown-time-zone",
                "the headers give one of the injection and the scan in UTC, and the other in an unknown time "
                "zone. Give <injection_time> on the clock by which the scan started at {scan_start}.",
                scan_start="{:02.0f}:{:02.0f}".format(*divmod(self._start.seconds // 60, 60)),
            )
        half_life_s = self._injection.get_half_life_s()
        earliest_s = -max(self._durations_s)
        dated_s = self._start.subtract_datetime(injected)
        is_long_lived = _LONG_LIVED_S <= half_life_s < 100 * DAY_S
        latest_s = max(3 * half_life_s, _LATE_IMAGING_S if is_long_lived else 0)
        if self._injection.inputs.injection_time:
            latest_s = 20 * half_life_s
        elif is_long_lived and injected.day == self._start.day and _is_placeholder(injected.day):
            dated_s = None
        if dated_s is not None and earliest_s <= dated_s <= latest_s:
            return dated_s
        if is_long_lived:
            raise SuvUnavailable(
                "injection-date",
                "the nuclide is long-lived, and the date of injection is missing or does not fit the scan's. "
                "Give date and time with <injection_time>.",
            )
        clock_s = self._start.subtract_time_of_day(injected)
        if not earliest_s <= clock_s <= min(6 * _HOUR_S, 10 * half_life_s):
            raise SuvUnavailable(
                "injection-time",
                "the injection is after the scan, or too long before it. "
                "Give its time with <injection_time>.",
            )
        if dated_s is not None and abs(dated_s - clock_s) > _ROUNDING_S:
            self._add_flag(Flag.DATES_IGNORED())
        return clock_s

    def get_decay_s(self) -> tuple[np.ndarray, str]:
        """Return each slice's interval from injection to its reference time, and that time's description."""
        correction_types = {
            header.get_text("DecayCorrection").upper() or header.get_text("DecayCorrected")
            for header in self._headers
        }
        if correction_types == {"ADMIN"}:
            return np.zeros(len(self._headers)), "the injection"
        if correction_types == {"YES"}:
            correction_times = [_get_decay_correction_time(header) for header in self._headers]
            injected = self._injection.get_injection_times()[0]
            if all(_is_same_instant(timestamp, injected) for timestamp in correction_times):
                return np.zeros(len(self._headers)), "the injection"
            offsets_s, name = (
                self._compute_offsets(correction_times, 12 * _HOUR_S),
                "the stated time of decay correction",
            )
        elif correction_types == {"START"}:
            offsets_s, name = self._find_reference_time()
        elif correction_types in ({"NONE"}, {"NO"}):
            offsets_s, name = self._compute_frame_midpoints(), "each slice's own time of acquisition"
        else:
            raise SuvUnavailable(
                "no-decay-correction",
                "the headers do not say to what time the PET is decay-corrected. Export it again.",
            )
        if offsets_s is None:
            raise SuvUnavailable(
                "no-scan-time",
                "the headers lack the time that the PET's values refer to. Export it with its times.",
            )
        return self.get_uptake_s() + offsets_s, name

    def _is_on_scan_clock(self, timestamp: Timestamp) -> bool:
        """Return whether `timestamp`, a time during the scan, can be subtracted from the scan's start."""
        is_near = abs(timestamp.subtract_time_of_day(self._start)) < _ZONE_STEP_S
        return is_near or timestamp.is_comparable_to(self._start)

    def _compute_offsets(
        self, times: Sequence[Timestamp | None], limit_s: float = _MAX_SCAN_DURATION_S
    ) -> np.ndarray | None:
        offsets_s = np.array(
            [
                timestamp.subtract_time_of_day(self._start)
                if timestamp and self._is_on_scan_clock(timestamp)
                else np.inf
                for timestamp in times
            ]
        )
        return offsets_s if np.abs(offsets_s).max() <= limit_s else None

    def _find_reference_time(self) -> tuple[np.ndarray | None, str]:
        """Return the reference time offsets for Decay Correction START, and their description."""
        headers = self._headers
        for tag, manufacturer in ((tags.GE_SCAN_TIME, "GE"), (tags.SIEMENS_DECAY_TIME, "Siemens")):
            offsets_s = self._compute_offsets([_get_datetime(header, tag) for header in headers])
            if offsets_s is not None:
                return offsets_s, f"the reference time in {manufacturer}'s private attribute"

        by_frames_s = self._compute_reference_from_frames()
        if (series := _get_series_time(headers[0])) and self._is_on_scan_clock(series):
            lead_s, dated_s = self._start.subtract_time_of_day(series), self._start.subtract_datetime(series)
            is_later_day = dated_s is not None and dated_s < -_ROUNDING_S and lead_s > _ROUNDING_S
            limit_s = min(_MAX_SCAN_DURATION_S, max(get_or_none(self.get_uptake_s) or 0, 0) + 600)
            if -_ROUNDING_S <= lead_s <= limit_s and not is_later_day:
                if by_frames_s is None or not self._contradicts_series_time(by_frames_s, -lead_s):
                    return np.full(len(headers), -lead_s), "the series time"
                self._add_flag(Flag.SERIES_TIME_IGNORED(minutes=abs(float(by_frames_s.mean()) + lead_s) / 60))
        return by_frames_s, "the start of the scan, worked back from the frame reference times"

    def _contradicts_series_time(self, by_frames_s: np.ndarray, series_s: float) -> bool:
        """Return whether `by_frames_s` agrees on a reference time other than `series_s`."""
        if np.ptp(by_frames_s) > _CLOCK_TOLERANCE_S:
            return False
        # Vendors count to the start or to the middle of a frame, and the series time may suit either.
        tolerance_s = _CLOCK_TOLERANCE_S + max(self._durations_s) / 2
        later_s = by_frames_s.mean() - series_s
        # If all bed positions carry the first one's time, later beds give too early a reference time.
        has_beds = self._starts_s is not None and self._starts_s.any()
        return bool(later_s > tolerance_s or (has_beds and later_s < -tolerance_s))

    def _compute_reference_from_frames(self) -> np.ndarray | None:
        starts_s = self._starts_s
        reference_ms = np.array([header.get_number("FrameReferenceTime") for header in self._headers], float)
        if starts_s is None or np.isnan(reference_ms).any():
            return None
        # Some scanners stamp every bed position with the time of the first.
        min_reference_ms = {start: reference_ms[starts_s == start].min() for start in set(starts_s)}
        references_s = np.array([min_reference_ms[start] for start in starts_s]) / 1000
        # GE counts to the start of a frame, as must any scanner whose first frame is at zero.
        if self._headers[0].matches_manufacturer("GE") or not references_s.min():
            return starts_s - references_s
        middles_s = self._compute_frame_midpoints()
        return None if middles_s is None else middles_s - references_s

    def _compute_frame_midpoints(self) -> np.ndarray | None:
        offsets_s = self._compute_offsets(
            [_get_datetime(header, "FrameReferenceDateTime") for header in self._headers]
        )
        if offsets_s is not None:
            return offsets_s
        if self._starts_s is None or not all(self._durations_s):
            return None
        half_life_s = self._injection.get_half_life_s()
        return self._starts_s + [
            compute_mean_activity_time_s(duration, half_life_s) for duration in self._durations_s
        ]


def _is_same_instant(timestamp: Timestamp | None, other: Timestamp) -> bool:
    if timestamp is None or not timestamp.is_comparable_to(other):
        return False
    return timestamp.subtract_datetime(other) == 0


def _is_placeholder(day: date | None) -> bool:
    """Return whether `day` is an anonymiser's placeholder, such as 1 January 1900, 1970 or 2000."""
    return day is not None and (day.month, day.day) == (1, 1) and day.year <= 2001


def _get_series_time(header: Header) -> Timestamp | None:
    return parse_date_and_time(
        header.get_text("SeriesDate"), header.get_text("SeriesTime"), _find_zone_s(header)
    )


def _get_decay_correction_time(header: Header) -> Timestamp | None:
    return _get_datetime(header, "DecayCorrectionDateTime")


def _get_frame_duration_s(header: Header) -> float | None:
    duration_ms = header.get_number("ActualFrameDuration") or header.get_number("FrameAcquisitionDuration")
    return duration_ms / 1000 if duration_ms and 0 < duration_ms < 1000 * DAY_S else None
