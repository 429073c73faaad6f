"""External programs that validate the DICOM output. `.ci/judges` installs them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from lesionfield.model import Grid, Volume


def require_program(program):
    """Skip the test if `program` is not installed, or fail it under .ci/run."""
    if shutil.which(program) is None:
        stop = pytest.fail if os.environ.get("LESIONFIELD_CI") else pytest.skip
        stop(f"needs {program}, which .ci/judges installs")


def run_program(program, *arguments, check=True):
    """Run `program` with `arguments`, and return its stdout and stderr."""
    require_program(program)
    process = subprocess.run(
        [program, *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    assert not (check and process.returncode), process.stdout + process.stderr
    return process.stdout + process.stderr


def get_dciodvfy_errors(path):
    lines = run_program("dciodvfy", path, check=False).splitlines()
    assert {"RTStructureSet", "Segmentation", "ComprehensiveSR", "SpatialRegistration"} & set(lines), (
        lines
    )  # dciodvfy recognised the IOD
    return [line for line in lines if "Error" in line or "Abort" in line]


def rasterise_with_plastimatch(rtstruct, series_directory):
    """Rasterise each structure of `rtstruct` on the grid that plastimatch reads from `series_directory`."""
    output_path = Path(rtstruct).parent / "plastimatch"
    run_program(
        "plastimatch",
        "convert",
        "--input",
        rtstruct,
        "--referenced-ct",
        series_directory,
        "--output-prefix",
        output_path,
    )
    return {path.stem: read_itk_mask(path) for path in output_path.glob("*.mha")}


def read_dcmqi_segments(seg):
    """Read each segment of `seg` as its attributes and mask, keyed by segment number."""
    output_path = Path(seg).parent / "dcmqi"
    output_path.mkdir()
    run_program(
        "segimage2itkimage", "--inputDICOM", seg, "--outputDirectory", output_path, "--outputType", "nrrd"
    )
    segments = json.loads((output_path / "meta.json").read_bytes())["segmentAttributes"]
    return {
        attributes["labelID"]: (attributes, read_itk_mask(output_path / f"{attributes['labelID']}.nrrd"))
        for (attributes,) in segments
    }


def read_dcmqi_report(sr):
    output_path = Path(sr).with_suffix(".json")
    run_program("tid1500reader", "--inputDICOM", sr, "--outputMetadata", output_path)
    return json.loads(output_path.read_bytes())


def read_itk_mask(path):
    """Read the mask at `path` with ITK, independently of the lesionfield reader."""
    image = sitk.ReadImage(path)
    axes = np.reshape(image.GetDirection(), (3, 3)).T[::-1]
    grid = Grid.of(image.GetSize()[::-1], image.GetSpacing()[::-1], image.GetOrigin(), axes)
    return Volume(grid, sitk.GetArrayFromImage(image) > 0)


def to_itk_image(volume):
    image = sitk.GetImageFromArray(
        volume.array.view(np.uint8) if volume.array.dtype == bool else volume.array
    )
    image.SetSpacing(volume.grid.spacing_mm[::-1])
    image.SetOrigin(volume.grid.origin)
    image.SetDirection(np.array(volume.grid.axes)[::-1].T.ravel().tolist())
    return image
