"""A batch's summary for publication: rounded tables, statistics by group, and SVG figures."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from markupsafe import Markup

from lesionfield.cohort import figures
from lesionfield.cohort.case_table import COLUMNS
from lesionfield.cohort.outcomes import FAILED, NO_LESION, OK, REJECTED, Record
from lesionfield.cohort.spreadsheet import to_column_key
from lesionfield.export.tables import write_table
from lesionfield.longitudinal.percist import Category
from lesionfield.model.course import Status
from lesionfield.model.quantities import QUANTITIES, DetailLevel, Quantity
from lesionfield.reports.pages import render_template
from lesionfield.storage.manifest import FIGURE_DIRECTORY

PAGE, CASE_TABLE, LESION_TABLE = SUMMARY_FILES = "summary.html", "summary.csv", "summary-lesions.csv"
_ALL = "all"
_NOT_EVALUABLE = "not evaluable"
_VOLUME = QUANTITIES["volume_ml"]
_TOTALS = {
    "lesions": Quantity("Lesions per scan", "", 0),
    "volume_ml": _VOLUME._replace(label="Total volume"),
    "volume_min_ml": _VOLUME._replace(label="Total volume without undecided regions"),
    "volume_max_ml": _VOLUME._replace(label="Total volume with undecided regions"),
    "tlg_g": QUANTITIES["tlg_g"]._replace(label="Total TLG"),
    **{name: QUANTITIES[name] for name in ("suv_max", "suv_peak", "dmax_mm")},
}
_BOUNDS = ("volume_min_ml", "volume_max_ml")
_LESION_QUANTITIES = {
    name: quantity for name, quantity in QUANTITIES.items() if quantity.rank <= DetailLevel.CARD
}
_ADC_COLUMNS = ("adc_mean_mm2_s", "scanner_adc_mean_mm2_s")
_LESION_DISTRIBUTIONS = {
    "volume_ml": _VOLUME._replace(label="Lesion volume"),
    "suv_max": QUANTITIES["suv_max"]._replace(label="Lesion SUVmax"),
    **{name: QUANTITIES[name] for name in _ADC_COLUMNS},
}
_PATIENT_CHANGES = {
    "total_volume_change_percent": Quantity("Change in total volume", "%", 0),
    "percist_sul_peak_change_percent": Quantity("Change in SULpeak", "%", 0),
}
_LESION_CHANGES = {
    "volume_change_percent": Quantity("Change in lesion volume", "%", 0),
    "adc_change_percent": Quantity("Change in lesion ADC", "%", 0),
}
_PERCIST_ABBREVIATIONS = {
    Category.COMPLETE: "CMR",
    Category.PARTIAL_OR_COMPLETE: "PMR or CMR",
    Category.PARTIAL: "PMR",
    Category.STABLE: "SMD",
    Category.PROGRESSIVE: "PMD",
}
_QIBA_CLASSES = ("increase", "within the limit", "decrease", _NOT_EVALUABLE)
_STATISTIC_HEADINGS = ("n", "Median", "Quartiles", "Range", "Mean ± SD")
_MAX_PAGE_ROWS = 500

type Groups = Mapping[str, Sequence[Record]]


@dataclass(frozen=True)
class Section:
    """One figure with its table of numbers. `name` is the stem of its SVG file."""

    name: str
    title: str
    svg: Markup
    headings: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""


@dataclass(frozen=True)
class CohortSummary:
    """The tables of a batch.

    Attributes:
        totals: The rows of `totals.csv`.
        lesions: The rows of `results.csv`.
        courses: The rows of `courses.csv`, with numbers or their text.
        patients: The case names of each patient with visits, baseline first.
        copied_columns: The titles of the columns copied from the case table.
        by: The one of these to group by, or None.
    """

    totals: Sequence[Record]
    lesions: Sequence[Record]
    courses: Sequence[Record] = ()
    patients: Sequence[Sequence[str]] = ()
    copied_columns: Sequence[str] = ()
    by: str | None = None

    def write_files(self, directory: Path) -> None:
        """Write `SUMMARY_FILES` and the figures into `directory`."""
        case_quantities = _select_present(_TOTALS | _PATIENT_CHANGES, self.totals)
        labels = [name for name in ("day", "percist", "review", "flagged") if _has_values(name, self.totals)]
        option_columns = COLUMNS - {"patient", "visit"}
        user_columns = [
            title for title in self.copied_columns if to_column_key(title, COLUMNS) not in option_columns
        ]
        leading = ["case", *user_columns, "status"]
        write_table(
            directory / CASE_TABLE,
            [_round_row(row, case_quantities) for row in self.totals],
            [*leading, *case_quantities, *labels],
        )
        lesion_quantities = _select_present(_LESION_QUANTITIES, self.lesions)
        write_table(
            directory / LESION_TABLE,
            [_round_row(row, lesion_quantities) for row in self.lesions],
            [
                "case",
                "lesion",
                *leading[1:],
                *lesion_quantities,
                *["undecided"] * _has_values("undecided", self.lesions),
                "flags",
            ],
        )
        chapters = {
            "Response": [*self._count_responses(), *self._describe_changes()],
            "Totals": list(self._describe_totals()),
        }
        (directory / FIGURE_DIRECTORY).mkdir()
        for section in (section for sections in chapters.values() for section in sections):
            (directory / FIGURE_DIRECTORY / f"{section.name}.svg").write_text(section.svg, "utf-8")
        page = render_template(
            "summary.html",
            case_count=len(self.totals),
            patient_count=len(self.patients),
            by=self.by,
            warnings=list(self._list_warnings()),
            chapters=chapters,
            columns=dict.fromkeys(leading) | case_quantities | dict.fromkeys(labels),
            rows=[_round_row(row, {}) for row in self.totals[:_MAX_PAGE_ROWS]],
        )
        (directory / PAGE).write_text(page, "utf-8")

    @cached_property
    def _visits_by_group(self) -> dict[str, list[tuple[Record, list[Record]]]]:
        """Each group as pairs of a baseline and its visits in the group. A lone case counts too."""
        by_case = {row["case"]: row for row in self.totals}
        series = [[by_case.pop(case) for case in cases] for cases in self.patients]
        groups: dict[str, list[tuple[Record, list[Record]]]] = {}
        for visits in (*series, *([row] for row in by_case.values())):
            cells = [visit.get(self.by) or "" for visit in visits] if self.by else [_ALL] * len(visits)
            if len(distinct := set(cells) - {""}) == 1:  # as with an arm that only the baseline's row states
                cells = [distinct.pop()] * len(visits)
            for cell in dict.fromkeys(cells):
                members = [visit for visit, other in zip(visits, cells, strict=True) if other == cell]
                groups.setdefault(cell or "(none or mixed)", []).append((visits[0], members))
        return groups

    @cached_property
    def _first_scans(self) -> Groups:
        """Each patient's first scan in each group, so that no patient counts twice in it."""
        return {
            group: [visits[0] for _, visits in patients if _is_valid(visits[0])]
            for group, patients in self._visits_by_group.items()
        }

    def _select_last_visits(self, column: str) -> Groups:
        """Return each patient's last later visit in each group, or {} if it or the baseline is not valid.

        In a mixed cohort, an ADC `column` selects the patients with an ADC, and a PERCIST one the others.
        """
        adc_cases = {row["case"] for row in self.lesions if row.keys() & _ADC_COLUMNS}
        groups: dict[str, list[Record]] = {}
        for group, patients in self._visits_by_group.items():
            for baseline, (*_, last) in patients:
                other_modality = "percist" if baseline["case"] in adc_cases else "adc"
                if last is not baseline and not column.startswith(other_modality):
                    groups.setdefault(group, []).append(
                        last if _is_valid(baseline) and _is_valid(last) else {}
                    )
        return groups

    def _select_last_lesions(self, column: str) -> Groups:
        """Return the rows of `courses.csv` at the last visits, without proposals and removed lesions."""
        rows = [row for row in self.courses if row["status"] not in (Status.PROPOSED, Status.REMOVED)]
        return _join_rows(self._select_last_visits(column), rows)

    def _list_warnings(self) -> Iterator[str]:
        for status, count in Counter(row["status"] for row in self.totals if not _is_valid(row)).items():
            yield f"Left out, with the status {status}: {count} of {len(self.totals)} cases."
        valid = list(filter(_is_valid, self.totals))
        if count := sum(map(_is_undecided, valid)):
            yield f"Undecided regions leave {count} of {len(valid)} cases without totals. Review them."
        if count := sum(not row.get("reviewed") for row in valid):
            yield f"Not yet reviewed and accepted: {count} of {len(valid)} cases."
        for column in ("tracer", "rule"):
            for group, rows in self._first_scans.items():
                if len(values := sorted({row[column] for row in rows if row.get(column)})) > 1:
                    yield f'The group "{group}" pools more than one {column}: {", ".join(values)}.'

    def _describe_totals(self) -> Iterator[Section]:
        lesions: dict[str, list[Record]] = {}
        for group, case_rows in _join_rows(self._first_scans, self.lesions).items():
            for row in (row for row in case_rows if row["status"] == OK and not row.get("undecided")):
                # `by` may vary within a case.
                lesions.setdefault(row.get(self.by or "") or group, []).append(row)
        has_several = any(row.get("lesions", 0) > 1 for row in self.totals)
        sources = [(name, quantity, self._first_scans) for name, quantity in _TOTALS.items()]
        sources += [
            (name, quantity, lesions)
            for name, quantity in _LESION_DISTRIBUTIONS.items()
            if has_several or name not in _TOTALS
        ]
        for name, quantity, groups in sources:
            decided = {
                group: [row for row in rows if not _is_undecided(row)] for group, rows in groups.items()
            }
            values = _extract_values(decided, name)
            ranges = {
                group: [(row[_BOUNDS[0]], row[_BOUNDS[1]]) for row in rows if _is_undecided(row)]
                for group, rows in groups.items()
                if name == "volume_ml"
            }
            pooled = {value for group_values in values.values() for value in group_values}
            is_trivial = name in ("lesions", "dmax_mm") and pooled <= {0, 1}
            if name in _BOUNDS or is_trivial or not (pooled or any(ranges.values())):
                continue
            rows = [[group, *_format_statistics(values[group], quantity)] for group in groups]
            for group in (group for group in ranges if ranges[group]):
                for word, bounds in zip(("without", "with"), zip(*ranges[group], strict=True), strict=True):
                    label = f"{group}, {word} undecided regions"
                    rows.append([label, *_format_statistics([*values[group], *bounds], quantity)])
            note = "A dot per lesion" if groups is lesions else "A dot per scan"
            note += ", with the median and quartiles."
            note += " A bar spans an undecided total." * any(ranges.values())
            svg = figures.plot_distribution(values, ranges, quantity, self.by or "")
            yield Section(
                "lesion_" * (groups is lesions) + name, quantity.label, svg, _STATISTIC_HEADINGS, rows, note
            )

    def _describe_changes(self) -> Iterator[Section]:
        for name, quantity in (_PATIENT_CHANGES | _LESION_CHANGES).items():
            noun = "patient" if name in _PATIENT_CHANGES else "lesion"
            groups = self._select_last_visits(name) if noun == "patient" else self._select_last_lesions(name)
            if not any((values := _extract_values(groups, name)).values()):
                continue
            missing = Counter(
                row["status"] if noun == "lesion" else _NOT_EVALUABLE
                for rows in groups.values()
                for row in rows
                if row.get(name) in (None, "")
            )
            note = f"A bar per {noun}, at the last visit."
            if missing:
                note += f" Without a value: {', '.join(f'{count} {key}' for key, count in missing.items())}."
            rows = [[group, *_format_statistics(values[group], quantity)] for group in groups]
            svg = figures.plot_waterfall(values, quantity, f"{noun.title()}s")
            yield Section(name, quantity.label, svg, _STATISTIC_HEADINGS, rows, note)

    def _count_responses(self) -> Iterator[Section]:
        if _has_values("percist_note", self.totals) and (visits := self._select_last_visits("percist")):
            counts = {
                group: Counter(
                    _PERCIST_ABBREVIATIONS.get(row.get("percist", ""), _NOT_EVALUABLE) for row in rows
                )
                for group, rows in visits.items()
            }
            legend = "; ".join(f"{short}: {category}" for category, short in _PERCIST_ABBREVIATIONS.items())
            classes = [*_PERCIST_ABBREVIATIONS.values(), _NOT_EVALUABLE]
            note = f"At each patient's last visit. {legend}."
            yield _build_count_section("percist", "PERCIST response", counts, classes, "Patients", note)
        if _has_values("adc_change_percent", self.courses) and (lesions := self._select_last_lesions("adc")):
            counts = {group: Counter(map(_classify_adc_change, rows)) for group, rows in lesions.items()}
            note = "Each lesion at its patient's last visit, against the limit for a repeat scan."
            yield _build_count_section("adc_response", "ADC response", counts, _QIBA_CLASSES, "Lesions", note)


