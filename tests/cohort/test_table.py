from dataclasses import fields

import numpy as np
import pytest

from lesionfield.cohort import spreadsheet
from lesionfield.cohort.case_table import parse_methods, read_table
from lesionfield.cohort.directory_names import assign_directory_names
from lesionfield.errors import Refusal
from lesionfield.model import Inputs, Prompt

CLEAN = "case,pet,at,not_at,weight_kg\nP1,scans/p.nii,-1.5 2 3.25,4 5 6,70.5\n"


def parse_table(tmp_path, text):
    (tmp_path / "cases.csv").write_bytes(text.encode())
    return read_table(tmp_path / "cases.csv")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace("\n", ",,\n,,,,\n\n"),
        'Lung study, "2024"\n\n' + CLEAN + "# exported on Monday\n" + CLEAN.split()[0],
        "Case,PET,at (mm),notat,Weight (kg)\nP1,scans/p.nii,-1.5 2 3.25,4 5 6,70.5\n",
        "sep=;\nCase;PET;At;Not at;Weight_KG\nP1;scans\\p.nii;-1,5 2 3,25;4 5 6;70,5\n",
        'case, pet, at, not-at, weight_kg\n P1 , scans/p.nii, "-1.5,2,3.25", "(4, 5, 6)", "70,5"\n',
        '"","case","pet","at","not_at","weight_kg","ct"\n"1","P1","scans/p.nii",−1.5 2 3.25,4 5 6,70.5,NA',
    ],
)
def test_table_parses_identically_in_every_csv_dialect(tmp_path, text):
    (case,) = parse_table(tmp_path, text).cases
    (row,) = case.rows

    assert (case.name, row.error) == ("P1", None)
    assert case.inputs == Inputs(pet=str(tmp_path / "scans/p.nii"), weight_kg=70.5)
    assert row.prompt == Prompt(at=((-1.5, 2, 3.25),), not_at=((4, 5, 6),))


@pytest.mark.parametrize(
    "text", ["6586.2", "6586,2", "6,586.2", "6.586,2", "6\xa0586,2", "6'586.2", "6,5862E+03"]
)
def test_number_parses_in_every_locale(text):
    assert spreadsheet.parse_number(text) == 6586.2


def test_unquoted_decimal_comma_is_refused(tmp_path):
    for text in (
        "case,pet,at,weight_kg,height_cm\na,p,1 2 3,70,5,",
        "case,pet,at,weight_kg,\na,p,1 2 3,70,5",
    ):
        assert '"70,5"' in parse_table(tmp_path, text).rows[0].error.message


def test_points_round_trip_with_every_separator():
    rng = np.random.default_rng(0)
    for _ in range(200):
        points = rng.uniform(-999, 999, (rng.integers(1, 4), 3)).round(rng.integers(1, 4)).tolist()
        for inner, outer, mark in ("  .", " ;.", ",,.", ", .", " ;,", "  ,", ";;,", ";|,"):
            text = outer.join(inner.join(str(x).replace(".", mark) for x in point) for point in points)
            assert spreadsheet.parse_point_list(text) == tuple(map(tuple, points)), text


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("not_at", "1,5,2,5,3,5", "two points, or one with decimal commas"),
        ("not_at", "10,20 30", "three numbers"),
        ("not_at", "1 2", "three numbers"),
        ("not_at", "1 2 inf", "not a number"),
        ("box", "1,5 2,5 3,5", "six numbers"),
        ("half_life_s", "6,586", "6586 or 6.586"),
        ("weight_kg", "70 kg", "without a unit"),
        ("weight_kg", "0", "above zero"),
        ("register", "perhaps", "yes or no"),
        ("method", "otsu", "no method"),
        ("settings", "50", "NAME=VALUE"),
    ],
)
def test_invalid_cell_fails_row_with_line_and_text(tmp_path, column, value, cause):
    good, bad = parse_table(tmp_path, f"Title\ncase;pet;at;{column}\na;p;1 2 3;\n\nb;p;1 2 3;{value}\n").rows

    assert not good.error
    assert bad.error.message.startswith(f'Line 5: {column} is "{value}".') and cause in bad.error.message


@pytest.mark.parametrize(
    ("lines", "causes"),
    [
        ("a,p,1,2,3,4", ["more cells than the header"]),
        (",p,1 2 3", ["case is empty"]),
        ("a,,1 2 3", ["names no scan"]),
        ("a,p,1 2 3\na,q,4 5 6", ['Line 3: pet is "q"'] * 2),
        ("a,p,1 2 3,x\na,,4 5 6,x", ["", 'line 2 has "x" too']),
    ],
)
def test_invalid_rows_have_errors(tmp_path, lines, causes):
    rows = parse_table(tmp_path, "case,pet,at,lesion\n" + lines).rows

    for row, cause in zip(rows, causes, strict=True):
        assert cause in str(row.error) and bool(cause) == bool(row.error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("case,pet,at\n\n", "no rows"),
        ("case,at\na,1 2 3", "no header"),
        ("case,pet,at,AT\na,p,1 2 3,1 2 3", "two columns called at"),
        ('case,pet,at,note\na,p,1 2 3,"big\nb,p,1 2 3,\nc,p,1 2 3,', "Line 2 .* quotation mark"),
        ("case,pet,at\n" + "a,p,1 2 3\n" * 4, "more than 3 rows"),
    ],
)
def test_invalid_tables_are_refused(tmp_path, monkeypatch, text, cause):
    monkeypatch.setattr(spreadsheet, "MAX_ROWS", 3)
    with pytest.raises(Refusal, match=cause):
        parse_table(tmp_path, text)


