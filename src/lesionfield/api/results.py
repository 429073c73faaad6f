"""Operations on stored results and courses. Each also updates the tables of a batch that contains them."""

from pathlib import Path

from lesionfield.model import Result, Scan
from lesionfield.outputs.result_loading import DirectoryPath, refresh_result
from lesionfield.storage.record import get_result_directory


def refresh(folder: DirectoryPath, scan: Scan | None = None, *, overwrite: bool = False) -> Result:
    """Open a result directory as `load` does, and regenerate its derived files from its masks.

    Args:
        folder: A result directory. Nothing is written if it is up to date.
        scan: As for `load`.
        overwrite: Back up an edited export that is out of date, instead of raising `Refusal`.
    """
    result = refresh_result(directory := get_result_directory(folder), scan, overwrite=overwrite)
    update_parent_batch(directory)
    return result


def update_parent_batch(directory: Path) -> None:
    """Rewrite the tables of the batch that contains the result or course `directory`, if there is one."""
    if any((parent / ".batch").is_dir() for parent in directory.resolve().parents[:2]):
        from lesionfield.cohort.batch_index import find_parent_batch
        from lesionfield.cohort.batch_tables import update_tables

        if batch := find_parent_batch(directory):
            update_tables(batch)
