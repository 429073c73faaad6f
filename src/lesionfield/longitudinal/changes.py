"""Per-lesion changes between visits, and their comparison with repeatability limits."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lesionfield.errors import Message
from lesionfield.longitudinal.survey import measure_residual_uptake
from lesionfield.longitudinal.visit_matching import compute_mask_distance_mm, find_body_size_mismatch
from lesionfield.measurement import AdcFit, fit_adc
from lesionfield.measurement.lesion import compute_result_totals
from lesionfield.measurement.size import compute_volume_change_interval
from lesionfield.model import Lesion, Modality
from lesionfield.model.admission import Difference, allow_all_but, find_conflicts, may_be_fdg
from lesionfield.model.course import Course, Status, Visit
from lesionfield.model.flags import Flag
from lesionfield.model.quantities import HISTOGRAM, IVIM, QUANTITIES

# Percent changes beyond which the QIBA profiles consider a change real.
ADC_LIMITS = {"liver": 27.0, "prostate": 27.0, "breast": 15.0, "brain": 8.0}
SUV_MAX_LIMITS = (-28.0, 39.0)

ADC = "adc_mean_mm2_s"
TOTALS = {"volume_ml": "total_volume", "tlg_g": "total_tlg", "dmax_mm": "dmax"}
_MIN_B_SPAN = 300.0
_MAX_SITE_DISTANCE_MM = 20.0
# Conditions of QIBA's claim for FDG.
_UPTAKE_RANGE_MIN, _MAX_UPTAKE_DIFFERENCE_MIN = (55, 75), 10
_MIN_DIAMETER_MM, _MIN_SUV_MAX = 20.0, 4.0
# Conditions that do not apply to a study-specific coefficient.
_QIBA_ONLY_CONDITIONS = ("small-lesion", "not-fdg", "uptake-time")


@dataclass(frozen=True)
class Change:
    """The change of one lesion at one visit, relative to the visit at which it was first outlined.

    Attributes:
        percent: The relative change of each comparable measurement. ADC uses the shared b-values.
        adc: The earlier and later ADC, fitted to the shared b-values.
        exceeds_qiba: Whether the change in ADC or SUVmax exceeds QIBA's limit, or the course's own
            coefficient if it has one. None if no limit applies.
        verdict: The text for `exceeds_qiba`, or the reason that it is None.
        notes: Further remarks on the comparison.
        obstacles: The reasons why the verdict or the change is absent.
        difference: Later minus earlier, for the measurements that have no relative change.
        volume_interval: The 95% interval of the volume change, in percent.
        site_suv_peak: The SUVpeak of a distinct maximum at the site of a lesion that has no outline.
    """

    percent: dict[str, float] = field(default_factory=dict)
    adc: tuple[AdcFit, AdcFit] | None = None
    exceeds_qiba: bool | None = None
    verdict: str = ""
    notes: tuple[str, ...] = ()
    obstacles: tuple[Message, ...] = ()
    difference: dict[str, float] = field(default_factory=dict)
    volume_interval: tuple[float, float] | None = None
    site_suv_peak: float | None = None

    def format_measurement(self, name: str) -> str:
        """Format the change of the measurement `name`, or return "" if it has none."""
        if name in self.difference:
            return f"{self.difference[name]:+z.{QUANTITIES[name].decimals}f}".replace("-", "−")
        text = f"{self.percent[name]:+z.0f}%" if name in self.percent else ""
        if name == "volume_ml" and self.volume_interval:
            text += " ({:+z.0f} to {:+z.0f})".format(*self.volume_interval)
        return text.replace("-", "−")


def compute_change(course: Course, visit: Visit, name: str) -> Change:
    """Compare the lesion `name` at `visit` with its first outline in `course`. Empty if there is no pair."""
    first_visit, first_lesion = course.first_seen(name)
    lesion = visit.lesion(name)
    if lesion is None:
        return _describe_site(course, visit, name)
    if visit is first_visit:
        return Change()
    if obstacles := [
        *find_incomparabilities(first_visit, visit),
        *find_truncation(first_visit, name),
        *find_truncation(visit, name),
    ]:
        return Change(verdict=join_messages("No change is given.", obstacles), obstacles=tuple(obstacles))

    lesion_change = _compare_measurements(course, first_lesion, lesion, visit.status(name))
    obstacles = find_acquisition_differences(first_visit, visit) + find_misplacement(visit, name)
    shared = set(first_lesion.scan.modalities) & set(lesion.scan.modalities)
    if shared & {Modality.DWI, Modality.ADC}:
        key, subject = ADC, f"{course.organ} ADC"
        obstacles += _check_adc_conditions(lesion_change.percent, lesion_change.adc)
    elif Modality.PET in shared:
        key, subject = "suv_max", "FDG SUVmax"
        causes = _check_suv_conditions(lesion_change.percent, first_lesion) + find_uptake_differences(
            first_visit, visit, _UPTAKE_RANGE_MIN, _MAX_UPTAKE_DIFFERENCE_MIN
        )
        obstacles += [
            cause
            for cause in causes
            if not (key in course.repeatability and cause.code in _QIBA_ONLY_CONDITIONS)
        ]
    else:
        return replace(lesion_change, notes=tuple(find_misplacement(visit, name)))
    if obstacles:
        return replace(
            lesion_change, verdict=join_messages("No verdict.", obstacles), obstacles=tuple(obstacles)
        )

    low, high = get_change_limits(course, key)
    exceeds = not low <= lesion_change.percent[key] <= high
    source = (
        f"your repeatability coefficient for {QUANTITIES[key].label}"
        if key in course.repeatability
        else f"the QIBA limit for {subject}"
    )
    span = f"{high:.3g}%" if low == -high else f"{low:+.3g}% to {high:+.3g}%"
    verdict = f"{'Exceeds' if exceeds else 'Within'} {source} ({span})"
    if not (first_lesion.scan.study.scanner and lesion.scan.study.scanner):
        verdict += ", if scanner and protocol were the same: the files do not say"
    return replace(lesion_change, exceeds_qiba=exceeds, verdict=verdict + ".")


def _describe_site(course: Course, visit: Visit, name: str) -> Change:
    """Report the uptake at the site of the lesion `name`, which has no outline at `visit`."""
    if (site := measure_residual_uptake(course, visit, name)) is None:
        return Change()
    if site.low < site.high:
        return Change(
            notes=(f"The SUVpeak at its site is at most {site.high:.2f}, including adjacent tissue.",)
        )
    return Change(
        notes=(f"Uptake remains at its site, with SUVpeak {site.high:.2f}.",), site_suv_peak=site.high
    )


def get_change_limits(course: Course, name: str) -> tuple[float, float]:
    """Return the repeatability limits in percent of the measurement `name` (ADC or SUVmax) in `course`."""
    limit = course.repeatability.get(name, ADC_LIMITS[course.organ] if name == ADC else None)
    if limit is None:
        return SUV_MAX_LIMITS
    if name == ADC:
        return -limit, limit
    # SUV is log-normal, so its limits are symmetric on a log scale, as QIBA's are for a coefficient of 33%.
    return 100 * math.expm1(-limit / 100), 100 * math.expm1(limit / 100)


def compute_total_change(course: Course, visit: Visit) -> tuple[dict[str, float], Change]:
    """Return the total volume, TLG and Dmax of `visit`, and their change. Needs a baseline from `find`."""
    baseline = course.visits[0]
    if not (baseline.result.search and visit.result.scan.uptake.is_suv):
        return {}, Change()
    before, after = _compute_decided_totals(baseline), _compute_decided_totals(visit)
    undecided = [
        Message("undecided-regions", "Decide the undecided regions of {visit}.", visit=compared_visit.title)
        for compared_visit, values in {baseline: before, visit: after}.items()
        if "volume_ml" not in values
    ]
    if visit is baseline:
        return after, Change(verdict=join_messages("No total is given.", undecided) if undecided else "")
    obstacles = [*undecided, *find_incomparabilities(baseline, visit)]
    for compared_visit in (baseline, visit):
        obstacles += [
            cause
            for lesion in compared_visit.result.found
            for cause in find_truncation(compared_visit, lesion.name)
        ]
    unassessed_names = [
        name for name, track in visit.tracks.items() if not (visit.lesion(name) or track.is_gone)
    ]
    if obstacles := obstacles + [build_unassessed_message(name) for name in unassessed_names]:
        return after, Change(
            verdict=join_messages("No change is given.", obstacles), obstacles=tuple(obstacles)
        )
    return after, Change({key: 100 * (after[key] / before[key] - 1) for key in after if before.get(key)})


def _compute_decided_totals(visit: Visit) -> dict[str, float]:
    """Return the `TOTALS` of `visit`, without those that its undecided regions could change."""
    values = compute_result_totals(visit.result)
    return {key: values.get(key, 0.0) for key in TOTALS if key in values or not visit.result.undecided}


def build_unassessed_message(name: str) -> Message:
    """Return the message for the lesion `name`, which has no outline but is not known to have resolved."""
    return Message("unassessed", "{name} could not be assessed.", name=name)


def join_messages(lead: str, causes: Iterable[Message]) -> Message:
    """Join `lead` and `causes` into one message. Causes stay nested, so each interface can format them."""
    parts = {f"cause{number}": cause for number, cause in enumerate(dict.fromkeys(causes))}
    return Message("withheld", " ".join(["{lead}", *(f"{{{name}}}" for name in parts)]), lead=lead, **parts)


def _compare_measurements(course: Course, earlier: Lesion, later: Lesion, status: Status | None) -> Change:
    """Compute the changes from `earlier` to `later` in all comparable measurements, without a verdict."""
    before, after = earlier.measurements.as_dict(), later.measurements.as_dict()
    quantities = {
        name: quantity
        for name, quantity in QUANTITIES.items()
        if quantity.change and name in before and name in after
    }
    fits, notes = _fit_shared_b_values(earlier, later)
    excluded_groups = [QUANTITIES["volume_ml"].group] * (status == Status.CARRIED)  # its size is copied
    if {signal.b for signal in earlier.measurements.signals} != {
        signal.b for signal in later.measurements.signals
    }:
        excluded_groups += [HISTOGRAM, IVIM]
        notes += ("The ADC's histogram and IVIM are not compared, since they rest on other b-values.",)
    if earlier.scan.dwi or later.scan.dwi:
        quantities.pop(ADC, None)
    quantities = {
        name: quantity for name, quantity in quantities.items() if quantity.group not in excluded_groups
    }

    percent = {
        name: 100 * (after[name] / before[name] - 1)
        for name, quantity in quantities.items()
        if quantity.changes_in_percent and before[name] > 0
    }
    percent |= {ADC: 100 * (fits[1].adc_mm2_s / fits[0].adc_mm2_s - 1)} if fits else {}
    difference = {
        name: after[name] - before[name]
        for name, quantity in quantities.items()
        if not quantity.changes_in_percent
    }
    interval = None
    if "volume_ml" in percent and "volume_error_ml" in before.keys() & after.keys():
        interval = compute_volume_change_interval(
            earlier.measurements, later.measurements, course.repeatability.get("volume_ml")
        )
    return Change(percent, fits, notes=notes, difference=difference, volume_interval=interval)


def _fit_shared_b_values(
    earlier: Lesion, later: Lesion
) -> tuple[tuple[AdcFit, AdcFit] | None, tuple[str, ...]]:
    """Fit the ADC of `earlier` and `later` to their shared b-values, with a note if any are dropped."""
    before, after = earlier.measurements.signals, later.measurements.signals
    earlier_fit, later_fit = (
        fit_adc(before, [signal.b for signal in after]),
        fit_adc(after, [signal.b for signal in before]),
    )
    if not (earlier_fit and later_fit and earlier_fit.adc_mm2_s > 0):
        return None, ()
    note = f"ADC is compared on the shared b-values: {', '.join(f'{b:g}' for b in later_fit.b_values)}."
    return (earlier_fit, later_fit), (note,) * bool(
        {signal.b for signal in (*before, *after)} - {*earlier_fit.b_values, *later_fit.b_values}
    )


def _check_adc_conditions(percent: dict[str, float], fits: tuple[AdcFit, AdcFit] | None) -> list[Message]:
    if ADC not in percent:
        return [Message("no-shared-adc", "The visits have no ADC on two shared b-values.")]
    if fits and np.ptp(fits[1].b_values) < _MIN_B_SPAN:
        return [Message("narrow-b-values", "The shared b-values lie too close together.")]
    return []


def _check_suv_conditions(percent: dict[str, float], first_lesion: Lesion) -> list[Message]:
    if "suv_max" not in percent:
        return [Message("no-suv", "A visit has no SUV.")]
    diameter_mm, suv_max = (
        first_lesion.measurements.longest_diameter_mm or 0,
        first_lesion.measurements.suv_max or 0,
    )
    if diameter_mm >= _MIN_DIAMETER_MM and suv_max >= _MIN_SUV_MAX:
        return []
    template = (
        "The limit holds for a lesion that starts at {diameter_mm:g} mm and SUVmax {suv_max:g} or more."
    )
    return [Message("small-lesion", template, diameter_mm=_MIN_DIAMETER_MM, suv_max=_MIN_SUV_MAX)]


def find_incomparabilities(earlier: Visit, visit: Visit) -> list[Message]:
    """Return the reasons why no measurement of `visit` is comparable with `earlier`."""
    template = "The scan of {visit} may be another patient's. If it is not, add <same_patient=True>."
    unmatched_visits = [candidate for candidate in (earlier, visit) if candidate.same_patient is False]
    allowed = allow_all_but(Difference.REJECTED, Difference.TRACER)
    return [
        *(Message("other-patient", template, visit=candidate.name) for candidate in unmatched_visits),
        *find_conflicts(earlier.to_operand(), visit.to_operand(), allow=allowed),
        *filter(None, [find_body_size_mismatch(earlier, visit)]),
    ]


def find_truncation(visit: Visit, name: str) -> list[Message]:
    """Return a message if the scan's edge truncates the lesion `name` at `visit`."""
    lesion = visit.lesion(name)
    if not (lesion and Flag.SCAN_EDGE.is_in(lesion.flags)):
        return []
    return [
        Message("cut-lesion", "The edge of the scan cuts {name} at {visit}.", name=name, visit=visit.name)
    ]


