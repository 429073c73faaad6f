"""PERCIST 1.0 (Wahl et al., J Nucl Med 50:122S, 2009), assessed only where its conditions are met.

Response is measured from the baseline, and progression from the nadir: the best response so far. Some inputs
are intervals, such as the uptake at a site without an outline. The rules are applied to the best and the
worst case that those allow, and a category is given only if the two agree.
"""

from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from lesionfield.errors import Message
from lesionfield.longitudinal.changes import (
    build_unassessed_message,
    find_acquisition_differences,
    find_incomparabilities,
    find_misplacement,
    find_truncation,
    find_uptake_differences,
    join_messages,
)
from lesionfield.longitudinal.sites import Interval
from lesionfield.longitudinal.survey import (
    FocusState,
    get_reference_point,
    is_confirmed,
    is_near_mask,
    list_confirmed_lesions,
    list_foci,
    list_proposed_foci,
    list_site_foci,
    list_unresolved_foci,
    measure_residual_uptake,
)
from lesionfield.measurement.coverage import extract_masked_values, select_covered_voxels
from lesionfield.measurement.references import BLOOD_POOL_MM, LIVER_MM, SphereUptake, sul_in_sphere
from lesionfield.model import Lesion
from lesionfield.model.course import Course, Focus, Status, Visit
from lesionfield.model.lesion import SPHERE

_MIN_CHANGE_FRACTION, _MIN_CHANGE_SUL = 0.3, 0.8  # a change in the hottest SULpeak must reach both
_MIN_TLG_RISE = 0.75
_UPTAKE_RANGE_MIN, _MAX_UPTAKE_DIFFERENCE_MIN = (50, 70), 15
_MAX_RELATIVE_DIFFERENCE = 0.2  # of the doses, and of the liver means
_MAX_LIVER_DIFFERENCE_SUL = 0.3
_PLAUSIBLE_LIVER_SUL = (0.6, 4.0)
_MAX_LIVER_CV = 0.35  # noise alone gives 0.3 in a late scan
_MAX_OUTLINE_TO_FOCUS = 1.05  # an outline with a higher SUVpeak than its foci takes it from a normal organ
_MIN_BLOOD_TO_LIVER = 0.5  # bounds the blood pool where it has no reference sphere


class Category(StrEnum):
    """PERCIST's categories, and the union of the first two for uptake near the blood pool's level."""

    COMPLETE = "complete metabolic response"
    PARTIAL = "partial metabolic response"
    PARTIAL_OR_COMPLETE = "partial or complete metabolic response"
    STABLE = "stable metabolic disease"
    PROGRESSIVE = "progressive metabolic disease"


@dataclass(frozen=True)
class Percist:
    """The assessment of one visit.

    Attributes:
        category: None while anything is `missing`.
        reason: The finding that decides the category.
        missing: The unmet conditions.
        sul_peak: The hottest lesion's SULpeak at the baseline and at the visit, or None if it is unknown.
            They need not be the same lesion.
        liver: The liver reference at the baseline and at the visit.
    """

    category: Category | None
    reason: str
    missing: tuple[Message, ...]
    sul_peak: tuple[float | None, float | None] = (None, None)
    liver: tuple[SphereUptake | None, SphereUptake | None] = (None, None)

    @property
    def note(self) -> str:
        """The reason for the category, or for its absence."""
        return self.reason or join_messages("No category.", self.missing)

    @property
    def change_percent(self) -> float | None:
        """The change in the hottest lesion's SULpeak since the baseline."""
        before, after = self.sul_peak
        return 100 * (after / before - 1) if before and after is not None else None


