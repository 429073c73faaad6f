"""Segmentation and measurement of the lesions of one scan."""

import os
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.measurement import measure_lesion
from lesionfield.model import (
    Estimate,
    Lesion,
    MaskSource,
    Point,
    Prompt,
    Request,
    Result,
    Scan,
    Segmentation,
)
from lesionfield.model.coordinates import normalise_prompt
from lesionfield.model.flags import Flag
from lesionfield.model.lesion import IMPORTED, MAX_LESIONS
from lesionfield.model.measurements import Analysis
from lesionfield.model.prompt import Edit, PointEdit
from lesionfield.segmentation import pipeline
from lesionfield.segmentation.checks import check_prompt, check_slices_acquired
from lesionfield.segmentation.estimates import compute_estimate, get_draft_prompt, propose_correction
from lesionfield.segmentation.mask_admission import admit_result_mask
from lesionfield.segmentation.registry import get_method, parse_settings

MAX_NAME_LENGTH = 64  # the longest name that DICOM's RTSTRUCT and SEG hold
_CACHE_ENTRIES_PER_LESION = 16  # the stages of `SegmentationPipeline.run`, plus neighbour tests
_EXTRA_CACHE_ENTRIES = 48  # entries beyond those of the current lesions, so that undo is a cache hit


class _PartialOutline(NamedTuple):
    """An outline and the number of its request's edits that were applied to it."""

    outline: Segmentation
    edit_count: int


class _AdoptedOutline(NamedTuple):
    """A stored outline, its applied edits, and the draft keys of the lesions that it was split from."""

    outline: Segmentation
    edits: tuple[Edit, ...]
    split_from: frozenset[Hashable]


