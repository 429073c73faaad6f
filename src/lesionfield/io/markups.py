"""3D Slicer markups as prompts: point lists become clicks, and an ROI becomes a box."""

import csv
import itertools
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lesionfield.errors import Refusal
from lesionfield.io.limits import MAX_TEXT_BYTES
from lesionfield.model import Point
from lesionfield.model.coordinates import Coordinates
from lesionfield.model.grid import swap_lps_ras, to_point

_SUFFIXES = (".json", ".fcsv", ".csv", ".tsv")
_IS_RAS = {"LPS": False, "1": False, "RAS": True, "0": True}
_SUMMARY_LABEL = re.compile(r"(grand |sub-?)?totals?:?|(sum|mean|average):?", re.IGNORECASE)
_TABLE_HEADER = re.compile(r'(^|[,;\t])[" ]*label[" ]*([,;\t]|$)', re.IGNORECASE)
_FCSV_COLUMNS = "id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID"
_FCSV_STATUS, _FCSV_DEFINED = 14, 2  # Slicer 5 writes it after the named columns
_MM_PER_UNIT = {"mm": 1.0, "um": 1e-3}


class Markups(NamedTuple):
    """A file's points keyed by label, and the eight corners of each ROI, in LPS millimetres."""

    points: dict[str, list[Point]]
    boxes: list[list[Point]]


class _TableError(ValueError):
    """A fault in a control point table, described for the user."""


def is_markups(value: Any) -> bool:
    """Return whether the point or box argument `value` is the path of a markups file."""
    return isinstance(value, str | os.PathLike) and os.fspath(value).strip().lower().endswith(_SUFFIXES)


def read_points(path: str | os.PathLike[str], coordinates: Coordinates) -> dict[str, list[Point]]:
    """Read the defined points at `path`, keyed by label and converted to `coordinates`."""
    if points := _read_markups(Path(path)).points:
        return {label: _convert_from_lps(group, coordinates) for label, group in points.items()}
    raise Refusal("no-markups", "{file} holds no placed point. Save a point list.", file=Path(path).name)


def resolve_points(value: Any, coordinates: Coordinates, lesion: str = "") -> Any:
    """Replace each file in `value` by its points labelled `lesion` or, if there are none, all its points."""
    if isinstance(value, list | tuple):
        return [resolve_points(item, coordinates, lesion) for item in value]
    if not is_markups(value):
        return value
    points = read_points(value, coordinates)
    return points.get(lesion) or list(itertools.chain(*points.values()))


def resolve_box(value: Any, coordinates: Coordinates) -> Any:
    """Replace each file in `value` by the eight corners of its single ROI, or by its two points."""
    if isinstance(value, list | tuple):
        return [resolve_box(item, coordinates) for item in value]
    if not is_markups(value):
        return value
    markups = _read_markups(Path(value))
    corners = list(itertools.chain(*(markups.boxes or markups.points.values())))
    if len(corners) != (8 if markups.boxes else 2):
        raise Refusal("no-markups", "{file} is no box. Save one ROI, or two points.", file=Path(value).name)
    return _convert_from_lps(corners, coordinates)


def _convert_from_lps(points: list[Point], coordinates: Coordinates) -> list[Point]:
    if coordinates == "voxel":
        raise Refusal("markups-as-voxels", "Markups are in millimetres. Leave out <coordinates=voxel>.")
    return [_convert_point(point, coordinates == "ras") for point in points]


def _read_markups(path: Path) -> Markups:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ValueError
        text = path.read_text("utf-8-sig")
        return {".json": _parse_json, ".fcsv": _parse_fcsv}.get(path.suffix.lower(), _parse_table)(text)
    except OSError as error:
        raise Refusal(
            "no-such-file", "Cannot read {file}: {cause}.", file=str(path), cause=error.strerror
        ) from error
    except _TableError as error:
        raise Refusal(
            "not-markups",
            "{file} is not a table of 3D Slicer's control points: {cause}. "
            "Correct it, or save the points as .mrk.json.",
            file=path.name,
            cause=str(error),
        ) from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, csv.Error) as error:
        raise Refusal(
            "not-markups",
            "{file} is damaged, or is not a markups file of 3D Slicer. Save the points there as .mrk.json.",
            file=path.name,
        ) from error


