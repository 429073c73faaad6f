"""Following lesions through therapy. The tables of a batch that contains the course are updated too."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lesionfield.api.results import update_parent_batch
from lesionfield.model import Lesion, Result
from lesionfield.model.course import Course
from lesionfield.outputs.course_update import create_course, refresh_course
from lesionfield.outputs.result_loading import DirectoryPath
from lesionfield.outputs.visit_loading import VisitSource


def follow(
    baseline: DirectoryPath | Result | Lesion,
    *later: VisitSource | Sequence[VisitSource],
    out: DirectoryPath | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Course:
    """Find a baseline's lesions in later scans, outline them again, and report their change.

    Where `out` holds this course already, it is brought up to date, and corrections to its visits are kept.

    Args:
        baseline: A result directory, or what `segment`, `find` or `measure` returned.
        *later: One per visit: a directory, zip or image file, a scan from `read`, or a result, whose lesions
            count as the user's own. They are put in order of date, if all have one.
        out: Where to write the course. Without it, nothing is written.
        overwrite: Replace another course in `out`, or visits that are not given again, and search again.
            Visits and files that you worked on are kept under other names.
        **options: Those of `update_course`.

    Raises:
        Refusal: The visits are of different patients or kinds, or one was rejected or cannot be read.
    """
    course = create_course(baseline, *later, out=out, overwrite=overwrite, **options)
    if out is not None:
        update_parent_batch(Path(out))
    return course


def update_course(
    out: DirectoryPath,
    *later: VisitSource | Sequence[VisitSource],
    afresh: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> Course:
    """Bring a course up to date with its visits' masks, after a correction or with further visits.

    Outlines that the user made, changed or removed stay so. A lesion that was added to one visit, or changed
    in it, is followed into the visits after it. Where all is up to date, nothing is written.

    Args:
        out: The course's directory.
        *later: Further visits, as for `follow`.
        afresh: Search again for every lesion but those that the user outlined, even where it was removed.
        overwrite: Back up an edited table or export that is out of date, instead of raising `Refusal`.
        **options: Each is remembered. Visits are numbered by date, the baseline being 0.

            - `liver`: PERCIST's reference, if not the automatic one: a point per visit, or `{visit: point}`.
            - `blood_pool`: A point in the aorta per later visit, or `{visit: point}`.
            - `new_lesions`: True or False for all later visits, or `{visit: answer}`.
            - `normal_uptake`: `{visit: points}` in uptake that is no lesion, or `{visit: "all"}`.
            - `restore_uptake`: Likewise, dismissed uptake that is to count as unresolved again.
            - `uptake_min`, `weight_kg`, `height_cm`: One for all later visits, or `{visit: value}`.
            - `same_patient`: Take all visits as one patient's, whatever their headers and images say.
            - `organ`: "liver", "prostate", "breast" or "brain", for QIBA's limit on ADC.
            - `repeatability`: Your own coefficients, in place of QIBA's limits. It is a percentage for ADC or
              SUVmax; `{"adc": 12, "suv_max": 20, "volume": 25}`; what `repeatability` returned or wrote;
              or "qiba", to go back.
            - `model`: A directory that `adapt` wrote, for `auto` to outline with.
            - `export`: Any of "rtstruct", "seg", "sr" and "seg.nrrd", for each visit.
            - `coordinates`: "lps", "ras" or "voxel", for the points given now.
            - `use_b`: The b-values to fit at every visit, by default the baseline's.
            - `pet_units`, `b_values`, `adc_units`, `register`: As for `read`, for the visits given now.
    """
    course = refresh_course(out, *later, afresh=afresh, overwrite=overwrite, **options)
    update_parent_batch(Path(out))
    return course