class SegmentationPipeline:
    """Segments the lesions of one scan, with an LRU cache so that an edit recomputes only what it affects.

    The result of `run` is independent of earlier runs, except for outlines passed to `adopt`.
    """

    def __init__(self, scan: Scan) -> None:
        self.scan = scan
        self._cache: OrderedDict[Hashable, Any] = OrderedDict()
        self._adopted: dict[Hashable, list[_AdoptedOutline]] = {}

    def run(self, requests: Sequence[Request]) -> Result:
        """Segment and measure `requests`, preserving their order."""
        _check_names(requests)
        requests = [_normalise_request(request) for request in requests]
        anchor = self._get_registration_anchor(requests)
        scan = self._align_scan(anchor)
        starts = self._get_initial_outlines(scan, anchor, requests)
        neighbours = self._find_neighbour_clicks(scan, requests, [start.outline for start in starts])
        starts = [
            self._redraft_with_neighbours(scan, *arguments)
            for arguments in zip(requests, starts, neighbours, strict=True)
        ]
        applied_requests = [
            _truncate_edits(request, start.edit_count)
            for request, start in zip(requests, starts, strict=True)
        ]
        outlines = self._resolve_overlaps(
            scan, applied_requests, [start.outline for start in starts], tidy=True
        )
        outlines = [
            self._apply_edits(scan, request, _PartialOutline(outline, start.edit_count), clicks)
            for request, outline, start, clicks in zip(requests, outlines, starts, neighbours, strict=True)
        ]
        outlines = self._resolve_overlaps(scan, requests, outlines, tidy=False)
        order = _argsort_by_slice(scan, [outline.mask.grid.origin for outline in outlines])
        lesions = {i: self._measure_outline(scan, requests[i], outlines[i]) for i in reversed(order)}
        while len(self._cache) > _CACHE_ENTRIES_PER_LESION * len(requests) + _EXTRA_CACHE_ENTRIES:
            self._cache.popitem(last=False)
        return Result(scan, tuple(lesions[i] for i in range(len(requests))))

    def resume(self, result: Result) -> None:
        """Adopt the outlines of `result`."""
        self.adopt(
            [lesion.request for lesion in result.lesions], [lesion.outline for lesion in result.lesions]
        )

    def adopt(self, requests: Sequence[Request], outlines: Sequence[Segmentation]) -> None:
        """Use `outlines` as the results of `requests`; later edits are applied on top of them.

        An outline that was split from a neighbour is recomputed if that neighbour is removed.
        """
        requests = [_normalise_request(request) for request in requests]
        anchor, drafts = (
            self._get_registration_anchor(requests),
            [_get_draft_key(request) for request in requests],
        )
        neighbour_indices = pipeline.find_nearby_outlines(outlines, self.scan.grid)
        for request, draft, outline, indices in zip(
            requests, drafts, outlines, neighbour_indices, strict=True
        ):
            is_split = Flag.SPLIT.is_in(outline.flags) and not request.imported
            adopted = _AdoptedOutline(
                outline, request.prompt.edits, frozenset(drafts[i] for i in indices if is_split)
            )
            self._adopted.setdefault((anchor, draft), []).insert(0, adopted)

    def import_requests(
        self,
        mask: Any,
        roi: str | None = None,
        *,
        b: float | None = None,
        drawn_on: str | None = None,
        split: bool = False,
    ) -> list[Request]:
        """Return a request per outline in `mask`. The parameters are those of `measure`."""
        from lesionfield.io.labels import read_labels, split_labels

        path = os.path.abspath(mask) if isinstance(mask, str | os.PathLike) else ""  # noqa: PTH100
        requests: dict[str, Request] = {}
        shared_image = admit_result_mask(Path(path), self.scan) if path else None
        drawn_on = drawn_on or shared_image
        labels = read_labels(mask, self.scan, roi, drawn_on)
        for label in split_labels(labels) if split else labels:
            is_in_file = path and label in labels  # no `roi` selects a single component
            source = (
                MaskSource(path, label.roi, drawn_on=drawn_on)
                if is_in_file
                else MaskSource("", label.roi, label.mask, drawn_on)
            )
            name = label.name[:MAX_NAME_LENGTH]
            if name in requests:
                name = f"{name[: MAX_NAME_LENGTH - 7]} ({len(requests) + 1})"
            self._cache[self.scan, source] = Estimate(label.mask, label.flags)
            requests[name] = Request(name, Prompt(b=b), IMPORTED, imported=source)
        return list(requests.values())

    def _get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._cache:
            self._cache[key] = compute()
        self._cache.move_to_end(key)
        return self._cache[key]

    def _get_registration_anchor(self, requests: Sequence[Request]) -> Point | None:
        """Return the first click in `requests`, where PET registration is refined, or None if not needed."""
        if not self.scan.needs_registration:
            return None
        return next((request.prompt.click for request in requests if request.prompt.at), None)

    def _align_scan(self, anchor: Point | None) -> Scan:
        if anchor is None:
            return self.scan
        from lesionfield.registration import align_pet

        check_prompt(self.scan, Prompt(at=(anchor,)))
        return self._get_or_compute(("aligned", anchor), lambda: align_pet(self.scan, anchor))

    def _get_initial_outlines(
        self, scan: Scan, anchor: Point | None, requests: Sequence[Request]
    ) -> list[_PartialOutline]:
        """Return the adopted outline of each of `requests` if it is still valid, else its method's draft."""
        drafts = [_get_draft_key(request) for request in requests]
        draft_keys, starts = set(drafts), {}
        for i in _argsort_by_slice(scan, [(*request.prompt.at, scan.grid.origin)[0] for request in requests]):
            edits = requests[i].prompt.edits
            candidates = [
                _PartialOutline(adopted.outline, len(adopted.edits))
                for adopted in self._adopted.get((anchor, drafts[i]), ())
                if edits[: len(adopted.edits)] == adopted.edits and adopted.split_from <= draft_keys
            ]
            starts[i] = (
                max(candidates, key=lambda candidate: candidate.edit_count)
                if candidates
                else _PartialOutline(self._compute_draft(scan, requests[i]), 0)
            )
        return [starts[i] for i in range(len(requests))]

    def _find_neighbour_clicks(
        self, scan: Scan, requests: Sequence[Request], outlines: Sequence[Segmentation]
    ) -> list[tuple[Point, ...]]:
        """Return, per request of a learned method, the clicks of the lesions that its outline touches."""

        def is_touching(i: int, j: int) -> bool:
            pair = outlines[i], outlines[j]
            return self._get_or_compute(("touch", pair), lambda: pipeline.are_adjacent(*pair))

        return [
            tuple(
                sorted(
                    requests[j].prompt.click
                    for j in indices
                    if not requests[j].imported and is_touching(i, j)
                )
            )
            if not requests[i].imported and get_method(requests[i].method).is_learned
            else ()
            for i, indices in enumerate(pipeline.find_nearby_outlines(outlines, scan.grid))
        ]

    def _redraft_with_neighbours(
        self, scan: Scan, request: Request, initial: _PartialOutline, neighbours: tuple[Point, ...]
    ) -> _PartialOutline:
        """Recompute the draft given the clicks of `neighbours`; keep `initial` if that finds no lesion."""
        if neighbours and not initial.edit_count and not request.prompt.other_reading:
            joint_outline = self._compute_draft(scan, request, neighbours)
            if joint_outline.found:
                return _PartialOutline(joint_outline, 0)
        return initial

    def _compute_draft(
        self, scan: Scan, request: Request, neighbours: tuple[Point, ...] = ()
    ) -> Segmentation:
        """Compute the outline of `request` from only its click, box and tightness."""

        def compute() -> Segmentation:
            prompt = get_draft_prompt(request)
            check_prompt(scan, prompt)
            default_tightness = replace(request, prompt=replace(prompt, tightness=0.0))
            draft_estimate, seconds = self._get_or_compute(
                ("estimate", scan, _get_draft_key(default_tightness), neighbours),
                lambda: self._compute_estimate(scan, default_tightness, neighbours),
            )
            start = time.perf_counter()
            outline = pipeline.create_draft(
                scan, prompt, draft_estimate, keep_all=_keeps_all_components(request)
            )
            return replace(outline, seconds=seconds + time.perf_counter() - start)

        return self._get_or_compute(("draft", scan, _get_draft_key(request), neighbours), compute)

    def _compute_estimate(
        self, scan: Scan, request: Request, neighbours: tuple[Point, ...]
    ) -> tuple[Estimate, float]:
        if source := request.imported:
            return self._get_or_compute((scan, source), lambda: _load_imported_mask(scan, source)), 0.0
        start = time.perf_counter()
        return compute_estimate(scan, request, neighbours), time.perf_counter() - start

    def _resolve_overlaps(
        self, scan: Scan, requests: Sequence[Request], outlines: Sequence[Segmentation], *, tidy: bool
    ) -> list[Segmentation]:
        """Return `outlines` with each shared voxel assigned to one of them."""
        lesions, separated = list(zip(requests, outlines, strict=True)), list(outlines)
        for i, indices in enumerate(pipeline.find_nearby_outlines(outlines, scan.grid)):
            is_draft = tidy and len(requests[i].prompt.edits) == 1 and not _keeps_all_components(requests[i])

            def compute(i: int = i, indices: list[int] = indices, is_draft: bool = is_draft) -> Segmentation:
                outline = outlines[i]
                for j in indices:
                    outline = pipeline.remove_overlap(
                        lesions[i], lesions[j], outline, wins_ties=i < j, tidy=is_draft
                    )
                return outline

            if indices:
                competitors = tuple(
                    (j < i, requests[j].name, requests[j].prompt, outlines[j]) for j in (i, *indices)
                )
                separated[i] = self._get_or_compute(("separated", tidy, competitors), compute)
        return separated

    def _apply_edits(
        self, scan: Scan, request: Request, start: _PartialOutline, neighbours: tuple[Point, ...]
    ) -> Segmentation:
        """Apply the remaining edits of `request` to `start`, in order."""
        edits, draft = request.prompt.edits, (_get_draft_key(request), neighbours)
        if start.edit_count == len(edits):
            return start.outline

        def compute() -> Segmentation:
            check_prompt(scan, request.prompt, has_click=not request.imported)
            cached = self._cache.get(("edited", draft, start, edits[:-1]))
            outline, edit_count = start if cached is None else (cached, len(edits) - 1)
            start_time, initial = time.perf_counter(), outline
            for count in range(edit_count + 1, len(edits) + 1):
                partial_prompt = _truncate_edits(request, count).prompt
                propose = partial(propose_correction, scan, request, partial_prompt, outline, neighbours)
                exact = _keeps_all_components(request) and not request.imported
                outline = pipeline.apply_edit(scan, partial_prompt, outline, propose, exact=exact)
            seconds = outline.seconds + time.perf_counter() - start_time
            return outline if outline is initial else replace(outline, seconds=seconds)

        return self._get_or_compute(("edited", draft, start, edits), compute)

    def _measure_outline(self, scan: Scan, request: Request, outline: Segmentation) -> Lesion:
        prompt = request.prompt

        def compute() -> tuple[Segmentation, Analysis]:
            if not outline.found:
                return outline, Analysis()
            check_slices_acquired(scan, outline.mask)
            flagged = pipeline.update_shape_flags(
                scan, prompt, outline, keep_all=_keeps_all_components(request)
            )
            return flagged, measure_lesion(scan, outline.mask, prompt.b)

        return Lesion(
            scan,
            request,
            *self._get_or_compute(("measured", scan, outline, prompt.b, prompt.box, prompt.at), compute),
        )