def _parse_json(text: str) -> Markups:
    """Parse a `.mrk.json`. Only point lists give clicks: the points of a line or curve lie on an edge."""
    markups = Markups({}, [])
    for node in json.loads(text)["markups"]:
        units = node.get("coordinateUnits", "mm")  # or a code as its value, scheme and meaning
        scale = _MM_PER_UNIT[units if isinstance(units, str) else units[0]]
        is_ras = _IS_RAS[node.get("coordinateSystem", "LPS")]
        if node["type"] == "ROI":
            rotation = np.reshape(node.get("orientation", np.eye(3)), (3, 3))
            offsets = np.multiply(list(itertools.product((-0.5, 0.5), repeat=3)), node["size"]) @ rotation.T
            markups.boxes.append(
                [_convert_point(corner, is_ras, scale) for corner in offsets + node["center"]]
            )
        elif node["type"] == "Fiducial":
            for point in node.get("controlPoints", ()):
                if point.get("positionStatus", "defined") == "defined":
                    _add_point(
                        markups, point.get("label", ""), _convert_point(point["position"], is_ras, scale)
                    )
    return markups


def _parse_fcsv(text: str) -> Markups:
    """Parse an `.fcsv`. Files older than Slicer 4.11 are in RAS, stated as 0 or omitted."""
    lines = [line for line in text.splitlines() if line.strip(", ")]
    comments = (line.strip('#", ').partition("=") for line in lines if line.lstrip('"').startswith("#"))
    header = {key.strip(): value.strip() for key, _, value in comments}
    columns = header.get("columns", _FCSV_COLUMNS).split(",")
    markups, is_ras = Markups({}, []), _IS_RAS[header.get("CoordinateSystem", "RAS")]
    for cells in csv.reader(line for line in lines if not line.lstrip('"').startswith("#")):
        if _SUMMARY_LABEL.fullmatch(cells[0].strip()):
            continue
        if float("".join(cells[_FCSV_STATUS : _FCSV_STATUS + 1]) or _FCSV_DEFINED) == _FCSV_DEFINED:
            row = dict(zip(columns, cells, strict=False))
            _add_point(markups, row["label"], _convert_point([row[axis] for axis in "xyz"], is_ras))
    return markups


def _parse_table(text: str) -> Markups:
    """Parse a control point table, whose columns l, p, s or r, a, s determine the coordinate system."""
    markups, lines = Markups({}, []), text.splitlines(keepends=True)
    start = next((index for index, line in enumerate(lines) if _TABLE_HEADER.search(line)), 0)
    reader = csv.reader(lines[start:], delimiter=max(",;\t", key=lines[start].count), skipinitialspace=True)
    headers = [header.strip().lower() for header in next(reader, [])]
    axes = "lps" if "l" in headers else "ras"
    if missing := [column for column in ("label", *axes) if column not in headers]:
        raise _TableError(f"it has no column {missing[0]!r}")
    for cells in filter(any, reader):
        row, line_number = dict(zip(headers, cells, strict=False)), start + reader.line_num
        if _SUMMARY_LABEL.fullmatch(row.get("label", "").strip()):
            continue
        # `defined` is 0 or 1, so any other value marks a spreadsheet's row of sums, in any language.
        if "defined" in headers and _parse_number(row, "defined", line_number) != 1:
            continue
        point = _convert_point([_parse_number(row, axis, line_number) for axis in axes], axes == "ras")
        previous = list(itertools.chain(*markups.points.values()))
        if "defined" not in headers and len(previous) > 1 and np.allclose(np.sum(previous, 0), point, 0, 0.1):
            raise _TableError(f"line {line_number} is the sum of the points above it, so it may be a total")
        _add_point(markups, row["label"], point)
    return markups


def _parse_number(row: dict[str, str], column: str, line_number: int) -> float:
    cell = row.get(column, "")
    with suppress(ValueError):
        if math.isfinite(number := float(cell.replace(",", ".").replace("−", "-"))):
            return number
    raise _TableError(f"line {line_number} has {cell[:40]!r} in column {column!r}, which is not a number")


def _convert_point(position: Any, is_ras: bool, scale: float = 1.0) -> Point:
    """Multiply `position` by `scale` and, if `is_ras`, convert it between RAS and LPS."""
    point = np.asarray_chkfinite(position, float) * scale
    return to_point(swap_lps_ras(point) if is_ras else point)


def _add_point(markups: Markups, label: str, point: Point) -> None:
    markups.points.setdefault(" ".join(label.split()) or f"lesion {len(markups.points) + 1}", []).append(
        point
    )