def assess_percist(course: Course, visit: Visit) -> Percist | None:
    """Return the category of the later `visit`, or its unmet conditions. None without two PETs."""
    index = course.visits.index(visit)
    if index == 0 or not (course.visits[0].result.scan.pet and visit.result.scan.pet):
        return None
    undecided = frozenset(lesion.name for lesion in course.visits[0].result.undecided)
    spheres = frozenset(name for name in course.names if course.first_seen(name)[1].request.method == SPHERE)
    verdict = _assess_visit(course, index, spheres)
    if not undecided:
        return verdict
    # The baseline's undecided regions may all be lesions, or none.
    alternative = _assess_visit(course, index, spheres | undecided)
    if (verdict.category, verdict.sul_peak) == (alternative.category, alternative.sul_peak):
        return verdict
    template = "The baseline's undecided regions could change it. Decide them with 'lesionfield review'."
    missing = (
        Message("undecided-regions", template),
        *(cause for cause in verdict.missing if cause in alternative.missing),
    )
    peaks = verdict.sul_peak if verdict.sul_peak == alternative.sul_peak else (None, None)
    return Percist(None, "", missing, peaks, verdict.liver)


def _assess_visit(course: Course, index: int, ignored: frozenset[str]) -> Percist:
    """Assess visit `index` of `course`, with the lesions named in `ignored` taken as normal uptake."""
    visit = course.visits[index]
    baseline, current = _VisitUptake(course, course.visits[0], ignored), _VisitUptake(course, visit, ignored)
    if names := [uptake.visit.name for uptake in (baseline, current) if not uptake.lean_factor]:
        template = (
            "There is no SUL at {visit}: it needs an SUV, and the weight, height and sex. "
            "Give <weight_kg> and <height_cm> where the files lack them."
        )
        return Percist(None, "", (Message("no-sul", template, visit=names[0]),))
    if obstacles := find_incomparabilities(baseline.visit, visit):
        return Percist(None, "", tuple(obstacles))

    withheld = Percist(
        None, "", (), (baseline.known_peak, current.known_peak), (baseline.liver, current.liver)
    )
    missing, unanswered = _check_comparability(baseline, current), _check_new_lesion_answers(course, visit)
    if visit.new_lesions and not (missing or unanswered):  # the hottest lesion is then irrelevant
        return replace(withheld, category=Category.PROGRESSIVE, reason="There is a new lesion.")
    missing += [*baseline.unaccounted, *current.unaccounted]
    if baseline.liver and baseline.hottest.high < (
        minimum := 1.5 * baseline.liver.mean + 2 * baseline.liver.sd
    ):
        template = "No baseline lesion is measurable (SULpeak {peak:.2f}, under {least:.2f})."
        missing.append(Message("not-measurable", template, peak=baseline.hottest.high, least=minimum))
    if missing:
        return replace(withheld, missing=(*unanswered, *missing))

    earlier = [
        uptake
        for earlier_visit in course.visits[1:index]
        if (uptake := _VisitUptake(course, earlier_visit, ignored)).lean_factor
        and not find_incomparabilities(baseline.visit, earlier_visit)
    ]
    comparable = [
        uptake for uptake in earlier if not (_check_comparability(uptake, current) or uptake.unaccounted)
    ]
    category, reason = _combine_cases([baseline, *comparable], current)
    if category is Category.PROGRESSIVE:  # no further finding could change it
        return replace(
            withheld, category=category, reason=join_messages(reason, _describe_exclusions(current))
        )
    template = "SULpeak has risen since {visit}, but that scan does not compare with this one."
    missing = unanswered + [
        Message("unsound-nadir", template, visit=uptake.visit.name)
        for uptake in earlier
        if uptake not in comparable and _is_progression(uptake.hottest.high, current.hottest.high)
    ]
    if category is None:
        missing += _explain_disagreement(current)
    if missing:
        return replace(withheld, missing=tuple(missing))
    remarks = _describe_exclusions(current)
    if visit.new_lesions is None:
        text = "Nobody has confirmed that there is no new lesion."
        remarks.append(Message("no-proposal", text if remarks else f"The search saw no new lesion. {text}"))
    return replace(withheld, category=category, reason=join_messages(reason, remarks))


