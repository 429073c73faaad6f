"""The review of a batch's cases: their order in the worklist, and their verdicts."""

import os
from dataclasses import dataclass
from pathlib import Path

from lesionfield.cohort.batch_index import (
    CACHE_DIRECTORY,
    REJECTED_FAILURES_NAME,
    get_failure_review,
    read_case_result,
    read_index,
)
from lesionfield.cohort.run_cache import read_cache_entry, write_cache_entry
from lesionfield.errors import Refusal
from lesionfield.model import Review
from lesionfield.outputs.result_directory import write_review


@dataclass(frozen=True)
class WorkItem:
    """A case to review: its result directory or error, its flag count, and its review status.

    `lacks_total` is whether undecided regions leave it without a total volume.
    """

    case: str
    directory: Path | None
    error: str
    flags: int
    review: Review | None
    lacks_total: bool = False


def build_worklist(output_directory: str | os.PathLike[str]) -> list[WorkItem]:
    """Return the cases: those without a total, then by descending flag count, and failures last."""
    items = []
    for case in read_index(output_directory := Path(output_directory)):
        result, error = read_case_result(output_directory, case)
        if result and case.directory:
            flag_count = len({code for lesion in result.record.lesions for code in lesion.flag_codes})
            items.append(
                WorkItem(
                    case.name,
                    output_directory / case.directory,
                    "",
                    flag_count,
                    result.record.review,
                    lacks_total=bool(result.record.list_undecided())
                    and "volume_ml" not in result.record.totals,
                )
            )
        else:
            cause = next((row.cause for row in case.rows if row.cause and row.error == error), error)
            items.append(
                WorkItem(case.name, None, cause, 0, get_failure_review(output_directory, case, error))
            )
    return sorted(items, key=lambda item: (item.directory is None, not item.lacks_total, -item.flags))


def set_review(out: str | os.PathLike[str], case: str, review: Review | str | None) -> None:
    """Store `review` for `case` in the batch `out`, or clear it with None. Then call `update_tables`.

    Until then, the tables and reports that the verdict outdates are absent.
    A failed case can only be rejected.
    """
    indexed = next((indexed for indexed in read_index(Path(out)) if indexed.name == case), None)
    result, error = read_case_result(Path(out), indexed) if indexed else (None, "")
    if indexed and indexed.directory and result:
        write_review(Path(out) / indexed.directory, Review(review) if review else None)
    elif indexed and (not review or Review(review) is Review.REJECTED):
        path = Path(out) / CACHE_DIRECTORY / REJECTED_FAILURES_NAME
        write_cache_entry(
            path, {"errors": read_cache_entry(path).get("errors", {}) | {case: error if review else None}}
        )
    else:
        raise Refusal("no-such-case", "The batch has no result for {case!r}.", case=case)
