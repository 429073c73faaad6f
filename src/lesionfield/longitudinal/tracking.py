"""Tracking of lesions from each visit into the later ones, preserving manual edits."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np

from lesionfield.errors import COMMAND_FORMATTER, Message, Refusal
from lesionfield.longitudinal import threshold_tracking
from lesionfield.longitudinal.changes import find_misplacement
from lesionfield.longitudinal.identity import (
    apply_earlier_identities,
    apply_earlier_names,
    generate_unused_names,
    match_default_names,
)
from lesionfield.longitudinal.propagation import propagate_outline, propagate_request
from lesionfield.longitudinal.redetection import (
    Detection,
    compute_equivalent_radius_mm,
    redetect_lesion,
    select_modality,
)
from lesionfield.longitudinal.survey import is_normal_uptake, survey_course
from lesionfield.longitudinal.visit_matching import VisitRegistrar, find_identity_mismatch, transform_point
from lesionfield.model import (
    Lesion,
    MaskSource,
    Modality,
    Prompt,
    Request,
    Result,
    Review,
    Scan,
    Segmentation,
    Volume,
)
from lesionfield.model.course import Course, Status, Track, Visit
from lesionfield.model.flags import Flag
from lesionfield.model.grid import Point
from lesionfield.model.lesion import IMPORTED, SPHERE
from lesionfield.registration import transform_points
from lesionfield.segmentation.detection.search import set_undecided
from lesionfield.segmentation.registry import is_learned

_MAX_RESIDUAL_ELONGATION = 1.3  # the ratio of a residual mass's diameter to the earlier lesion's
_MIN_TERRITORY_FRACTION = 0.6
_NEIGHBOUR_MM = 40.0  # more distant lesions do not affect each other's outlines

REMOVED_NOTE = Message("removed", "It was removed from this visit. Add <overwrite=True> to seek it again.")
_EMPTY_CLICK_NOTE = "The click on it found no lesion."
_UNALIGNED_NOTE = "The scan could not be aligned with the earlier one."
_OUTSIDE_NOTE = "Its site is not wholly within this scan."
_UNDETECTED_NOTE = "Nothing stands out at its site."
_LOW_CONTRAST_NOTE = (
    "It does not stand out enough to be sought, even where it was outlined. Outline it yourself."
)
_SPHERE_NOTE = "The sphere was placed by registration. Check its position."
_CARRIED_NOTE = "It does not stand out, so its outline was carried over by registration. Check its place."
_LEAKAGE_NOTE = "Something shows at its site, but its outline ran into other tissue. Outline it yourself."
_OVERSIZE_NOTE = "Its outline is much larger than the spot that stands out. Check it."
_BELOW_THRESHOLD_NOTE = "No region at its site meets the baseline's rule."
_PROPOSED_NOTE = "It meets the baseline's rule, and lies at the site of no earlier lesion."
_RESIDUAL_MASS_NOTE = "No uptake stands out at its site. A mass remains on CT."

Origins = tuple[Lesion, ...]
"""The outlines that a lesion is tracked from: its first, and the user's latest correction if any."""


class Segmenter(Protocol):
    """Segments the lesions of one scan."""

    def resume(self, result: Result) -> None:
        """Adopt the outlines of `result`."""

    def adopt(self, requests: Sequence[Request], outlines: Sequence[Segmentation]) -> None:
        """Use `outlines` as the results of `requests`."""

    def run(self, requests: Sequence[Request]) -> Result:
        """Segment and measure `requests`."""


def track_course(
    course: Course,
    create_segmenter: Callable[[Scan], Segmenter],
    aligner: VisitRegistrar,
    *,
    afresh: bool = False,
) -> Course:
    """Return `course` with each lesion tracked from its first visit into all later ones.

    Manual outlines are never changed. An automatic one is kept until one of its origins changes, and a
    removed one stays removed, unless `afresh` is set. An unchanged visit keeps its `result` object.
    """
    baseline, *later = course.visits
    origins: dict[str, Origins] = {lesion.name: (lesion,) for lesion in baseline.result.found}
    free_names = generate_unused_names(course)
    visits = [baseline]
    for visit in later:
        visit = apply_earlier_names(visit, visits, free_names)
        if visit.same_patient is None:
            visit = replace(visit, same_patient=find_identity_mismatch(baseline, visit, aligner) is None)
        if not visit.tracks and visit.same_patient:
            visit = match_default_names(visit, origins, aligner, free_names)
        tracker = _VisitTracker(course, visit, origins, create_segmenter, aligner)
        visits.append(visit := apply_earlier_identities(tracker.run(free_names, afresh), visits))
        for lesion in visit.result.found if visit.same_patient else ():
            if lesion.name not in origins:
                origins[lesion.name] = (lesion,)
            elif _is_valid_correction(visit, lesion):
                origins[lesion.name] = (origins[lesion.name][0], lesion)
    return survey_course(replace(course, visits=tuple(visits)), aligner)


