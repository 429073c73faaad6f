"""Helpers that run the CLI and edit a result's files as an external program would."""

import csv

import numpy as np
import SimpleITK as sitk
from click.testing import CliRunner

from lesionfield.cli import main


def run_cli(*args, status=0):
    result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def format_point(point):
    return ",".join(map(str, point))


def read_course_table(output_directory):
    with (output_directory / "course.csv").open(encoding="utf-8") as file:
        return {(row["lesion"].lstrip("'"), row["visit"]): row for row in csv.DictReader(file)}


def read_statuses(output_directory):
    return {
        key: row["status"] for key, row in read_course_table(output_directory).items() if key[1] != "baseline"
    }


def edit_mask(directory, transform, dtype=np.int16):
    """Apply `transform` to the labels of `mask.nii.gz` in `directory`, and return each one's volume in mL."""
    original = sitk.ReadImage(directory / "mask.nii.gz")
    labels = transform(sitk.GetArrayFromImage(original)).astype(dtype)
    edited = sitk.GetImageFromArray(labels)
    edited.CopyInformation(original)
    sitk.WriteImage(edited, directory / "mask.nii.gz")
    return [
        (labels == label).sum() * np.prod(original.GetSpacing()) / 1000 for label in np.unique(labels)[1:]
    ]


def widen_label(labels):
    """Return `labels` with label 1 dilated by two columns on each side."""
    wide = np.any([np.roll(labels == 1, step, axis=2) for step in range(-2, 3)], axis=0)
    return np.where(wide, 1, labels)


def snapshot_files(directory):
    """Return the bytes and modification time of every file under `directory`."""
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()
    }
