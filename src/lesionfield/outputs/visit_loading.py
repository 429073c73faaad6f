"""Opening the visits of a course, from user input or from stored records."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lesionfield.errors import Refusal
from lesionfield.io import OpenChoice
from lesionfield.io.formats import get_image_suffix
from lesionfield.longitudinal.annotations import index_by_visit
from lesionfield.longitudinal.tracking import REMOVED_NOTE
from lesionfield.model import Inputs, Lesion, Modality, Result, Scan
from lesionfield.model.course import MAX_VISITS, SINGLE_SCAN_OPTIONS, Status, Track, Visit
from lesionfield.model.lesion import compute_mask_digest
from lesionfield.outputs import result_loading as stored_results
from lesionfield.outputs.result_loading import DirectoryPath
from lesionfield.segmentation.runner import SegmentationPipeline
from lesionfield.segmentation.scans import open_scan, read
from lesionfield.storage.course_record import StoredVisit
from lesionfield.storage.record import get_result_directory, is_result, read_record

VisitSource = DirectoryPath | Scan | Result

_NEW_VISIT_OPTIONS = ("pet_units", "b_values", "adc_units", "register")
_INHERITED_OPTIONS = ("height_cm", "sex", "masks_on_pet", "adc_units")
_PER_VISIT_OPTIONS = ("uptake_min", "weight_kg", "height_cm", "use_b")


def open_baseline(source: DirectoryPath | Result | Lesion) -> Visit:
    """Open `source` as the first visit, which must have a lesion."""
    if isinstance(source, Lesion):
        visit = Visit("", Result(source.scan, (source,)))
    elif isinstance(source, Result):
        visit = Visit("", source)
    elif is_result(directory := get_result_directory(source)):
        visit = Visit("", stored_results.load(directory), directory.resolve())
    else:
        template = "{path} is not a result directory. Outline the baseline first, with segment, find or view."
        raise Refusal("not-a-result", template, path=str(source))
    if not visit.result.found:
        raise Refusal("no-lesion", "The baseline has no lesion to follow. Outline one first.")
    return visit


def open_visits(later: Iterable[Any], baseline: Scan, options: dict[str, Any]) -> list[Visit]:
    """Open the `later` visits like `baseline`, popping the read options from `options`."""
    read_options = {key: value for key in _INHERITED_OPTIONS if (value := getattr(baseline.inputs, key))}
    read_options |= {key: value for key in _NEW_VISIT_OPTIONS if (value := options.pop(key, None))}
    sources = [source for item in later for source in (item if isinstance(item, list | tuple) else [item])]
    _check_count(len(sources) + 1)
    return [Visit("", _open_visit_result(source, baseline, read_options)) for source in sources]


def _check_count(count: int) -> None:
    if count > MAX_VISITS:
        template = "A course takes at most {most} visits, got {count}."
        raise Refusal("too-many-visits", template, most=MAX_VISITS, count=count)


def _open_visit_result(source: VisitSource, baseline: Scan, read_options: dict[str, Any]) -> Result:
    if isinstance(source, Result):
        return source
    if isinstance(source, Scan):
        return Result(
            replace(source, inputs=replace(source.inputs, masks_on_pet="masks_on_pet" in read_options)), ()
        )
    try:
        if is_result(Path(source)):
            return stored_results.load(source)
        files = _find_image_files(Path(source), baseline)
        if not files:
            return Result(_read_dicom(source, baseline, read_options), ())
        body_options = (
            {"height_cm": baseline.uptake.height_cm, "sex": baseline.study.sex}
            if baseline.uptake.lean_factor
            else {}
        )
        return Result(read(**files, **body_options | read_options), ())
    except Refusal as cause:
        template = "The visit {path} cannot be opened. {cause}"
        message = cause.question if isinstance(cause, OpenChoice) else cause.message
        if (message := message.remove_options(SINGLE_SCAN_OPTIONS)) != cause.message:
            template += " Open it with segment or convert, which list the choices. Their output is a visit."
        raise Refusal("unreadable-visit", template, path=str(source), cause=message) from cause


def _read_dicom(path: DirectoryPath, baseline: Scan, read_options: dict[str, Any]) -> Scan:
    """Read the study at `path`. If `baseline` uses the scanner's ADC map, so does a visit that has one."""
    if baseline.modality is Modality.ADC:
        return read(adc=path, **read_options)
    if baseline.adc:
        with suppress(Refusal):
            return read(path, adc=path, **read_options)
    return read(path, **read_options)


def _find_image_files(path: Path, baseline: Scan) -> dict[str, str]:
    """Return the images at `path` by role: one file in the role of `baseline`, or a `convert` output."""
    modality = baseline.modality
    if get_image_suffix(path):
        return {modality.key: str(path)}
    paths_by_name = {
        file.name.lower().removesuffix(suffix).removesuffix("_suv"): str(file)
        for file in sorted(path.glob("*"))
        if (suffix := get_image_suffix(file))
    }
    if "dwi" in paths_by_name:  # beside a DWI, `adc` is the fit that `convert` made
        paths_by_name["adc"] = paths_by_name.get("scanner_adc", "")
    modalities = (
        baseline.modalities
        if modality.is_mr
        else [candidate for candidate in Modality if not candidate.is_mr]
    )
    files = {
        candidate.key: paths_by_name[candidate.key]
        for candidate in modalities
        if paths_by_name.get(candidate.key)
    }
    return files if modality.key in files else {}


def load_visit(stored: StoredVisit, scan: Scan | None = None) -> Visit:
    """Load the visit `stored`. Its stored fields are dropped if the directory now has another scan."""
    result = stored_results.load(stored.directory, scan)
    visit_fields = (
        _get_visit_fields(stored)
        if read_record(stored.directory).fingerprint == stored.record.fingerprint
        else {}
    )
    return Visit("", result, stored.directory, **visit_fields)


