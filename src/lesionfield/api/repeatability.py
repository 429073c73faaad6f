"""Repeatability of a study's measurements, from the results of test-retest scans."""

import filecmp
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lesionfield.errors import Message, Refusal
from lesionfield.export.tables import write_table
from lesionfield.longitudinal.changes import find_acquisition_differences
from lesionfield.longitudinal.redetection import compute_equivalent_radius_mm
from lesionfield.longitudinal.visit_matching import VisitRegistrar, find_identity_mismatch
from lesionfield.measurement.repeatability import Repeatability, compute_repeatability
from lesionfield.model import Lesion, Result
from lesionfield.model.admission import Difference, allow_all_but, check_admission, find_conflicts
from lesionfield.model.course import Course, Status, Visit
from lesionfield.model.flags import Flag
from lesionfield.model.quantities import QUANTITIES, DetailLevel, select_quantities
from lesionfield.outputs.coefficients import FILE
from lesionfield.outputs.course_update import load_course
from lesionfield.outputs.result_loading import DirectoryPath, load
from lesionfield.outputs.source_links import list_dependencies
from lesionfield.reports.repeatability_report import render_repeatability_html
from lesionfield.storage.course_record import is_course
from lesionfield.storage.dependencies import stage_manifest
from lesionfield.storage.json_files import write_json
from lesionfield.storage.manifest import Aspect
from lesionfield.storage.record import get_result_directory
from lesionfield.storage.staging import build_different_output_error, open_transaction
from lesionfield.version import __version__

TABLE, REPORT = "repeatability.csv", "repeatability.html"
_MAX_CENTRE_DISTANCE_MM = 10.0  # or the lesion's radius, if that is larger

RetestSource = DirectoryPath | Result | Lesion | Course


@dataclass(frozen=True)
class RetestStudy:
    """The result of `repeatability`.

    Attributes:
        pooled: Over all lesions, by the measurement's name, such as "adc_mean_mm2_s".
        rows: For each lesion and measurement: `subject`, `lesion`, `measurement`, its `values` in the
            order of the scans, and its own `wcv_percent` and `rc_percent`.
        notes: What was left out, and what differs between the repeats.
    """

    pooled: dict[str, Repeatability]
    rows: list[dict[str, Any]]
    notes: tuple[str, ...]


def repeatability(
    *results: RetestSource | Sequence[RetestSource],
    repeats: int | None = None,
    out: DirectoryPath | None = None,
    overwrite: bool = False,
) -> RetestStudy:
    """QIBA's within-subject CV and repeatability coefficient of ADC, SUV and size, with 95% intervals.

    A subject's lesions are matched by name, and must lie in the same place in the body.

    Args:
        *results: Results or their directories, grouped into subjects by patient ID. A course, or its
            directory, is one subject whose visits are the repeats.
        repeats: Group the results in the order given, so many to a subject, whatever their IDs and dates.
        out: Gets `repeatability.json`, `repeatability.csv` and `repeatability.html`, with Bland-Altman plots.
        overwrite: Replace different earlier files.

    Raises:
        Refusal: A scan is given twice or was rejected, a subject's scans differ in tracer or lie over 30 days
            apart, or no lesion was measured twice.
    """
    sources: list[Any] = [
        source for part in results for source in (part if isinstance(part, list | tuple) else [part])
    ]
    rows: list[dict[str, Any]] = []
    notes: list[str] = []
    visit_groups = [_load_visits(source, f"result {number}") for number, source in enumerate(sources, 1)]
    all_visits = [visit for visits in visit_groups for visit in visits]
    subjects = _group_by_subject(visit_groups, repeats)
    _admit_repeats(all_visits, subjects, is_grouped_by_user=repeats is not None)
    for number, visits in enumerate(subjects, 1):
        remarks = [str(cause) for visit in visits[1:] for cause in _find_differences(visits[0], visit)]
        for name, lesions in _match_repeated_lesions(visits, remarks):
            rows += [{"subject": number, "lesion": name} | row for row in _build_rows(lesions, remarks)]
        notes += [f"Subject {number}: {remark}" for remark in dict.fromkeys(remarks)]
    if not rows:
        template = "No lesion was measured in two scans of one subject. {notes}"
        raise Refusal("no-repeats", template, notes=" ".join(notes))
    pooled = {
        name: compute_repeatability([row["values"] for row in rows if row["measurement"] == name])
        for name in select_quantities({row["measurement"] for row in rows}, DetailLevel.LINE)
    }
    study = RetestStudy(pooled, rows, tuple(notes))
    if out is not None:
        _write_study(study, all_visits, Path(out), overwrite)
    return study