def _is_valid(row: Record) -> bool:
    return row["status"] not in (FAILED, NO_LESION, REJECTED)


def _is_undecided(row: Record) -> bool:
    return row.get("volume_ml") is None and row.get("volume_min_ml") is not None


def _has_values(column: str, rows: Sequence[Record]) -> bool:
    return any(row.get(column) not in (None, "") for row in rows)


def _select_present(quantities: Mapping[str, Quantity], rows: Sequence[Record]) -> dict[str, Quantity]:
    return {name: quantity for name, quantity in quantities.items() if _has_values(name, rows)}


def _round_row(row: Record, quantities: Mapping[str, Quantity]) -> Record:
    """Round `quantities` in `row` as reports do, in their stored units. An invalid row loses its numbers."""
    if not _is_valid(row):
        numeric = {*QUANTITIES, *_TOTALS, *_PATIENT_CHANGES, "percist"}
        return {name: cell for name, cell in row.items() if name not in numeric}
    rounded = {
        name: f"{float(quantity.number(float(row[name])).replace('−', '-')) / quantity.factor:.10g}"
        for name, quantity in quantities.items()
        if row.get(name) not in (None, "")
    }
    return row | rounded


def _join_rows(groups: Groups, rows: Sequence[Record]) -> Groups:
    """Replace each case in `groups` with its `rows`."""
    by_case: dict[str | None, list[Record]] = {}
    for row in rows:
        by_case.setdefault(row["case"], []).append(row)
    return {
        group: [row for case in cases for row in by_case.get(case.get("case"), ())]
        for group, cases in groups.items()
    }