def _is_valid_correction(visit: Visit, lesion: Lesion) -> bool:
    """Return whether `lesion` is a manual correction at `visit` that is untruncated and at its site."""
    is_doubtful = (
        find_misplacement(visit, lesion.name)
        or Flag.SCAN_EDGE.is_in(lesion.flags)
        or visit.result.review == Review.REJECTED
    )
    return visit.status(lesion.name) == Status.CORRECTED and not is_doubtful


class _VisitTracker:
    """Updates the `automatic_lesions` of one visit. Its `manual_lesions` are never changed."""

    def __init__(
        self,
        course: Course,
        visit: Visit,
        origins: Mapping[str, Origins],
        create_segmenter: Callable[[Scan], Segmenter],
        aligner: VisitRegistrar,
    ) -> None:
        baseline, self.model = course.visits[0], course.model
        self.baseline, self.visit, self.scan, self.origins = baseline, visit, visit.result.scan, origins
        self.create_segmenter, self.segmenter, self.aligner = (
            create_segmenter,
            create_segmenter(self.scan),
            aligner,
        )
        self.rule = baseline.result.search if self.scan.uptake.is_suv and visit.same_patient else None
        self.threshold_lesions = [
            origin
            for origin, *_ in origins.values()
            if self.rule and threshold_tracking.meets_rule(origin, self.rule)
        ]
        self.manual_lesions: dict[str, Lesion] = {}
        self.automatic_lesions: dict[str, Lesion] = {}
        self.has_searched = False
        undecided = {lesion for other in course.visits for lesion in other.result.undecided}
        self.undecided_names = {name for name, (origin, *_) in origins.items() if origin in undecided}
        for lesion in visit.result.lesions:
            track = visit.tracks.get(lesion.name) or visit.dormant.get(lesion.name)
            automatic_track = track.searched if track else None
            (
                self.automatic_lesions
                if automatic_track and automatic_track.outlined == lesion.digest
                else self.manual_lesions
            )[lesion.name] = lesion
        self.segmenter.resume(visit.result)

    def run(self, free_names: Iterator[str], afresh: bool) -> Visit:
        previous_tracks = {**self.visit.dormant, **self.visit.tracks}
        untracked = {
            name: self.automatic_lesions.pop(name)
            for name in list(self.automatic_lesions)
            if name not in self.origins
        }
        tracks = {name: self._track_lesion(name, origins, afresh) for name, origins in self.origins.items()}
        tracks |= {
            name: Track(Status.NEW)
            for name, lesion in self.manual_lesions.items()
            if name not in tracks and lesion.found
        }
        dormant = {
            name: replace(track, status=Status.REMOVED, note=REMOVED_NOTE, overruled=track.searched)
            for name, track in previous_tracks.items()
            if track.status in (Status.REMOVED, Status.PROPOSED)
            and not (afresh or name in tracks or name in untracked)
        }
        if self.rule:
            proposed = {
                name: lesion for name, lesion in untracked.items() if not previous_tracks[name].source
            }
            if self.has_searched or afresh or len(proposed) < len(untracked):
                proposed = self._propose_lesions(proposed, dormant, free_names)
            self.automatic_lesions |= proposed
            tracks |= {
                name: Track(Status.PROPOSED, lesion.centre_mm, _PROPOSED_NOTE)
                for name, lesion in proposed.items()
            }
        visit = replace(self.visit, result=self._build_result())
        for name in self.automatic_lesions:  # a neighbour found later may have taken some voxels
            if lesion := visit.lesion(name):
                tracks[name] = replace(tracks[name], outlined=lesion.digest)
        return replace(visit, tracks=tracks, dormant=dormant)

    def _propose_lesions(
        self, earlier: Mapping[str, Lesion], removed: Mapping[str, Track], free_names: Iterator[str]
    ) -> dict[str, Lesion]:
        """Return the regions that meet the rule, except those already outlined, `removed` or normal."""
        assert self.rule is not None
        all_lesions = [
            lesion
            for lesion in (*self.manual_lesions.values(), *self.automatic_lesions.values())
            if lesion.found
        ]
        names, requests = {lesion.request.prompt.at: name for name, lesion in earlier.items()}, []
        sites = [track.site for track in removed.values() if track.site and not track.source]
        for spot in self._assignment.unclaimed:
            baseline_position = self.aligner.map_to_earlier(self.baseline.result.scan, self.scan, spot.peak)
            if not (
                any(_overlaps_mask(lesion, spot.mask) for lesion in all_lesions)
                or any(np.allclose(site, spot.centre_mm, atol=0.1) for site in sites)
                or is_normal_uptake(self.visit, spot.peak)
                or (baseline_position and is_normal_uptake(self.baseline, baseline_position))
            ):
                requests.append(
                    threshold_tracking.build_region_request(
                        names.get((spot.peak,)) or next(free_names), spot, self.rule
                    )
                )
        decided = {name for name, lesion in earlier.items() if not lesion.request.undecided}
        requests = [
            replace(request, undecided=False) if request.name in decided else request for request in requests
        ]
        return {lesion.name: lesion for lesion in self.segmenter.run(requests).found}

    @cached_property
    def _assignment(self) -> threshold_tracking.RegionAssignment:
        """The assignment of the rule's regions to the lesions that it tracks."""
        assert self.rule is not None
        footprints = {
            lesion.name: Volume(lesion.mask.grid.moved(transform), lesion.mask.array)
            for lesion in self.threshold_lesions
            if (transform := self.aligner.find_local_transform(lesion, self.scan)) is not None
        }
        return threshold_tracking.assign_regions(self.scan, footprints, self.rule)

    def _track_lesion(self, name: str, origins: Origins, afresh: bool) -> Track:
        input_digest = self._compute_input_digest(origins)
        dormant = self.visit.dormant.get(name)
        previous = self.visit.tracks.get(name) or (
            dormant if dormant and dormant.source == input_digest else None
        )
        automatic_track = previous.searched if previous else None
        is_current = automatic_track is not None and automatic_track.source == input_digest and not afresh
        manual_lesion = self.manual_lesions.get(name)
        if manual_lesion and manual_lesion.found:
            site = (
                previous.site
                if previous and previous.source == input_digest
                else self._find_site(origins[-1])
            )
            return Track(Status.CORRECTED, site, source=input_digest, overruled=automatic_track)

        # The automatic track and its outline are stored together, so a missing outline is a manual removal.
        was_outlined = previous is not None and (
            previous.status == Status.CORRECTED or bool(automatic_track and automatic_track.outlined)
        )
        is_removed = was_outlined and name not in self.automatic_lesions and not afresh
        if automatic_track is None or not (is_current or (is_removed and automatic_track.outlined)):
            self.automatic_lesions.pop(name, None)
            automatic_track = replace(
                self._search_lesion(origins, keep=not (manual_lesion or is_removed)), source=input_digest
            )
        if manual_lesion:
            return Track(
                Status.NOT_FOUND,
                automatic_track.site,
                _EMPTY_CLICK_NOTE,
                automatic_track.quiet,
                input_digest,
                overruled=automatic_track,
            )
        if is_removed and automatic_track.outlined:
            return Track(
                Status.REMOVED,
                automatic_track.site,
                REMOVED_NOTE,
                source=input_digest,
                overruled=automatic_track,
            )
        return automatic_track

    def _compute_input_digest(self, origins: Origins) -> str:
        """Digest the inputs of a search from `origins`. Under a rule they include all the rule's lesions."""
        if not self.visit.same_patient:
            return ""
        rule_digests = (
            [lesion.digest for lesion in self.threshold_lesions]
            if origins[0] in self.threshold_lesions
            else []
        )
        extra_inputs = "".join([*rule_digests, self.model or ""])
        return " ".join(
            [
                *(origin.digest for origin in origins),
                *[f"{zlib.crc32(extra_inputs.encode()):08x}"] * bool(extra_inputs),
            ]
        )

    def _find_site(self, origin: Lesion) -> Point | None:
        transform = self.aligner.find_local_transform(origin, self.scan) if self.visit.same_patient else None
        return None if transform is None else transform_point(origin.centre_mm, transform)

    def _search_lesion(self, origins: Origins, *, keep: bool) -> Track:
        """Search for a lesion from the latest of `origins`, falling back to the first."""
        if not self.visit.same_patient:
            return Track(Status.NOT_FOUND, note="The scan may be another patient's.")
        self.has_searched = True
        for origin in origins[:1] if origins[0] in self.threshold_lesions else reversed(origins):
            track, lesions = self._search_from(origin)
            if lesions:
                if origin.name in self.undecided_names:
                    lesions = [*lesions[:-1], set_undecided(lesions[-1], True)]
                self.automatic_lesions |= {
                    lesion.name: lesion
                    for lesion in lesions
                    if keep and lesion.name not in self.manual_lesions
                }
                return replace(track, outlined=lesions[-1].digest)
        return track

    def _search_from(self, origin: Lesion) -> tuple[Track, Sequence[Lesion]]:
        """Return the track of `origin` and, if it was outlined, its updated neighbours followed by itself."""
        scan, uses_threshold = self.scan, origin in self.threshold_lesions
        transform = self.aligner.find_local_transform(origin, scan)
        if transform is None:
            return Track(Status.NOT_FOUND, note=_UNALIGNED_NOTE), ()
        site, grids = transform_point(origin.centre_mm, transform), (scan.grid, scan.primary_image().grid)
        if not all(grid.contains(site) for grid in grids):
            return Track(Status.OUTSIDE, site, _OUTSIDE_NOTE), ()
        corners = transform_points(transform, origin.mask.trimmed().grid.corners())
        is_fully_in_view = all(grid.contains(corner) for grid in grids for corner in corners)
        note = ""
        if origin.request.method == SPHERE:
            return self._carry_sphere(origin, transform, site)
        if uses_threshold and origin.name in self._assignment.requests:
            lesions, note = self._segment_with_neighbours(
                self._assignment.requests[origin.name], origin, site
            )
            return Track(Status.FOUND if lesions else Status.NOT_FOUND, site, note), lesions
        if not uses_threshold and origin.request.imported and is_fully_in_view and not _is_detectable(origin):
            lesions, note = self._segment_with_neighbours(
                propagate_outline(origin, scan, transform), origin, site
            )
            return Track(
                Status.CARRIED if lesions else Status.NOT_FOUND, site, note or _CARRIED_NOTE
            ), lesions
        if not uses_threshold:
            lesions, note = self._redetect_and_segment(origin, transform, site)
            if lesions:
                return Track(Status.FOUND, site, note), lesions
        if not is_fully_in_view:
            return Track(Status.OUTSIDE, site, _OUTSIDE_NOTE), ()
        if not (note or uses_threshold or _is_detectable(origin)):
            note = _LOW_CONTRAST_NOTE
        return Track(
            Status.NOT_FOUND,
            site,
            note or (_BELOW_THRESHOLD_NOTE if uses_threshold else _UNDETECTED_NOTE),
            quiet=not note,
        ), ()

    def _carry_sphere(
        self, origin: Lesion, transform: np.ndarray, site: Point
    ) -> tuple[Track, Sequence[Lesion]]:
        """Move the plain region `origin` by `transform`. It is never redetected, whatever it contains."""
        try:
            lesions = self.segmenter.run([propagate_outline(origin, self.scan, transform)]).lesions
        except Refusal:  # it extends outside the scan, or into missing slices
            return Track(Status.OUTSIDE, site, _OUTSIDE_NOTE), ()
        return Track(Status.CARRIED, site, _SPHERE_NOTE), lesions

    def _redetect_and_segment(
        self, origin: Lesion, transform: np.ndarray, site: Point
    ) -> tuple[Sequence[Lesion], str]:
        """Segment the first detection of `origin` whose outline stays within the detected territory."""
        note, oversized = "", []
        for detection in redetect_lesion(origin, self.scan, transform):
            request = propagate_request(origin, self.scan, transform, detection)
            lesions, note = self._segment_with_neighbours(request, origin, site)
            if not lesions and detection.modality is not self.scan.modality:
                lesions, note = self._segment_with_neighbours(
                    self._segment_single_modality(request, detection.modality), origin, site
                )
            if not lesions or (
                detection.modality is not self.scan.modality and _is_tubular(lesions[-1], origin)
            ):
                continue
            mask, detection_note = lesions[-1].mask, _describe_detection(origin, detection, self.scan)
            if detection.territory.mask_on(mask.grid)[mask.array].mean() < _MIN_TERRITORY_FRACTION:
                note = _LEAKAGE_NOTE
            elif (
                compute_equivalent_radius_mm(lesions[-1])
                > 1.4 * detection.growth * compute_equivalent_radius_mm(origin) + 1
            ):
                oversized.append((lesions, f"{detection_note} {_OVERSIZE_NOTE}".strip()))
            else:
                return lesions, detection_note
        return oversized[0] if oversized else ((), note)

    def _segment_single_modality(self, request: Request, modality: Modality) -> Request:
        """Segment `request` in `modality` alone, since a PET without uptake can hide a mass."""
        with suppress(Refusal):
            segmenter = self.create_segmenter(select_modality(self.scan, modality))
            for lesion in segmenter.run([Request(request.name, request.prompt)]).found:
                return _build_fixed_request(lesion)
        return request

    def _segment_with_neighbours(
        self, request: Request, origin: Lesion, site: Point
    ) -> tuple[Sequence[Lesion], str]:
        """Segment `request` jointly with its neighbours. Return them and it, or the reason for failure."""
        nearby_lesions = [
            lesion
            for lesion in (*self.manual_lesions.values(), *self.automatic_lesions.values())
            if lesion.found
            and np.linalg.norm(np.subtract(lesion.centre_mm, site))
            < _NEIGHBOUR_MM
            + compute_equivalent_radius_mm(origin)
            + (lesion.measurements.longest_diameter_mm or 0)
        ]
        if self.model and is_learned(request.method):
            request = replace(request, settings={**request.settings, "model": self.model})
        neighbours = [
            _build_fixed_request(lesion) if lesion.name in self.manual_lesions else lesion.request
            for lesion in nearby_lesions
        ]
        try:
            lesions = self.segmenter.run([*neighbours, request]).lesions
        except Refusal as refusal:
            return (
                (),
                "Something shows at its site, but it could not be outlined. "
                + refusal.format_for(COMMAND_FORMATTER),
            )
        mask = lesions[-1].mask
        for lesion in nearby_lesions:
            if lesion.name in self.manual_lesions and _overlaps_mask(lesion, mask):
                return (), f"What shows at its site lies in the outline of {lesion.name}."
        if not all(lesion.found for lesion in lesions):
            return (), "Something shows at its site, but the method sees no lesion there. Check it."
        # `steps` references the method's images, which would accumulate in memory over the visits.
        return [replace(lesion, outline=replace(lesion.outline, steps=tuple)) for lesion in lesions], ""

    def _list_decided_names(self) -> list[str]:
        """Return the undecided regions that continue a known lesion, unless their volume has doubled."""
        return [
            name
            for name, lesion in self.automatic_lesions.items()
            if lesion.request.undecided
            and name in self.origins.keys() - self.undecided_names
            and (lesion.measurements.volume_ml or 0)
            <= 2 * (self.origins[name][0].measurements.volume_ml or 0)
        ]

    def _build_result(self) -> Result:
        """Build the visit's result from its automatic and manual lesions, unless it has just those."""
        result, all_lesions = self.visit.result, self.automatic_lesions | self.manual_lesions
        all_lesions |= {name: set_undecided(all_lesions[name], False) for name in self._list_decided_names()}
        if all_lesions == {lesion.name: lesion for lesion in result.lesions}:
            return result
        lesions = [all_lesions[name] for name in {**self.origins, **all_lesions} if name in all_lesions]
        requests = [lesion.request for lesion in lesions]
        self.segmenter.adopt(requests, [lesion.outline for lesion in lesions])
        measured = self.segmenter.run(requests)
        return replace(result, scan=measured.scan, lesions=measured.lesions, search=self.rule)