def find_acquisition_differences(earlier: Visit, visit: Visit) -> list[Message]:
    """Return the acquisition differences between `earlier` and `visit` that void repeatability limits."""
    earlier_study, later_study = earlier.result.scan.study, visit.result.scan.study
    pairs = {
        "scanner": (earlier_study.scanner, later_study.scanner),
        "protocol": (earlier_study.protocol, later_study.protocol),
    }
    messages = [
        Message(
            f"other-{attribute}",
            "The {what} differs ({before}, then {after}).",
            what=attribute,
            before=before,
            after=after,
        )
        for attribute, (before, after) in pairs.items()
        if before and after and before != after
    ]
    return [
        *messages,
        *find_conflicts(earlier.to_operand(), visit.to_operand(), allow=allow_all_but(Difference.ORDER)),
    ]


def find_uptake_differences(
    earlier: Visit, visit: Visit, allowed_range: tuple[int, int], max_difference: int
) -> list[Message]:
    """Return the FDG conditions that `earlier` and `visit` violate.

    `allowed_range` bounds each uptake time and `max_difference` their difference, in minutes.
    """
    messages, times = [], []
    for compared_visit in (earlier, visit):
        uptake, build_message = compared_visit.result.scan.uptake, partial(Message, visit=compared_visit.name)
        if not may_be_fdg(uptake.tracer):
            messages.append(Message("not-fdg", "The tracer is {tracer}, not FDG.", tracer=uptake.tracer))
        if uptake.minutes is None:
            messages.append(
                build_message(
                    "unknown-uptake-time", "The uptake time of {visit} is unknown. Give <uptake_min>."
                )
            )
            continue
        times.append(minutes := round(uptake.minutes))
        if not allowed_range[0] <= minutes <= allowed_range[1]:
            template = "The uptake time of {visit} is {minutes} min, outside {least} to {most}."
            messages.append(
                build_message(
                    "uptake-time", template, minutes=minutes, least=allowed_range[0], most=allowed_range[1]
                )
            )
    if len(times) == 2 and abs(times[1] - times[0]) > max_difference:
        template = "The uptake times differ by more than {apart} min ({before}, then {after})."
        messages.append(
            Message("uptake-times-differ", template, apart=max_difference, before=times[0], after=times[1])
        )
    return messages


def find_misplacement(visit: Visit, name: str) -> list[Message]:
    """Return a message if the user's outline of `name` at `visit` is far from its registered site."""
    track, lesion = visit.tracks.get(name), visit.lesion(name)
    if not (track and lesion and track.site and track.status == Status.CORRECTED):
        return []
    site_distance_mm = compute_mask_distance_mm(lesion.mask, track.site)
    template = (
        "The outline of {name} lies {apart_mm:.0f} mm from its expected site, so it may be another lesion."
    )
    return [Message("misplaced", template, name=name, apart_mm=site_distance_mm)] * (
        site_distance_mm > _MAX_SITE_DISTANCE_MM
    )
