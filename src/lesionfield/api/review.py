"""Recording a reader's decisions on a stored result."""

from collections.abc import Iterable
from dataclasses import replace

from lesionfield.api.results import update_parent_batch
from lesionfield.errors import Refusal
from lesionfield.model import Result, Review
from lesionfield.outputs.result_directory import update_result
from lesionfield.outputs.result_loading import DirectoryPath, load
from lesionfield.segmentation.detection.decisions import apply_decisions
from lesionfield.storage.course_record import find_parent_course, is_course
from lesionfield.storage.record import get_result_directory, read_record
from lesionfield.storage.staging import lock_directory


def review(
    result: DirectoryPath,
    *,
    accept: bool = False,
    reject: bool = False,
    clear: bool = False,
    exclude: str | int | Iterable[str | int] = (),
    include: str | int | Iterable[str | int] = (),
    overwrite: bool = False,
) -> Result:
    """Record decisions on a stored result, and update its files and any course or batch that contains it.

    Args:
        result: A result directory, which may be a visit of a course.
        accept: Record that the outlines are right, once `exclude` and `include` are applied.
        reject: Record that the result must not be used.
        clear: Remove an earlier verdict. Any change to the outlines removes it too.
        exclude: Regions to set aside as normal uptake, each by its name, number or ID. "undecided" selects
            the undecided regions that are not named.
        include: Regions to count as lesions, likewise.
        overwrite: Back up an edited export that is out of date, instead of raising `Refusal`.

    Raises:
        Refusal: The decisions contradict each other, or name a region that the result lacks.
    """
    if accept + reject + clear > 1:
        raise Refusal(
            "contradictory-decisions", "Give only one of <accept=True>, <reject=True> and <clear=True>."
        )
    if is_course(directory := get_result_directory(result)):
        template = "{path} is a course. Give the directory of one visit, such as {visit}."
        raise Refusal("holds-course", template, path=str(directory), visit=str(directory / "visit-1"))
    read_record(directory)  # raises before a lock is created for a mistyped path
    with lock_directory(directory):
        selectors = ([group] if isinstance(group, str | int) else group for group in (exclude, include))
        decided = apply_decisions(load(directory), *selectors)
        if accept or reject or clear:
            verdict = None if clear else Review.ACCEPTED if accept else Review.REJECTED
            decided = replace(decided, review=verdict, reviewed_digest="")
        update_result(decided, directory, overwrite=overwrite)
    if course := find_parent_course(directory):
        from lesionfield.outputs.course_update import refresh_course  # lazy: slow import

        refresh_course(course, overwrite=overwrite)
    update_parent_batch(directory)
    return decided