def _combine_cases(earlier: list[_VisitUptake], current: _VisitUptake) -> tuple[Category | None, str]:
    """Return the category of `current` that its best and worst case share, or None, with the reason."""
    (best, best_reason), (worst, worst_reason) = (
        _classify_response(earlier, current, is_worst_case=is_worst_case) for is_worst_case in (False, True)
    )
    if best is worst:
        return worst, best_reason if worst is Category.PROGRESSIVE else worst_reason
    if (best, worst) != (Category.COMPLETE, Category.PARTIAL):
        return None, ""
    if current.blood_pool is None and current.hottest.high <= current.liver_sul:
        template = "{moved} It is below the liver's, and the blood pool tells which. Give <blood_pool>."
        return Category.PARTIAL_OR_COMPLETE, Message("no-blood-pool", template, moved=worst_reason)
    remark = "The remaining uptake cannot be distinguished from background, blood or adjacent tissue."
    return Category.PARTIAL_OR_COMPLETE, f"{worst_reason} {remark}"


def _classify_response(
    earlier: list[_VisitUptake], current: _VisitUptake, *, is_worst_case: bool
) -> tuple[Category, str]:
    """Apply the first matching rule to `current`, given the `earlier` visits, baseline first."""
    baseline, course = earlier[0], current.course
    peaks = {name: peak.high if is_worst_case else peak.low for name, peak in current.peaks.items()}
    hottest, baseline_sul = max(peaks.values(), default=0.0), baseline.hottest.high
    for lesion in current.lesions:
        if lesion.name not in baseline.peaks and course.first_seen(lesion.name)[0].new_lesions:
            return Category.PROGRESSIVE, f"{lesion.name} has appeared since the baseline."
    if hottest <= (blood_sul := current.blood_level.low if is_worst_case else current.blood_level.high):
        reference = "the blood pool" if current.blood_pool else "half the liver's mean"
        return Category.COMPLETE, f"No lesion's site is hotter than {reference} (SUL {blood_sul:.2f})."

    levels = {uptake: uptake.level.low if is_worst_case else uptake.level.high for uptake in earlier}
    nadir, since_baseline = min(levels, key=levels.__getitem__), _describe_change(baseline_sul, hottest)
    if _is_progression(levels[nadir], hottest):
        if nadir is baseline:
            return Category.PROGRESSIVE, f"SULpeak {since_baseline}."
        return Category.PROGRESSIVE, (
            f"SULpeak {_describe_change(levels[nadir], hottest)} from the best response, at "
            f"{nadir.visit.name}. From the baseline it {since_baseline}."
        )
    for uptake in (nadir, baseline):
        has_not_fallen = hottest >= max(uptake.hottest.high, current.liver_sul)
        if has_not_fallen and (rise := _compute_tlg_rise(uptake, current)) >= _MIN_TLG_RISE:
            since = "the baseline" if uptake is baseline else uptake.visit.name
            return Category.PROGRESSIVE, (
                f"TLG rose by {rise:.0%} since {since}, and SULpeak did not fall. "
                f"From the baseline it {since_baseline}."
            )

    if hottest > min((1 - _MIN_CHANGE_FRACTION) * baseline_sul, baseline_sul - _MIN_CHANGE_SUL):
        return Category.STABLE, f"SULpeak {since_baseline}."
    for name, before in baseline.peaks.items():
        if peaks.get(name, 0.0) > (1 + _MIN_CHANGE_FRACTION) * before.high:
            return Category.STABLE, (
                f"SULpeak {since_baseline}, but that of {name} {_describe_change(before.high, peaks[name])}, "
                "which rules out a partial response. Check whether it is unequivocal progression."
            )
    return Category.STABLE if is_worst_case and current.rising_foci else Category.PARTIAL, (
        f"SULpeak {since_baseline}."
    )


def _is_progression(before: float, after: float) -> bool:
    return after >= max((1 + _MIN_CHANGE_FRACTION) * before, before + _MIN_CHANGE_SUL)


def _describe_change(before: float, after: float) -> str:
    percent = f"{abs(after / before - 1):.0%} and " if before > 0 else ""
    return f"{'rose' if after > before else 'fell'} by {percent}{abs(after - before):.1f} SUL"


def _compute_tlg_rise(earlier: _VisitUptake, current: _VisitUptake) -> float:
    """Return the fractional rise in TLG from `earlier` to `current`, over the lesions of `earlier`."""
    before = sum(lesion.measurements.tlg_lean_g or 0 for lesion in earlier.lesions)
    after = sum(
        _compute_matched_tlg(earlier_lesion, lesion)
        for earlier_lesion in earlier.lesions
        if (lesion := current.visit.lesion(earlier_lesion.name))
    )
    return after / before - 1 if before > 0 else 0.0


