"""Moving a reference sphere, and repeating the search where its threshold depends on that sphere."""

from dataclasses import replace

from lesionfield.measurement.references import BLOOD_POOL_MM, LIVER_MM, check_reference, sphere_at
from lesionfield.model import Lesion, NormalUptake, Point, Prompt, Reason, Result, Volume
from lesionfield.model.lesion import generate_new_requests
from lesionfield.segmentation.detection.search import RULES, bring_back, find, set_aside

_DIAMETERS_MM = {"liver": LIVER_MM, "blood_pool": BLOOD_POOL_MM}


def depends_on_liver(result: Result) -> bool:
    """Return whether the threshold of the search that gave `result` follows from the liver sphere."""
    return result.search is not None and RULES.get(result.search.rule, 0.0) is None


def move_reference(result: Result, name: str, centre_mm: Point) -> Result:
    """Return `result` with the sphere `name`, "liver" or "blood_pool", at `centre_mm`, if plausible."""
    sphere = sphere_at(result.scan, centre_mm, _DIAMETERS_MM[name])
    check_reference(result.scan, sphere, [lesion.mask for lesion in result.found])
    absent = {key: cause for key, cause in result.references.absent.items() if key != name}
    result = replace(result, references=replace(result.references, absent=absent, **{name: sphere}))
    return _repeat_search(result, centre_mm) if name == "liver" and depends_on_liver(result) else result


def _repeat_search(result: Result, liver: Point) -> Result:
    """Search again from `liver`. Identities, the user's decisions and manual outlines are kept."""
    assert result.search is not None
    searched = find(result.scan, rule=result.search.rule, min_ml=result.search.min_ml, liver=liver)
    threshold_suv = result.search.threshold_suv
    manual = [lesion for lesion in result.lesions if not _is_automatic(lesion, threshold_suv)]
    previous: list[Lesion | NormalUptake] = [lesion for lesion in result.lesions if lesion not in manual]
    previous += result.normal_uptake
    new_requests = generate_new_requests([region.request for region in (*manual, *previous)], Prompt())
    matches: dict[str, Lesion | NormalUptake] = {}

    def identify[R: (Lesion, NormalUptake)](region: R) -> R:
        # Lesions come first, so a region that now joins a lesion and normal uptake counts as the lesion.
        match = next((old for old in previous if _overlaps(old.outline.mask, region.outline.mask)), None)
        is_taken = match is None or match.name in matches
        identity = next(new_requests) if match is None or is_taken else match.request
        matches.update({identity.name: match} if match else {})
        request = replace(
            region.request, name=identity.name, tracking_id=identity.tracking_id, number=identity.number
        )
        return replace(region, request=request)

    def is_free(region: Lesion | NormalUptake) -> bool:
        return not any(_overlaps(lesion.mask, region.outline.mask) for lesion in manual)

    lesions = [*manual, *(identify(lesion) for lesion in searched.lesions if is_free(lesion))]
    uptakes = [identify(uptake) for uptake in searched.normal_uptake if is_free(uptake)]
    result = replace(
        result,
        lesions=tuple(sorted(lesions, key=lambda lesion: lesion.number)),
        normal_uptake=tuple(uptakes),
        search=searched.search,
    )
    uptake_names = {uptake.name for uptake in uptakes}
    undecided_names = {lesion.name for lesion in lesions if lesion.request.undecided}
    for name, match in matches.items():
        if isinstance(match, Lesion):
            if not match.request.undecided and name in (*uptake_names, *undecided_names):
                result = bring_back(result, name)
        elif match.reason in (Reason.USER, Reason.EXCLUDED):
            result = result if name in uptake_names else set_aside(result, name)
    return result


def _is_automatic(lesion: Lesion, threshold_suv: float) -> bool:
    """Return whether `lesion` is a region at `threshold_suv` that nobody has edited."""
    request = lesion.request
    return request.settings.get("suv") == threshold_suv and request.prompt == Prompt(at=request.prompt.at[:1])


def _overlaps(first: Volume, second: Volume) -> bool:
    return bool((first.mask_on(second.grid) & second.array).any())
