"""Each command from a cold start on the demo's scans, the same through the API, and a very large tumour."""

import tempfile
from pathlib import Path

import numpy as np

import lesionfield as lf
from benchmarks.timing import Row, get_whole_body_study, time_command, time_median, time_process

CLICKS = {"lung": "-78,24,36", "liver": "-96,14,-142"}


def make_large_tumour() -> lf.Scan:
    """Return a PET/CT with a 150 mm tumour and 1 mm CT voxels."""
    rng = np.random.default_rng(0)
    ct, pet = (
        lf.Grid.centred((0, 0, 0), (300,) * 3, (1, 1, 1)),
        lf.Grid.centred((0, 0, 0), (76,) * 3, (4, 4, 4)),
    )
    hu = np.stack([np.where(plane < 75, 40, -800).astype(np.int16) for plane in ct.distances_mm((0, 0, 0))])
    hu += rng.integers(-25, 25, ct.shape, np.int16)
    uptake = (4 - 3.5 * np.tanh((pet.distances_mm((0, 0, 0)) - 75) / 4)) * rng.normal(1, 0.1, pet.shape)
    return lf.Scan(lf.Volume(pet, uptake), lf.Volume(ct, hu), uptake=lf.model.Uptake(is_suv=True))


def time_cold_command(feature: str, *args: object) -> Row:
    seconds, peak_mb = sorted(time_command(*args) for _ in range(3))[1]
    return Row(f"{feature}, cold command", seconds, note=f"{peak_mb:.0f} MB")


def run() -> list[Row]:
    rows = [time_cold_command("`--help`", "--help")]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        output_arguments = "-o", directory / "out", "--overwrite"
        rows.append(Row("`demo`, cold command", time_command("demo", "-o", directory)[0]))
        for case, click in CLICKS.items():
            rows.append(
                time_cold_command(
                    f"`segment`, demo {case}",
                    "segment",
                    directory / "scans" / case,
                    "--at",
                    click,
                    *output_arguments,
                )
            )
        rows.append(
            time_cold_command(
                "`segment --replay`, demo lung", "segment", "--replay", directory / "lung", *output_arguments
            )
        )
        mask = directory / "lung" / "mask.nii.gz"
        rows.append(
            time_cold_command(
                "`measure`, demo lung",
                "measure",
                directory / "scans" / "lung",
                "--mask",
                mask,
                *output_arguments,
            )
        )
        studies = {f"demo {case}": (directory / "scans" / case, click) for case, click in CLICKS.items()}
        for case, (path, at) in (studies | {"whole body": get_whole_body_study()}).items():
            rows += time_api_calls(case, path, at, directory / "out")
    scan = make_large_tumour()
    volume_ml = lf.segment(scan, at=(0, 0, 0)).measurements.volume_ml
    note = f"{time_process('-m', 'benchmarks.commands')[1]:.0f} MB; {volume_ml:.0f} of 1767 mL"
    rows.append(
        Row(
            "`lf.segment`, 150 mm on a 1 mm CT",
            time_median(lambda: lf.segment(scan, (0, 0, 0))),
            note=note,
        )
    )
    return rows


def time_api_calls(case: str, path: Path, at: object, output_directory: Path) -> list[Row]:
    scan = lf.read(path)
    lesion = lf.segment(scan, at)
    return [
        Row(f"`lf.segment`, {case}", time_median(lambda: lf.segment(scan, at)), note="With measurements"),
        Row(f"`save`, {case}", time_median(lambda: lesion.save(output_directory, overwrite=True))),
    ]


if __name__ == "__main__":
    lf.segment(make_large_tumour(), at=(0, 0, 0))