def _extract_values(groups: Groups, column: str) -> dict[str, list[float]]:
    return {
        group: [float(row[column]) for row in rows if row.get(column) not in (None, "")]
        for group, rows in groups.items()
    }


def _format_statistics(values: Sequence[float], quantity: Quantity) -> list[object]:
    """Return the cells under `_STATISTIC_HEADINGS`."""
    if not values:
        return [0, *["-"] * 4]
    quantity = quantity if quantity.decimals else quantity._replace(decimals=1)
    low, first, median, third, high = map(quantity.number, np.percentile(values, (0, 25, 50, 75, 100)))
    sd = f" ± {quantity.number(float(np.std(values, ddof=1)))}" if len(values) > 1 else ""
    mean = quantity.number(float(np.mean(values)))
    return [len(values), f"{median} {quantity.unit}", f"{first} to {third}", f"{low} to {high}", mean + sd]


def _classify_adc_change(row: Record) -> str:
    if not row.get("exceeds_qiba") or row.get("adc_change_percent") in (None, ""):
        return _NOT_EVALUABLE
    if row["exceeds_qiba"] == "no":
        return "within the limit"
    return "increase" if float(row["adc_change_percent"]) > 0 else "decrease"


def _build_count_section(
    name: str, title: str, counts: Mapping[str, Counter[str]], classes: Sequence[str], unit: str, note: str
) -> Section:
    rows = [
        [
            group,
            counter.total(),
            *(f"{counter[key]} ({counter[key] / (counter.total() or 1):.0%})" for key in classes),
        ]
        for group, counter in counts.items()
    ]
    return Section(
        name, title, figures.plot_counts(counts, classes, title, unit), ["n", *classes], rows, note
    )