def _compute_matched_tlg(earlier: Lesion, lesion: Lesion) -> float:
    """Return the TLG of `lesion` above the fraction of its peak at which `earlier` was outlined.

    At a fixed threshold, a lesion that only brightens also gets a larger outline. That is not growth.
    """
    before, after, pet = earlier.measurements, lesion.measurements, lesion.scan.primary_image()
    if not (before.suv_min and before.suv_peak and after.suv_peak):
        return after.tlg_lean_g or 0.0
    voxels, _ = select_covered_voxels(lesion.mask, pet.grid)
    assert voxels is not None
    values = extract_masked_values(pet, voxels)
    is_matched = values >= before.suv_min * after.suv_peak / before.suv_peak
    return (after.tlg_lean_g or 0.0) * float(values[is_matched].sum() / values.sum())


def _explain_disagreement(current: _VisitUptake) -> list[Message]:
    """Return what leaves the best and the worst case of `current` in different categories."""
    template = (
        "{name} has no outline, and its site cannot be separated from adjacent uptake "
        "(SULpeak up to {peak:.2f}). Outline what remains of it."
    )
    undecided_template = "{name} is undecided at {visit}. Include it with 'lesionfield review'."
    messages = [
        Message("undecided-regions", undecided_template, name=name, visit=current.visit.name)
        if current.visit.lesion(name)
        else Message("hot-site", template, name=name, peak=peak.high)
        for name, peak in current.peaks.items()
        if peak.low < peak.high and peak.high > current.liver_sul
    ]
    if current.rising_foci:
        finding = "has risen by over 30%"
        messages.append(current.describe_foci("rising-uptake", finding, current.rising_foci))
    text = "The category depends on uptake near the level of the background. Check each lesion's outlines."
    return messages or [Message("ambiguous-response", text)]


def _describe_exclusions(current: _VisitUptake) -> list[Message]:
    """Describe the foci of `current` that the category leaves out: dismissed ones, and rebounding marrow."""
    templates = {
        FocusState.DISMISSED: ("dismissed-uptake", "You dismissed {foci}. <restore_uptake> undoes that."),
        FocusState.MARROW: (
            "diffuse-marrow",
            "Uptake along the spine rose diffusely, so {foci} counted as marrow.",
        ),
    }
    return [
        Message(code, template, foci=_summarise_foci(foci))
        for state, (code, template) in templates.items()
        if (foci := list_foci(current.course, current.visit, state))
    ]


def _summarise_foci(foci: list[Focus]) -> str:
    hottest = f"SUVmax {foci[0].suv_max:.1f} at {foci[0].position}"
    return f"1 focus ({hottest})" if len(foci) == 1 else f"{len(foci)} foci (the hottest has {hottest})"


def _check_comparability(earlier: _VisitUptake, current: _VisitUptake) -> list[Message]:
    """Return PERCIST's conditions on scanner, uptake time, dose and liver that the two visits violate."""
    visits = earlier.visit, current.visit
    messages = find_acquisition_differences(*visits)
    messages += find_uptake_differences(*visits, _UPTAKE_RANGE_MIN, _MAX_UPTAKE_DIFFERENCE_MIN)
    before, after = (visit.result.scan.uptake.dose_mbq for visit in visits)
    if before and after and abs(after - before) > _MAX_RELATIVE_DIFFERENCE * before:
        template = "The doses differ by over 20% ({before:.0f} MBq, then {after:.0f})."
        messages.append(Message("doses-differ", template, before=before, after=after))
    for uptake in (earlier, current):
        name, liver = uptake.visit.name, uptake.liver
        if liver is None:
            template = "There is no liver reference at {visit}. Give <liver>."
            messages.append(Message("no-liver", template, visit=name))
        elif (
            not _PLAUSIBLE_LIVER_SUL[0] <= liver.mean <= _PLAUSIBLE_LIVER_SUL[1]
            or liver.sd > _MAX_LIVER_CV * liver.mean
        ):
            template = "The reference of {visit} is not like liver (SUL {mean:.2f} ± {sd:.2f})."
            messages.append(Message("not-liver", template, visit=name, mean=liver.mean, sd=liver.sd))
    if earlier.liver and current.liver:
        before, after = earlier.liver.mean, current.liver.mean
        if abs(after - before) > min(
            _MAX_LIVER_DIFFERENCE_SUL, _MAX_RELATIVE_DIFFERENCE * max(before, after)
        ):
            template = "The liver differs by over 20% or 0.3 SUL ({before:.2f}, then {after:.2f})."
            messages.append(Message("livers-differ", template, before=before, after=after))
    return messages