def _admit_repeats(
    visits: Sequence[Visit], subjects: Sequence[Sequence[Visit]], *, is_grouped_by_user: bool
) -> None:
    """Raise `Refusal` unless the `visits` are separate scans, and each of `subjects` holds repeats."""
    allowed = {Difference.PATIENT, Difference.SESSION, Difference.FRAME, Difference.ORDER}
    allowed |= {Difference.INTERVAL} if is_grouped_by_user else set()
    first_by_fingerprint: dict[str, Visit] = {}
    for visit in visits:
        first = first_by_fingerprint.setdefault(visit.result.scan.fingerprint, visit)
        is_repeated = first is not visit and bool(visit.result.scan.fingerprint)
        check_admission(visit.to_operand(), first.to_operand() if is_repeated else None)
    for subject in subjects:
        for first, second in itertools.combinations(subject, 2):
            check_admission(first.to_operand(), second.to_operand(), allow=allowed)


def _find_differences(first: Visit, visit: Visit) -> list[Message]:
    intervals = find_conflicts(
        first.to_operand(), visit.to_operand(), allow=allow_all_but(Difference.INTERVAL)
    )
    return [*find_acquisition_differences(first, visit), *intervals]


def _write_study(study: RetestStudy, visits: Sequence[Visit], directory: Path, overwrite: bool) -> None:
    results, directories = [visit.result for visit in visits], [visit.folder for visit in visits]
    inputs = list_dependencies(results, Aspect.RESULT, directory, directories)
    with open_transaction(directory) as changes:
        staging_directory = changes.staging_directory
        write_json(staging_directory / FILE, {"version": __version__} | asdict(study))
        write_table(
            staging_directory / TABLE,
            (row | {"values": " ".join(map(str, row["values"]))} for row in study.rows),
        )
        (staging_directory / REPORT).write_text(
            render_repeatability_html(study.pooled, study.rows, study.notes), "utf-8"
        )
        file = directory / FILE
        if file.exists() and not (overwrite or filecmp.cmp(file, staging_directory / FILE, shallow=False)):
            raise build_different_output_error(directory)
        stage_manifest(changes, "repeatability", lambda _: inputs, overwrite=overwrite)


def _load_visits(source: RetestSource, name: str) -> Sequence[Visit]:
    """Return the single visit of a result `source`, called `name`, or all visits of a course."""
    if isinstance(source, Course):
        return source.visits
    if isinstance(source, Lesion):
        source = Result(source.scan, (source,))
    if isinstance(source, Result):
        return [Visit(name, source)]
    return (
        load_course(source).visits
        if is_course(source)
        else [Visit(name, load(source), get_result_directory(source))]
    )