def _is_detectable(lesion: Lesion) -> bool:
    """Return whether `lesion` would be redetected in its own scan."""
    return bool(redetect_lesion(lesion, lesion.scan, np.eye(4)))


def _overlaps_mask(lesion: Lesion, mask: Volume) -> bool:
    return bool((lesion.mask.mask_on(mask.grid) & mask.array).any())


def _build_fixed_request(lesion: Lesion) -> Request:
    """Return a request for exactly the voxels of `lesion`, which no neighbour can take."""
    source = MaskSource("", "", lesion.membership)
    return Request(lesion.name, Prompt(b=lesion.request.prompt.b), IMPORTED, imported=source)


def _describe_detection(origin: Lesion, detection: Detection, scan: Scan) -> str:
    """Return a note if `detection` is in a different image of `scan` than `origin` was outlined in."""
    if detection.b is None:
        return _RESIDUAL_MASS_NOTE * (
            detection.modality is not scan.modality and scan.modality is origin.scan.modality
        )
    earlier_b = origin.scan.b_image(origin.request.prompt.b).b
    nearest_b = min(reversed(scan.b_values), key=lambda b: abs(b - earlier_b))
    note = f"It has faded at b = {nearest_b:g}, and was outlined at b = {detection.b:g}: "
    return f"{note}its sizes compare less well." * (detection.b != nearest_b)


def _is_tubular(lesion: Lesion, origin: Lesion) -> bool:
    """Return whether `lesion` is smaller than `origin` but much longer, as a vessel through its site is."""
    after_mm, before_mm = (outline.measurements.longest_diameter_mm or 0 for outline in (lesion, origin))
    is_smaller = compute_equivalent_radius_mm(lesion) < compute_equivalent_radius_mm(origin)
    return is_smaller and after_mm > _MAX_RESIDUAL_ELONGATION * before_mm