@pytest.mark.parametrize(
    "title",
    [
        "Weight",
        "weight (lb)",
        "Height [m]",
        "Dose (mCi)",
        "wieght_kg",
        "not_att",
        "box (RAS)",
        "masks",
        "Gender",
    ],
)
def test_probably_misnamed_column_is_refused(tmp_path, title):
    with pytest.raises(Refusal) as caught:
        parse_table(tmp_path, f"case,pet,at,{title}\na,p,1 2 3,1")
    assert caught.value.code == "doubtful-column" and title in str(caught.value)


def test_user_columns_are_copied_unless_they_contain_paths(tmp_path):
    titles = ["dose_gy", "weight loss", "lesion_id", "age", "own Weight", "mri"]
    cohort = parse_table(
        tmp_path, f"case,pet,at,{','.join(titles)}\na,p,1 2 3,60,n/a,7,61,70,Smith/t2.nii.gz"
    )

    assert cohort.user_columns == titles and list(cohort.select_copied_columns(()).values()) == titles[:-1]


@pytest.mark.parametrize(
    ("title", "cell"),
    [
        ("source", "scans/Surname_Name_MRN1"),
        ("source", "elsewhere/Surname^Name"),
        ("source", "scans/Smith"),
        ("source", "local/Smith"),
        ("source", "archive\\Smith"),
        ("source", "../Smith"),
        ("source", "Smith/"),
        ("source", "Smith report.pdf"),
        ("note", "copied from /mnt/Smith on Monday"),
        ("Original folder", "2019/Smith"),
    ],
)
def test_user_column_with_relative_path_is_neither_copied_nor_grouped_by(tmp_path, title, cell):
    (tmp_path / "local").mkdir()
    cohort = parse_table(tmp_path, f"case,pet,at,{title}\na,p,1 2 3,\nb,p,1 2 3,{cell}")

    assert not cohort.select_copied_columns(())
    with pytest.raises(Refusal, match="without paths"):
        cohort.find_group_column(title)


@pytest.mark.parametrize(
    "cell",
    ["PET/CT", "n/a", "29/04/2024", "R-CHOP/ABVD", "T2/N0/M0", "5 mg/kg", "2 /day", "lung / liver", "1.5"],
)
def test_user_column_with_slash_is_copied(tmp_path, cell):
    cohort = parse_table(tmp_path, f"case,pet,at,pathology\na,p,1 2 3,{cell}")
    assert cohort.select_copied_columns(()) == {"pathology": "pathology"}


def test_workbook_is_refused_with_conversion_hint(tmp_path):
    (tmp_path / "cases.xlsx").write_bytes(b"PK\x03\x04\xff\xfe")
    with pytest.raises(Refusal, match="CSV UTF-8"):
        read_table(tmp_path / "cases.xlsx")


def test_non_adjacent_rows_of_case_share_scan(tmp_path):
    text = 'case,input,pet,at,note\n1,dicom,4,1 2 3,"two\nlines"\n01,,p,1 2 3\n1,,,4 5 6\n'
    first, second = parse_table(tmp_path, text).cases

    assert first.inputs == Inputs((str(tmp_path / "dicom"),), pet="4")
    assert [(row.lesion, row.line.number) for row in first.rows] == [("lesion 1", 2), ("lesion 2", 5)]
    assert second.name == "01"


def test_none_excludes_image_from_input(tmp_path):
    first, second = parse_table(tmp_path, "case,input,pet,ct,at\na,dicom,,None,1 2 3\nb,,7,None,1 2 3").cases

    assert (first.inputs.ct, second.inputs.ct, second.inputs.pet) == ("none", None, str(tmp_path / "7"))


def test_every_scan_option_has_column(tmp_path):
    names = [field.name for field in fields(Inputs) if field.name != "paths"]
    (case,) = parse_table(tmp_path, f"case,at,{','.join(names)}\na,1 2 3{',1' * len(names)}").cases

    assert all(getattr(case.inputs, name) for name in names)


def test_parse_methods_keeps_settings_per_method():
    methods = parse_methods(["FCM, fcm:use_ct=false,threshold:percent=42,5", "fcm"])

    assert list(map(str, methods)) == ["fcm", "fcm:use_ct=false", "threshold:percent=42.5"]


def test_directory_names_are_portable_and_distinct():
    unchanged = ["P 1", "é", "v1.2"]
    changed = [
        "p 1",
        "e\u0301",
        "..",
        "../x",
        "/x",
        "a\\b",
        "C:x",
        "NUL",
        "com1.txt",
        "x.",
        ".batch",
        "x" * 300,
    ]
    directories = assign_directory_names([*unchanged, *changed, "Results.csv"], reserved=["results.csv"])

    assert [directories[name] for name in unchanged] == unchanged
    for name in [*changed, "Results.csv"]:
        assert directories[name].replace("_", "").replace("-", "").isalnum() and len(directories[name]) < 50
    assert len({directory.lower() for directory in directories.values()}) == len(directories)
