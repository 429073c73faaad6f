"""Parsing and arithmetic of times of day with optional dates."""

import functools
import re
from datetime import date, datetime, time, timedelta
from typing import NamedTuple

from lesionfield.errors import Refusal

DAY_S = 86_400

_DICOM_TIME = re.compile(r"(\d{8})?(\d\d):?(\d\d)(?::?(\d\d(?:\.\d*)?))?([+-]\d{4})?")
_USER_TIME = re.compile(
    r"(?:(\d{4})[-/.]?(\d\d)[-/.]?(\d\d)[ T]*)?(\d\d?)[:.h]?(\d\d)(?:[:.]?(\d\d(?:\.\d*)?))? *([AP]M)?",
    re.IGNORECASE,
)


class Timestamp(NamedTuple):
    """Seconds since midnight, with the date and the offset from UTC if they are known.

    In a subtraction, a timestamp without an offset is assumed to have the other's.
    """

    seconds: float
    day: date | None = None
    offset_s: int | None = None

    def subtract_time_of_day(self, earlier: Timestamp) -> float:
        """Return the seconds since `earlier`, ignoring dates and assuming a difference within 12 hours."""
        return (self.seconds - earlier.to_zone(self.offset_s).seconds + DAY_S / 2) % DAY_S - DAY_S / 2

    def subtract_datetime(self, earlier: Timestamp) -> float | None:
        """Return the seconds since `earlier`, or None if either date is unknown."""
        earlier = earlier.to_zone(self.offset_s)
        if self.day is None or earlier.day is None:
            return None
        return (self.day - earlier.day).days * DAY_S + self.seconds - earlier.seconds

    def is_comparable_to(self, other: Timestamp) -> bool:
        """Return False if, of this timestamp and `other`, one is in UTC and one in an unknown local zone."""
        return {self.offset_s, other.offset_s} != {0, None}

    def to_zone(self, offset_s: int | None) -> Timestamp:
        """Convert to the zone at `offset_s` from UTC, unless that is None."""
        if offset_s is None:
            return self
        days, seconds = divmod(
            self.seconds + (0 if self.offset_s is None else offset_s - self.offset_s), DAY_S
        )
        return Timestamp(seconds, self.day and self.day + timedelta(days), offset_s)

    def to_datetime(self) -> datetime | None:
        return (
            None if self.day is None else datetime.combine(self.day, time()) + timedelta(seconds=self.seconds)
        )


@functools.lru_cache(maxsize=256)
def parse_dicom_time(text: str, zone_s: int | None = None) -> Timestamp | None:
    """Parse a DICOM TM or DT `text` of at least minute precision, in a file whose UTC offset is `zone_s`."""
    if not (match := _DICOM_TIME.fullmatch(text.replace(" ", ""))):
        return None
    day, hours, minutes, seconds, offset = match.groups("")
    timestamp = _make_timestamp(day, int(hours), int(minutes), float(seconds or 0))
    return timestamp and timestamp._replace(offset_s=parse_utc_offset_s(offset)).to_zone(zone_s)


def parse_date_and_time(day: str, clock: str, zone_s: int | None = None) -> Timestamp | None:
    """Parse DICOM DA `day` and TM `clock`. A missing or invalid date gives a time without a date."""
    timestamp = parse_dicom_time(clock, zone_s)
    return timestamp and timestamp._replace(day=_parse_date(day.replace(".", "").replace("-", "")))


def parse_user_time(text: str) -> Timestamp:
    """Parse the user-supplied time or date and time `text`."""
    if match := _USER_TIME.fullmatch(text.strip()):
        *day, hours, minutes, seconds, meridiem = match.groups()
        hour = int(hours) % 12 + 12 * (meridiem.upper() == "PM") if meridiem else int(hours)
        timestamp = _make_timestamp("".join(filter(None, day)), hour, int(minutes), float(seconds or 0))
        if timestamp and bool(timestamp.day) == bool(day[0]):
            return timestamp
    raise Refusal(
        "not-a-time",
        "'{text}' is not a time of injection. Write it like 09:45, 09:45:30 or 2025-03-14 09:45.",
        text=text,
    )


def _make_timestamp(day: str, hours: int, minutes: int, seconds: float) -> Timestamp | None:
    is_valid = hours < 24 and minutes < 60 and seconds < 61
    return Timestamp(hours * 3600 + minutes * 60 + seconds, _parse_date(day)) if is_valid else None


def _parse_date(text: str) -> date | None:
    try:
        day = date.fromisoformat(text)
    except ValueError:
        return None
    return day if 1 < day.year < 9999 else None


def parse_utc_offset_s(text: str) -> int | None:
    """Parse a UTC offset such as "+0100" in `text`. Return None if it is missing or malformed."""
    if not re.fullmatch(r"[+-]\d{4}", text):
        return None
    return int(text[0] + "1") * (int(text[1:3]) * 3600 + int(text[3:]) * 60)
