"""The ADC on a real phantom, and IVIM on real and simulated tissue: `python -m benchmarks.diffusion`."""

from collections.abc import Iterator

import numpy as np
from scipy.stats import linregress

import lesionfield as lf
from benchmarks.pages import DOCS, format_markdown_table, replace_marked_section
from benchmarks.timing import SHARED
from lesionfield.measurement import measure_lesion
from lesionfield.measurement.repeatability import compute_repeatability
from tests.support.measuring import make_cylinder_mask, simulate_moving_sphere

SCANS = SHARED / "data" / "scans"
VIALS = [
    (79, 51),
    (61, 41.5),
    (79, 31),
    (44, 51),
    (44, 31),
    (44, 71.5),
    (26.5, 61),
    (61, 82),
    (43.5, 91.5),
    (61, 62),
    (79, 72),
    (79, 91.5),
]
OUTLINES = [(2, 1), (5, 3), (7, 1), (8, 5), (8.5, 3), (8.5, 9), (9.5, 5)]  # radius in voxels, and slices
B_VALUES = np.array([0, 10, 25, 50, 100, 200, 400, 600, 800])


def measure_vials() -> Iterator[list[str]]:
    """Yield each vial's ADC error against the scanner's map, and its repeatability over three scans."""
    directory = SCANS / "adc-phantom"
    scans = [lf.read(directory / "dicom", dwi=",".join(f"{k}00{n}" for n in range(1, 6))) for k in (3, 5, 7)]
    grid = scans[0].grid
    map_scan = lf.read(directory / "scanner-adc")
    scanner_adc = map_scan.adc.sample(grid)
    for vial in VIALS:
        truth = scanner_adc[make_cylinder_mask(grid, vial, 5, 3).array].mean()
        measurements = [
            measure_lesion(scans[0], make_cylinder_mask(grid, vial, *size)).measurements for size in OUTLINES
        ]
        errors = [measured.adc_mean_mm2_s / truth - 1 for measured in measurements]
        map_errors = [
            measure_lesion(
                map_scan, make_cylinder_mask(map_scan.grid, vial, *size)
            ).measurements.adc_mean_mm2_s
            / truth
            - 1
            for size in OUTLINES
        ]
        covered = sum(measured.adc_low_mm2_s < truth < measured.adc_high_mm2_s for measured in measurements)
        repeats = [
            measure_lesion(scan, make_cylinder_mask(grid, vial, 7, 3)).measurements.adc_mean_mm2_s
            for scan in scans
        ]
        yield [
            f"{truth * 1e6:.0f}",
            f"{min(errors):+.1%} to {max(errors):+.1%}",
            f"{covered} of {len(measurements)}",
            f"{compute_repeatability([repeats]).rc_percent:.1f}%",
            f"{min(map_errors):+.1%} to {max(map_errors):+.1%}",
        ]


def measure_organs() -> list[str]:
    """Compare IVIM in real organs with SciPy's linear fit of their mean signal."""
    errors = []
    for directory in sorted((SCANS / "liver-ivim").iterdir()):
        scan = lf.read(dwi=directory / "dwi.nii.gz")
        b = np.array([image.b for image in scan.dwi])
        for organ in lf.measure(scan, directory / "organs.nii.gz").lesions:
            means = np.array([image.volume.array[organ.mask.mask_on(scan.grid)].mean() for image in scan.dwi])
            line, measurements = linregress(b[b >= 200], np.log(means[b >= 200])), organ.measurements
            errors.append(
                (
                    measurements.ivim_d_mm2_s / -line.slope - 1,
                    measurements.ivim_f - 1 + np.exp(line.intercept) / means[0],
                )
            )
    d, f = np.abs(errors).max(axis=0)
    return [f"{len(errors)} real organs: the greatest difference from SciPy's fit", f"{d:.1%}", f"{f:.3f}"]


def measure_simulated_lesions(count: int = 60) -> list[list[str]]:
    """Measure `count` spheres of 18 to 36 mm with Rician noise and breathing shifts per b-value."""
    rng, lesion_errors, voxelwise_errors, covered = np.random.default_rng(1), [], [], []
    for seed in range(count):
        d, f, radius_mm = rng.uniform((0.7e-3, 0.05, 9), (1.6e-3, 0.3, 18))
        shifts = rng.normal(0, (1.5, 1.5, 3), (len(B_VALUES), 3)) * (B_VALUES < 800)[:, None]
        scan, mask = simulate_moving_sphere(
            B_VALUES, shifts, adc=d, f=f, radius_mm=radius_mm, noise=30, seed=seed
        )
        measurements, maps = measure_lesion(scan, mask).measurements, lf.ivim_maps(scan.dwi)
        lesion_errors.append((measurements.ivim_d_mm2_s / d - 1, measurements.ivim_f - f))
        voxelwise_errors.append(
            (maps["d"].array[mask.array].mean() / d - 1, maps["f"].array[mask.array].mean() - f)
        )
        covered.append(
            (
                measurements.ivim_d_low_mm2_s < d < measurements.ivim_d_high_mm2_s,
                measurements.ivim_f_low < f < measurements.ivim_f_high,
            )
        )
    errors_by_name = {
        f"{count} simulated lesions: the mean error": lesion_errors,
        "The same of a plain voxel-wise fit": voxelwise_errors,
    }
    rows = [
        [name, *"{:.1%} {:.3f}".format(*np.abs(errors).mean(axis=0)).split()]
        for name, errors in errors_by_name.items()
    ]
    return [
        *rows,
        ["The interval holds the truth", *(f"{fraction:.0%}" for fraction in np.mean(covered, axis=0))],
    ]


if __name__ == "__main__":
    headings = [
        "Scanner's ADC, 10⁻⁶ mm²/s",
        "Error, over the outlines",
        "Interval holds it",
        "Repeatability coefficient",
        "Error on the scanner's map alone",
    ]
    for page, marker, table in (
        ("measurements.md", "adc-phantom", format_markdown_table(headings, measure_vials())),
        (
            "ivim.md",
            "ivim-accuracy",
            format_markdown_table(["Set", "D", "f"], [measure_organs(), *measure_simulated_lesions()]),
        ),
    ):
        print(table)
        replace_marked_section(DOCS / "reference" / page, marker, table)
