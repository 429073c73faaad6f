"""Selection of a label file's structures by `roi`."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lesionfield.errors import Refusal
from lesionfield.model import Grid, Result, Volume

_MAX_LISTED = 60


@dataclass(frozen=True, eq=False)
class Structure:
    """One entry of a label file.

    Attributes:
        number: Its label, ROI number or segment number.
        name: Its name in the file.
        draw: Returns its non-empty mask on any grid, or raises `Refusal`. Its arguments are the lattice on
            which to rasterise contours, if any, and the open images, which give each plane's thickness.
        is_empty: Whether it has no volume: a point, a line, or only a name.
        frame_of_reference_uid: The frame of its coordinates, if the file states it.
        series_uids: The series that the file references.
        grid: The full grid of a label image.
        is_contours: Whether it is stored as polygons rather than voxels.
    """

    number: int
    name: str
    draw: Callable[[Grid | None, Sequence[Volume]], Volume]
    is_empty: bool = False
    frame_of_reference_uid: str = ""
    series_uids: Collection[str] = ()
    grid: Grid | None = None
    is_contours: bool = False


def list_lesion_structures(result: Result) -> list[Structure]:
    """Return the lesions of `result`, numbered by label. An undetected lesion is empty."""

    def build_structure(label: int, name: str, mask: Volume, is_found: bool) -> Structure:
        return Structure(label, name, lambda *_: mask, not is_found, grid=result.scan.grid)

    return [
        build_structure(lesion.number, lesion.name, lesion.mask, lesion.found) for lesion in result.lesions
    ]


def select_structures(structures: Sequence[Structure], roi: str | None) -> list[Structure]:
    """Return the `structures` that `roi` selects: by default all of a label image, or else the only one."""
    non_empty = [structure for structure in structures if not structure.is_empty]
    if not non_empty:
        raise Refusal(
            "empty-mask", "The mask is empty: it outlines nothing. Check that it is the right file."
        )
    roi = "" if roi is None else str(roi).strip()
    if not roi:
        if len(non_empty) > 1 and non_empty[0].grid is None:
            raise _build_selection_error("several-structures", "The mask holds several structures", non_empty)
        return non_empty
    if roi.casefold() == "all" and not _find_matches(structures, roi):
        return non_empty
    selected = []
    for token in [roi] if _find_matches(structures, roi) else map(str.strip, roi.split(",")):
        if not (matches := _find_matches(structures, token)):
            raise _build_selection_error(
                "no-such-structure", 'The mask has no structure "{name}"', non_empty, name=token
            )
        if not (matches := [structure for structure in matches if not structure.is_empty]):
            raise _build_selection_error(
                "empty-structure", 'The structure "{name}" is empty', non_empty, name=token
            )
        if len(matches) > 1:
            raise _build_selection_error(
                "structures-share-name", 'Several structures are called "{name}"', matches, name=token
            )
        selected += matches
    return list(dict.fromkeys(selected))


def get_selector(structure: Structure, structures: Sequence[Structure]) -> str:
    """Return the simplest `roi` that selects only `structure` among `structures`."""
    number = str(structure.number)
    return next(
        (roi for roi in (structure.name, number) if _find_matches(structures, roi) == [structure]),
        f"#{number}",
    )


def _find_matches(structures: Sequence[Structure], roi: str) -> list[Structure]:
    return (
        [structure for structure in structures if structure.name == roi]
        or [structure for structure in structures if structure.name.casefold() == roi.casefold()]
        or [structure for structure in structures if str(structure.number) == roi.removeprefix("#")]
    )


def _build_selection_error(
    code: str, cause: str, structures: Sequence[Structure], **parameters: str
) -> Refusal:
    names = [f'"{structure.name}" (#{structure.number})' for structure in structures[:_MAX_LISTED]]
    choices = ", ".join(names) + (" and more" if len(structures) > _MAX_LISTED else "")
    template = cause + ". There are: {choices}. Give a name or a number with <roi>."
    return Refusal(code, template, choices=choices, **parameters)
