"""Time a whole-body study from DICOM to result against a stock script, then larger and zipped inputs."""

import os
import shutil
import statistics
import tempfile
import zipfile
from pathlib import Path

import lesionfield as lf
from benchmarks.timing import (
    CACHE,
    SHARED,
    Row,
    get_whole_body_study,
    time_command,
    time_median,
    time_process,
)


def get_ten_studies(study: Path) -> Path:
    """Return a directory with `study` and nine copies that have other UIDs and sparse pixel data."""
    directory = CACHE / "ten-studies"
    if not directory.exists():
        staging_directory = Path(tempfile.mkdtemp(dir=CACHE))
        shutil.copytree(study, staging_directory / "0", copy_function=os.link)
        scan = lf.read(study)
        uids = [scan.pet.series.uid, scan.ct.series.uid, scan.pet.series.frames[0].header().StudyInstanceUID]
        for number, path in enumerate(filter(Path.is_file, study.rglob("*"))):
            with path.open("rb") as file:
                header = file.read(4096)
            for copy in range(1, 10):
                changed = header
                for uid in map(str.encode, uids):
                    changed = changed.replace(uid, b"9.%d" % copy + uid[3:])
                (staging_directory / str(copy)).mkdir(exist_ok=True)
                with (staging_directory / str(copy) / str(number)).open("wb") as file:
                    file.write(changed)
                    file.truncate(path.stat().st_size)
        staging_directory.rename(directory)
    return directory


def get_zipped_study(study: Path) -> Path:
    """Return `study` as a cached, deflated zip."""
    path = CACHE / "whole-body.zip"
    if not path.exists():
        with zipfile.ZipFile(
            part := path.with_suffix(".part"), "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as file:
            for member in study.rglob("*"):
                file.write(member, member.relative_to(study))
        part.rename(path)
    return path


def time_cold_command(feature: str, *args: object, repeats: int = 3, **peer: object) -> Row:
    seconds, peaks_mb = zip(*(time_command(*args) for _ in range(repeats)), strict=True)
    return Row(f"{feature}, cold command", statistics.median(seconds), note=f"{max(peaks_mb):.0f} MB", **peer)


def run() -> list[Row]:
    study, click = get_whole_body_study()
    large, archive, pet = get_ten_studies(study), get_zipped_study(study), lf.read(study).pet.series.uid
    at = ",".join(f"{value:g}" for value in click)
    with tempfile.TemporaryDirectory() as name:
        output_arguments = "-o", Path(name) / "out", "--overwrite"
        peer = {}
        if (script := SHARED / "peers" / "stock_script.py").exists():
            runs = [time_process(script, study, at, Path(name) / "stock") for _ in range(3)]
            seconds, peak_mb = sorted(runs)[1]
            peer = {"peer": f"Stock script ({peak_mb:.0f} MB)", "peer_s": seconds}
        rows = [
            time_cold_command(
                "`segment`, whole body (900 files)",
                "segment",
                study,
                "--at",
                at,
                *output_arguments,
                headline=True,
                **peer,
            ),
            time_cold_command(
                "`segment`, the same zipped", "segment", archive, "--at", at, *output_arguments
            ),
            time_cold_command(
                "`segment`, among 9000 files", "segment", large, "--pet", pet, "--at", at, *output_arguments
            ),
            time_cold_command("`info`, whole body", "info", study),
            time_cold_command(
                "`convert`, whole body", "convert", study, "-o", Path(name) / "nifti", repeats=1
            ),
        ]
    return [
        *rows,
        Row("`lf.read`, whole body (900 files)", time_median(lambda: lf.read(study))),
        Row("`lf.read`, 9000 files", time_median(lambda: lf.read(large, pet=pet))),
    ]