def _group_by_subject(visit_groups: list[Sequence[Visit]], repeats: int | None) -> list[Sequence[Visit]]:
    """Group `visit_groups` into subjects: by patient ID, or consecutively if `repeats` is given."""
    if sum(map(len, visit_groups)) < 2:
        raise Refusal("no-repeats", "Give the results of two scans or more, or a course.")
    courses, singles = (
        [visits for visits in visit_groups if len(visits) > 1],
        [visits[0] for visits in visit_groups if len(visits) == 1],
    )
    if repeats is not None:
        if repeats < 2 or len(singles) % repeats:
            template = (
                "{count} results cannot be grouped into whole subjects of {repeats} repeats (minimum 2)."
            )
            raise Refusal("uneven-repeats", template, count=len(singles), repeats=repeats)
        return [*courses, *(singles[start : start + repeats] for start in range(0, len(singles), repeats))]
    patients: dict[str | None, list[Visit]] = {}
    for visit in singles:
        patients.setdefault(visit.result.scan.study.patient, []).append(visit)
    for first, *others in patients.values():
        for visit in others:
            shared_modalities = set(first.result.scan.modalities) & set(visit.result.scan.modalities)
            if not shared_modalities or find_identity_mismatch(first, visit, VisitRegistrar()):
                template = (
                    "The results seem not to be repeats of one subject, and no patient IDs tell them apart. "
                    "Give them subject by subject, with the number of scans of each as <repeats=2>."
                )
                raise Refusal("unknown-subjects", template)
    return [*courses, *patients.values()]


def _match_repeated_lesions(
    visits: Sequence[Visit], remarks: list[str]
) -> Iterator[tuple[str, list[Lesion]]]:
    """Yield each lesion with a complete outline in at least two `visits`. Append exclusions to `remarks`."""
    aligner = VisitRegistrar()
    for name in Course(tuple(visits)).names:
        outlined = [
            lesion
            for visit in visits
            if (lesion := visit.lesion(name)) and visit.status(name) != Status.CARRIED
        ]
        if len(outlined) < 2 and any(visit.status(name) == Status.CARRIED for visit in visits):
            remarks.append(
                f"{name} is left out, since its outline was only carried over by registration. "
                "Outline it in each scan, or import the carried mask of each visit with measure."
            )
        elif len(outlined) < 2:
            remarks.append(f"{name} is left out, since only one scan has an outline of that name.")
        elif any(Flag.SCAN_EDGE.is_in(lesion.flags) for lesion in outlined):
            remarks.append(f"{name} is left out, since the edge of a scan cuts it.")
        elif not all(_is_same_lesion(outlined[0], other, aligner) for other in outlined[1:]):
            remarks.append(f"{name} is left out, since its outlines lie in different places.")
        else:
            yield name, outlined


def _is_same_lesion(first: Lesion, other: Lesion, aligner: VisitRegistrar) -> bool:
    max_distance_mm = max(_MAX_CENTRE_DISTANCE_MM, compute_equivalent_radius_mm(first))
    if math.dist(first.centre_mm, other.centre_mm) <= max_distance_mm:
        return True
    transform = aligner.find_local_transform(first, other.scan)
    return (
        transform is not None
        and math.dist((transform @ (*first.centre_mm, 1))[:3], other.centre_mm) <= max_distance_mm
    )


def _build_rows(lesions: list[Lesion], remarks: list[str]) -> Iterator[dict[str, Any]]:
    """Yield a row per headline measurement that all `lesions` have. Append exclusions to `remarks`."""
    measurements = [lesion.measurements.as_dict() for lesion in lesions]
    b_values = {frozenset(signal.b for signal in lesion.measurements.signals) for lesion in lesions}
    is_copied = len({lesion.measurements.volume_ml for lesion in lesions}) == 1 and all(
        lesion.request.imported for lesion in lesions
    )
    for key, quantity in select_quantities(measurements[0], DetailLevel.LINE).items():
        values = [lesion_measurements.get(key, 0) for lesion_measurements in measurements]
        if key == "adc_mean_mm2_s" and len(b_values) > 1:
            remarks.append("The ADC is left out, since the b-values differ between the scans.")
        elif is_copied and quantity.group == QUANTITIES["volume_ml"].group:
            remarks.append("Size is left out where the same outline was imported into every scan.")
        elif min(values) > 0:
            statistics = compute_repeatability([values])
            yield {
                "measurement": key,
                "values": values,
                "wcv_percent": statistics.wcv_percent,
                "rc_percent": statistics.rc_percent,
            }