def _get_visit_fields(stored: StoredVisit) -> dict[str, Any]:
    """Return the fields of `Visit` in `stored`. A removal's note becomes a `Message` again."""
    values = stored.record.get_visit_fields()
    for key in ("tracks", "dormant"):
        values[key] = {
            name: replace(track, note=REMOVED_NOTE) if track.status == Status.REMOVED else track
            for name, track in values[key].items()
        }
    return values


def load_visits(stored: Sequence[StoredVisit]) -> list[Visit]:
    """Load all `stored` visits. If the baseline's scan has changed, patient identity is checked again."""
    baseline, *later = visits = list(map(load_visit, stored))
    digests = {
        compute_mask_digest(
            replace(visit.result.scan, fingerprint=record.fingerprint), lesion.mask
        ): lesion.digest
        for visit, record in zip(visits, (candidate.record for candidate in stored), strict=True)
        if visit.result.scan.fingerprint != record.fingerprint  # the scan is read differently now
        for lesion in visit.result.lesions
    }
    if baseline.result.scan.fingerprint != stored[0].record.fingerprint:
        later = [replace(visit, same_patient=None) for visit in later]
    return _remap_visit_digests([baseline, *later], digests)


def resume_visit(
    visit: Visit, unmatched: list[StoredVisit], *, replaces: bool = False, load: bool = True
) -> Visit | None:
    """Return the stored state of `visit`, or None if no record has its scan.

    Args:
        visit: The newly opened visit.
        unmatched: The records without a match so far. The match is removed from the list.
        replaces: Whether the lesions of `visit` replace the stored ones.
        load: Whether to load the stored result, or only test for it.
    """
    scan = visit.result.scan
    stored = next(
        (candidate for candidate in unmatched if candidate.record.fingerprint == scan.fingerprint), None
    )
    stored = stored or next((candidate for candidate in unmatched if _has_files_of(candidate, scan)), None)
    if stored is None:
        return None
    unmatched.remove(stored)
    if not load or not is_result(stored.directory) or (replaces and visit.result.lesions):
        return replace(replace(visit, **_get_visit_fields(stored)), tracks={})
    overrides = _get_visit_overrides(read_record(stored.directory).inputs)
    inputs = replace(scan.inputs, **overrides | _get_visit_overrides([scan.inputs]))
    return load_visit(stored, scan if inputs == scan.inputs else open_scan(inputs))


def _get_visit_overrides(inputs: Sequence[Inputs]) -> dict[str, Any]:
    """Return the per-visit options that are set in `inputs`."""
    return {
        key: value for candidate in inputs for key in _PER_VISIT_OPTIONS if (value := getattr(candidate, key))
    }


def _has_files_of(stored: StoredVisit, scan: Scan) -> bool:
    """Return whether `stored` is `scan` apart from per-visit overrides, which change the fingerprint."""
    with suppress(Refusal):
        inputs = read_record(stored.directory).inputs
        return (
            bool(_get_visit_overrides(inputs))
            and replace(scan.inputs, **_get_visit_overrides(inputs)) in inputs
        )
    return False


def reread_visits(
    visits: Sequence[Visit], use_b: Sequence[float] | None = None, **options: Any
) -> list[Visit]:
    """Reread `visits` with their per-visit `options`, keeping their outlines.

    `use_b` applies to every visit and defaults to the baseline's.
    """
    _check_count(len(visits))
    use_b = use_b or visits[0].result.scan.inputs.use_b
    values = {key: index_by_visit(value, 1, len(visits), key) for key, value in options.items()}
    visits = list(visits)
    digests: dict[str, str] = {}
    for index, visit in enumerate(visits):
        result, scan = visit.result, visit.result.scan
        overrides: dict[str, Any] = {
            key: _parse_number(values_by_visit[index], key)
            for key, values_by_visit in values.items()
            if index in values_by_visit
        }
        overrides |= {"use_b": tuple(use_b)} if use_b and scan.b_values else {}
        if (inputs := replace(scan.inputs, **overrides)) == scan.inputs:
            continue
        outliner, requests = (
            SegmentationPipeline(open_scan(inputs)),
            [lesion.request for lesion in result.lesions],
        )
        outliner.adopt(requests, [lesion.outline for lesion in result.lesions])
        measured = outliner.run(requests)
        digests |= {old.digest: new.digest for old, new in zip(result.lesions, measured.lesions, strict=True)}
        visits[index] = replace(visit, result=stored_results.rebase_decisions(result, measured))
    return _remap_visit_digests(visits, digests)


def _remap_visit_digests(visits: Sequence[Visit], digests: Mapping[str, str]) -> list[Visit]:
    return [
        replace(
            visit, tracks={name: _remap_track_digests(track, digests) for name, track in visit.tracks.items()}
        )
        for visit in visits
    ]


def _parse_number(value: Any, option: str) -> float:
    try:
        return float(value)
    except TypeError, ValueError:
        raise Refusal("not-a-number", f"<{option}> takes a number, not {{given!r}}.", given=value) from None


def _remap_track_digests(track: Track, digests: Mapping[str, str]) -> Track:
    """Return `track` with its outline digests mapped by `digests`; they depend on the scan's SUV scale."""
    source, outlined = (
        " ".join(digests.get(digest, digest) for digest in text.split())
        for text in (track.source, track.outlined)
    )
    overruled = track.overruled and _remap_track_digests(track.overruled, digests)
    return replace(track, source=source, outlined=outlined, overruled=overruled)