def _load_imported_mask(scan: Scan, source: MaskSource) -> Estimate:
    if source.mask is not None:
        return Estimate(source.mask)
    from lesionfield.io.labels import read_labels

    label = read_labels(source.path, scan, source.roi, source.drawn_on)[0]
    return Estimate(label.mask, label.flags)


def _argsort_by_slice(scan: Scan, positions: Sequence[Point]) -> list[int]:
    """Return the indices that sort `positions` by slice of `scan`, which keeps the slice cache warm."""
    return np.argsort(scan.grid.to_index(np.reshape(positions, (-1, 3)))[:, 0], kind="stable").tolist()


def _normalise_request(request: Request) -> Request:
    """Return `request` with all method settings explicit and its coordinates as Python floats."""
    request = replace(request, prompt=normalise_prompt(request.prompt))
    if request.imported:
        return request
    method = request.method.strip().lower()
    settings = asdict(parse_settings(method, request.settings))
    if settings.get("model"):
        settings["model"] = str(Path(settings["model"]).resolve())
    return replace(request, method=method, settings=settings)


def _keeps_all_components(request: Request) -> bool:
    """Return whether `request` keeps every component of its estimate, regardless of the click."""
    return request.imported is not None or get_method(request.method).is_exact


def _truncate_edits(request: Request, count: int) -> Request:
    """Return `request` with only its first `count` edits. Its click is always kept."""
    prompt = request.prompt.truncate_edits(count)
    if not (prompt.at or request.imported):
        prompt = prompt.with_edits([PointEdit(request.prompt.click), *prompt.edits])
    return replace(request, prompt=prompt)


def _get_draft_key(request: Request) -> Hashable:
    """Return the cache key of the draft of `request`."""
    return (
        get_draft_prompt(request),
        request.method,
        tuple(sorted(request.settings.items())),
        request.imported,
    )


def _check_names(requests: Sequence[Request]) -> None:
    if len(requests) > MAX_LESIONS:
        raise Refusal(
            "too-many-lesions",
            "A scan takes at most {most} lesions, not {count}.",
            most=MAX_LESIONS,
            count=len(requests),
        )
    for name, count in Counter(request.name for request in requests).items():
        if (
            not name.strip()
            or len(name) > MAX_NAME_LENGTH
            or any(ord(character) < 32 or 0xD800 <= ord(character) < 0xE000 for character in name)
        ):
            raise Refusal(
                "bad-name",
                "A lesion's name is 1 to {most} characters on one line, not {name!r}.",
                most=MAX_NAME_LENGTH,
                name=name[:80],
            )
        if count > 1:
            raise Refusal("same-name", "Two lesions are named {name!r}. Give each its own name.", name=name)
