"""A batch's contact sheet: one card per case, with its image, numbers and flags."""

from collections.abc import Sequence
from urllib.parse import quote

from lesionfield.cohort.outcomes import FAILED, FLAG_SEPARATOR, Record
from lesionfield.model.quantities import DetailLevel, format_measurements, format_total_ranges
from lesionfield.reports.pages import render_template

_MAX_CAPTIONS = 6


def render_contact_sheet(rows: Sequence[Record], cards: Sequence[Record]) -> str:
    """Render `cards` with flagged cases first, otherwise in table order, linking each case's image."""
    return render_template(
        "contact_sheet.html",
        lesions=sum("mask_label" in row for row in rows),
        flagged=sum(bool(row.get("flags")) for row in rows),
        failed=[row for row in rows if row["status"] == FAILED],
        # Sort by count: a flag on every case, such as a missing SUV, must not hide a case with two.
        to_check=sorted((card for card in cards if card["flags"]), key=lambda card: -card["flags"]),
        others=[card for card in cards if not card["flags"]],
    )


def build_card(totals: Record, rows: Sequence[Record]) -> Record:
    lesions = [
        {
            "name": row["lesion"],
            "label": row["mask_label"],
            "numbers": format_measurements(row, DetailLevel.CAPTION),
            "flags": row["flags"].split(FLAG_SEPARATOR) if row["flags"] else [],
        }
        for row in sorted((row for row in rows if "mask_label" in row), key=lambda row: not row["flags"])
    ]
    return {
        "case": totals["case"],
        "link": quote(totals["result_folder"]),
        "picture": "projection.png" if "rule" in totals else "overlay.png",
        "state": ", ".join(filter(None, ["corrected" * ("corrected" in totals), totals.get("review")])),
        "totals": [f"Volume {volume_range} mL, undecided"]
        if (volume_range := format_total_ranges(totals).get("volume_ml"))
        else format_measurements(totals, DetailLevel.CAPTION) * (len(lesions) != 1),
        "lesions": lesions[:_MAX_CAPTIONS],
        "more": len(lesions[_MAX_CAPTIONS:]),
        "flags": max((len(lesion["flags"]) for lesion in lesions), default=0),
    }