def _check_new_lesion_answers(course: Course, visit: Visit) -> list[Message]:
    """Return the missing or contradicted `new_lesions` answers, at `visit` and where its lesions began."""
    first_visits = {course.first_seen(lesion.name)[0] for lesion in visit.result.found}
    messages = []
    for checked in (later for later in course.visits[1:] if later is visit or later in first_visits):
        added = [name for name, track in checked.tracks.items() if track.status == Status.NEW]
        proposal_count = len(list_proposed_foci(course, checked)) + sum(
            track.status == Status.PROPOSED for track in checked.tracks.values()
        )
        if checked.new_lesions is None and (added or proposal_count or checked.survey is None):
            template = "Your answer on new lesions at {visit} is missing{proposed}. Give <new_lesions>."
            proposed = f": {proposal_count} {'is' if proposal_count == 1 else 'are'} proposed" * bool(
                proposal_count
            )
            messages.append(Message("new-lesions-unsaid", template, visit=checked.name, proposed=proposed))
        elif added and not checked.new_lesions:
            template = "{name} is first outlined at {visit}, but the answer on new lesions there is no."
            messages.append(Message("new-lesions-denied", template, name=added[0], visit=checked.name))
    return messages


@dataclass(eq=False)
class _VisitUptake:
    """The inputs of PERCIST at one visit, in SUL. The lesions named in `ignored` do not count."""

    course: Course
    visit: Visit
    ignored: frozenset[str]

    @property
    def lean_factor(self) -> float:
        """The ratio of SUL to SUV, or 0 if the scan has no SUL."""
        uptake = self.visit.result.scan.uptake
        return (uptake.is_suv and uptake.lean_factor) or 0.0

    @cached_property
    def liver(self) -> SphereUptake | None:
        return self._measure_reference("liver", LIVER_MM)

    @cached_property
    def blood_pool(self) -> SphereUptake | None:
        return self._measure_reference("blood_pool", BLOOD_POOL_MM)

    def _measure_reference(self, name: str, diameter_mm: float) -> SphereUptake | None:
        centre = get_reference_point(self.visit, name)
        return sul_in_sphere(self.visit.result.scan, centre, diameter_mm) if centre else None

    @property
    def liver_sul(self) -> float:
        return self.liver.mean if self.liver else 0.0

    @property
    def blood_level(self) -> Interval:
        """The SUL up to which a site is surely, and possibly, at the level of blood and under the liver's."""
        if (blood := self.blood_pool) is None:
            return Interval(_MIN_BLOOD_TO_LIVER * self.liver_sul, self.liver_sul)
        return Interval(min(blood.mean, self.liver_sul), min(blood.mean + 2 * blood.sd, self.liver_sul))

    @cached_property
    def lesions(self) -> list[Lesion]:
        lesions = list_confirmed_lesions(self.course, self.visit)
        return [lesion for lesion in lesions if lesion.name not in self.ignored]

    @cached_property
    def names(self) -> list[str]:
        """The lesions that must be accounted for: those with an outline here, and those of earlier visits."""
        earlier_names = (
            name for name in self.course.names if name in self.visit.tracks and name not in self.ignored
        )
        names = [lesion.name for lesion in self.lesions]
        return list(
            dict.fromkeys([*names, *(name for name in earlier_names if is_confirmed(self.course, name))])
        )

    @cached_property
    def peaks(self) -> dict[str, Interval]:
        """The SULpeak of each of `names` that can be measured."""
        return {name: peak for name in self.names if (peak := self._measure_peak(name))}

    def _measure_peak(self, name: str) -> Interval | None:
        if lesion := self.visit.lesion(name):
            if (peak := lesion.measurements.sul_peak) is None:
                return None
            # A lesion can break up, and leave its hottest part outside its outline.
            foci = list_site_foci(self.course, self.visit, name)
            masks = [other.mask for other in self.visit.result.found]
            fragments = [focus for focus in foci if not is_near_mask(focus.peak_mm, masks)]
            peak = max([peak, *(self.lean_factor * focus.suv_peak for focus in fragments)])
            # An outline that only became undecided here may have run into normal uptake.
            first_visit, first_lesion = self.course.first_seen(name)
            is_uncertain = (
                lesion in self.visit.result.undecided and first_lesion not in first_visit.result.undecided
            )
            site_peak = max((self.lean_factor * focus.suv_peak for focus in foci), default=0.0)
            return Interval(min(site_peak, peak) if is_uncertain else peak, peak)
        site = measure_residual_uptake(self.course, self.visit, name)
        return site and Interval(self.lean_factor * site.low, self.lean_factor * site.high)

    @cached_property
    def hottest(self) -> Interval:
        return Interval(*map(max, zip((0.0, 0.0), *self.peaks.values(), strict=True)))

    @property
    def level(self) -> Interval:
        """The SULpeak from which a later rise is counted, including background up to the liver's."""
        low, high = self.hottest
        return Interval(max(low, min(high, self.liver_sul)), high)

    @property
    def known_peak(self) -> float | None:
        """The hottest lesion's SULpeak, unless other uptake may be hotter or may contribute to it."""
        low, high = self.level
        return high if self.peaks and not self.unaccounted and low == high else None

    @cached_property
    def foci(self) -> list[Focus]:
        return list_unresolved_foci(self.course, self.visit)

    @cached_property
    def rising_foci(self) -> list[Focus]:
        """The unresolved foci that would rule out a partial response if they were lesions."""
        return [
            focus
            for focus in self.foci
            if not focus.is_new
            and focus.baseline_suv_peak is not None
            and focus.suv_peak > (1 + _MIN_CHANGE_FRACTION) * focus.baseline_suv_peak
        ]

    def describe_foci(self, code: str, finding: str, foci: list[Focus]) -> Message:
        """Return the message `code`, which asks for a decision on `foci` because of `finding`."""
        return Message(
            code,
            "At {visit}, uptake without an outline {finding}: SULpeak {peak:.2f} at {position}{more}. "
            "Outline it if it is a lesion. If it is not, give <normal_uptake>.",
            visit=self.visit.name,
            finding=finding,
            peak=self.lean_factor * foci[0].suv_peak,
            position=foci[0].position,
            more=f", and {len(foci) - 1} more" * (len(foci) > 1),
        )

    def _includes_organ(self, lesion: Lesion) -> bool:
        """Return whether `lesion` contains a focus, but has its SULpeak in a hotter normal organ."""
        foci = self.visit.survey.foci if self.visit.survey else ()
        peaks = [focus.suv_peak for focus in foci if is_near_mask(focus.peak_mm, [lesion.mask])]
        return bool(peaks) and (lesion.measurements.suv_peak or 0) > _MAX_OUTLINE_TO_FOCUS * max(peaks)

    @cached_property
    def unaccounted(self) -> list[Message]:
        """The reasons why the hottest of `peaks` may not be the hottest lesion."""
        messages = []
        for name in self.names:
            messages += find_truncation(self.visit, name) + find_misplacement(self.visit, name)
            if name not in self.peaks:
                no_peak = Message("no-sul-peak", "{name} has no SULpeak.", name=name)
                messages.append(no_peak if self.visit.lesion(name) else build_unassessed_message(name))
        template = "At {visit}, the outline of {name} includes a hotter normal organ. Correct it."
        messages += [
            Message("organ-in-outline", template, visit=self.visit.name, name=lesion.name)
            for lesion in self.lesions
            if self._includes_organ(lesion)
        ]
        if hotter := [focus for focus in self.foci if self.lean_factor * focus.suv_peak > self.hottest.high]:
            messages.append(self.describe_foci("hotter-uptake", "is hotter than any lesion", hotter))
        return messages
