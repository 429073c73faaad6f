"""Markups as 3D Slicer's developer guide and schema describe them."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.cohort.case_table import read_table
from lesionfield.io.markups import read_points, resolve_box
from tests.support.outlines import make_ct_grid

POINTS = {"GTV, left": [(-78.0, 24.0, 36.0)], "node": [(84.0, 42.0, -12.0)]}
COLUMNS = "# columns = id,x,y,z,ow,ox,oy,oz,vis,sel,lock,label,desc,associatedNodeID\n"


def build_mrk_json(system="LPS", sign=1):
    placed = [{"label": name, "position": [sign * x, sign * y, z]} for name, [(x, y, z)] in POINTS.items()]
    unplaced = {"label": "skipped", "position": "", "positionStatus": "missing"}
    line = {"type": "Line", "controlPoints": [{"label": "L-1", "position": [0, 0, 0]}]}
    return json.dumps(
        {
            "markups": [
                line,
                {"type": "Fiducial", "coordinateSystem": system, "controlPoints": [*placed, unplaced]},
            ]
        }
    )


FILES = {
    "lps.mrk.json": build_mrk_json(),
    "ras.mrk.json": build_mrk_json("RAS", -1),
    "5.fcsv": "# Markups fiducial file version = 5.4\n# CoordinateSystem = LPS\n" + COLUMNS
    + '1,-78,24,36,0,0,0,1,1,1,0,"GTV, left",,,2,0\n2,84,42,-12,0,0,0,1,1,1,0,node,,,2,0\n'
    + "3,9,9,9,0,0,0,1,1,1,0,skipped,,,3,0\n",
    "4.10.fcsv": "# Markups fiducial file version = 4.10\r\n# CoordinateSystem = 0\r\n" + COLUMNS
    + 'a,78,-24,36,0,0,0,1,1,1,0,"GTV, left",,\r\nb,-84,-42,-12,0,0,0,1,1,1,0,node,,\r\n',
    "table.csv": 'label,r,a,s,defined\n"GTV, left",78,-24,36,1\nnode,-84,-42,-12,1\nskipped,0,0,0,0\n',
    "excel.csv": "Label; L; P; S; Defined\nGTV, left; -78,0; 24,0; 36,0; 1,0\n;;;;\nnode; 84; 42; -12; 1\n",
    "total.csv": 'Points\n\nlabel,l,p,s\n"GTV, left",−78,24,36\nnode,84,42,-12\nTotal,6,66,24\n',
    "summe.tsv": "label\tl\tp\ts\tdefined\n"
    + "GTV, left\t-78\t24\t36\t1\nnode\t84\t42\t-12\t1\nSumme\t6\t66\t24\t2\n",
    "total.fcsv": 'a,78,-24,36,0,0,0,1,1,1,0,"GTV, left",,\nb,-84,-42,-12,0,0,0,1,1,1,0,node,,\n'
    + "Total,-6,-66,24,0,0,0,2,2,2,0,,,\n",
}  # fmt: skip


@pytest.mark.parametrize("name", FILES)
def test_each_format_yields_defined_points_in_lps(tmp_path, name):
    (tmp_path / name).write_text(FILES[name], "utf-8-sig")
    assert read_points(tmp_path / name, "lps") == POINTS


@pytest.mark.parametrize(
    "text", ["", "[]", '{"markups": [{"type": "Fiducial"}]}', build_mrk_json("XYZ"), build_mrk_json()[:90]]
)
def test_file_without_points_is_rejected(tmp_path, text):
    (tmp_path / "F.mrk.json").write_text(text)
    with pytest.raises(lf.Refusal, match=r"F\.mrk\.json"):
        read_points(tmp_path / "F.mrk.json", "lps")


def test_roi_markup_is_read_as_box(tmp_path):
    roi = {
        "type": "ROI",
        "center": [1, 2, 3],
        "size": [10, 20, 30],
        "orientation": [0, -1, 0, 1, 0, 0, 0, 0, 1],
    }
    (tmp_path / "R.mrk.json").write_text(json.dumps({"markups": [roi]}))
    corners = resolve_box(tmp_path / "R.mrk.json", "lps")
    assert make_ct_grid().enclose_box(corners) == ((-9, -3, -12), (11, 7, 18))


@pytest.mark.parametrize("degrees", [(30, 0, 0), (0, 0, 45), (20, -30, 10)])
@pytest.mark.parametrize("is_aligned_with_scan", [False, True])
def test_roi_on_tilted_scan_contains_whole_lesion(tmp_path, degrees, is_aligned_with_scan):
    rotation = phantoms.make_rigid_transform(degrees=degrees)[:3, :3]
    grid = lf.Grid.centred((5, 9, 20), (40, 40, 40), (2, 2, 2), np.eye(3)[::-1] @ rotation.T)
    is_lesion = grid.distances_mm((5, 9, 20)) < 18
    scan = lf.read(pet=lf.Volume(grid, 1 + 9.0 * is_lesion), pet_units="suv")
    orientation = np.diag([-1, -1, 1]) @ (rotation if is_aligned_with_scan else np.eye(3))
    roi = {"type": "ROI", "coordinateSystem": "RAS", "center": [-5, -9, 20], "size": [40, 40, 40]}
    path = tmp_path / "R.mrk.json"
    path.write_text(json.dumps({"markups": [roi | {"orientation": orientation.ravel().tolist()}]}))
    lesion = lf.segment(scan, (5, 9, 20), box=path, method="threshold")
    assert lesion.measurements.volume_ml == pytest.approx(is_lesion.sum() * grid.voxel_ml)
    if is_aligned_with_scan:
        assert grid.crop(lesion.request.prompt.box_window(grid)).shape == (20, 20, 20)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("label,l,p,s\na,1,2,3\nb,4,N/A,6\n", "line 3 has 'N/A' in column 'p'"),
        ("label,l,p,s\na,1,2,3\nb,4,5,6\nGesamt,5,7,9\n", "line 4 is the sum"),
        ("label,x,y,z\na,1,2,3\n", "no column 'r'"),
    ],
)
def test_table_error_names_line_and_value(tmp_path, text, cause):
    (tmp_path / "points.csv").write_text(text)
    with pytest.raises(lf.Refusal, match=cause):
        read_points(tmp_path / "points.csv", "lps")


def test_each_label_becomes_lesion_in_command_and_case_table(tmp_path):
    """The file declares LPS, so `--ras` must not convert its points."""
    phantom = phantoms.simulate_lung_pet_ct(
        size="small", tumours=(phantoms.LUNG_TUMOUR, phantoms.LUNG_NODULE)
    )
    scan, file = phantoms.write_dicom(phantom.scan, tmp_path / "scan"), tmp_path / "F.mrk.json"
    file.write_text(build_mrk_json())
    arguments = ["segment", scan, "--at", file, "--ras", "-o", tmp_path / "out"]
    assert CliRunner().invoke(main, list(map(str, arguments))).exit_code == 0
    lesions = json.loads((tmp_path / "out/result.json").read_bytes())["lesions"]
    assert {lesion["name"]: list(map(tuple, lesion["prompt"]["at"])) for lesion in lesions} == POINTS

    (tmp_path / "cases.csv").write_text("case,input,lesion,at\na,scan,,F.mrk.json\nb,scan,node,F.mrk.json\n")
    rows = read_table(tmp_path / "cases.csv", coordinates="ras").rows
    assert [row.lesion for row in rows] == [*POINTS, "node"]
    assert all(np.array_equal(np.multiply(row.prompt.at, (-1, -1, 1)), POINTS[row.lesion]) for row in rows)
