"""Every vendor's diffusion series gives the same b-images and ADC."""

import gzip
import itertools
import math
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid

from lesionfield import Refusal, phantoms
from lesionfield.io import OpenChoice
from lesionfield.io.diffusion import has_adc, has_common_gain
from lesionfield.io.formats import read_image
from lesionfield.io.voxels import scale_volume
from lesionfield.measurement import adc_map
from lesionfield.model import Grid
from tests.support import dicom
from tests.support.dicom import (
    GRID,
    make_dwi,
    make_item,
    make_mr,
    number_instances,
    set_attributes,
    set_private,
)

B_VALUES = (0, 400, 800)
DIRECTIONS = (0.8, 1.0, 1.25)  # gains whose geometric mean is 1, and whose arithmetic mean is not
DERIVED = ["DERIVED", "PRIMARY", "DIFFUSION"]


def make_ge(b, gain=1.0, header_b=None, direction_type=3):
    volume = make_mr(b, gain, Manufacturer="GE MEDICAL SYSTEMS")
    set_private(volume, 0x0043, "GEMS_PARM_01", 0x30, "SS", direction_type)
    return set_private(volume, 0x0043, "GEMS_PARM_01", 0x39, "IS", [10**9 + (header_b or b), 8, 0, 0])


def make_ge_max_b_in_standard(b, gain=1.0):
    return set_attributes(make_ge(b, gain), DiffusionBValue=800.0)


def make_ge_max_b_in_private(b, gain=1.0):
    return set_attributes(make_ge(b, gain, header_b=800), DiffusionBValue=float(b))


def make_ge_tensor(b, gain=1.0):
    volume = make_ge(b, gain, header_b=800 if b else 0, direction_type=16)
    for offset, component in zip((0xBB, 0xBC, 0xBD), (0.6, 0, 0.8), strict=True):
        set_private(volume, 0x0019, "GEMS_ACQU_01", offset, "DS", f"{component * math.sqrt(b / 800):.6f}")
    return volume


def make_siemens(b, gain=1.0, **attributes):
    volume = make_mr(b, gain, Manufacturer="SIEMENS", **attributes)
    return set_private(volume, 0x0019, "SIEMENS MR HEADER", 0x0C, "IS", b)


def make_siemens_mosaic(b, gain=1.0):
    mosaic_image = dicom.make_mosaic(
        make_siemens(b, gain, ImageType=["ORIGINAL", "PRIMARY", "DIFFUSION", "MOSAIC"]), 3, 3
    )
    set_attributes(
        mosaic_image,
        ImagePositionPatient=dicom.format_decimals(GRID.to_patient((0, -12, -10))),
        SpacingBetweenSlices=3,
    )
    return set_private(mosaic_image, 0x0019, "SIEMENS MR HEADER", 0x0A, "US", 8)


def make_philips(b, gain=1.0, direction="O", **attributes):
    """Return a volume with a separate scale per `b`, which the rescale slope does not undo."""
    scale = 1 + b / 800
    volume = make_mr(
        b, gain * scale, Manufacturer="Philips", RescaleSlope=1.7, RescaleIntercept=0, **attributes
    )
    set_private(volume, 0x2001, "Philips Imaging DD 001", 0x03, "FL", b)
    set_private(volume, 0x2001, "Philips Imaging DD 001", 0x04, "CS", direction)
    return set_private(volume, 0x2005, "Philips MR Imaging DD 001", 0x0E, "FL", scale)


def make_canon(b, gain=1.0, **attributes):
    return make_mr(b, gain, Manufacturer="TOSHIBA_MEC", DiffusionBValue=float(b) or None, **attributes)


def make_uih(b, gain=1.0):
    return set_private(make_mr(b, gain, Manufacturer="UIH"), 0x0065, "Image Private Header", 0x09, "FD", b)


def make_uih_grid(b, gain=1.0):
    slices = set_attributes(make_uih(b, gain), ImageType=["ORIGINAL", "PRIMARY", "DIFFUSION", "VFRAME"])
    tiles = [make_item(ImagePositionPatient=dataset.ImagePositionPatient) for dataset in slices]
    return set_private(dicom.make_mosaic(slices, 3, 3), 0x0065, "Image Private Header", 0x51, "SQ", tiles)


def make_standard(b, gain=1.0):
    return make_mr(b, gain, DiffusionBValue=float(b))


def make_sequence_named(b, gain=1.0):
    return make_mr(b, gain, Manufacturer="SIEMENS", SequenceName=f"*ep_b{b}#1")


def make_acquisition(vendor):
    return number_instances(*(vendor(b, gain) for b in B_VALUES for gain in (DIRECTIONS if b else (1,))))


def assert_expected_dwi(scan, b_values=B_VALUES):
    assert [image.b for image in scan.dwi] == list(b_values)
    assert scan.grid.matches(GRID)
    assert not any(image.volume.missing_slices for image in scan.dwi)
    np.testing.assert_allclose(adc_map(scan.dwi).array, dicom.ADC_MM2_S, rtol=3e-3)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian], ids=str)
@pytest.mark.parametrize(
    "vendor",
    [
        make_ge,
        make_ge_max_b_in_standard,
        make_ge_max_b_in_private,
        make_ge_tensor,
        make_siemens,
        make_siemens_mosaic,
        make_sequence_named,
        make_philips,
        make_canon,
        make_uih,
        make_uih_grid,
    ],
)
def test_read_dwi_of_each_vendor(vendor, syntax, tmp_path):
    dicom.save_datasets(make_acquisition(vendor), tmp_path, syntax)
    scan = dicom.read_paths(tmp_path)
    assert_expected_dwi(scan)
    np.testing.assert_allclose(scan.dwi[-1].volume.array, dicom.make_signal(800), rtol=1e-3)


def test_enhanced_frames_in_any_order(tmp_path):
    slices = make_acquisition(make_standard) + make_mr(
        800, 3, DiffusionBValue=800.0, DiffusionDirectionality="ISOTROPIC"
    )
    np.random.default_rng(1).shuffle(slices)
    dicom.save_datasets(dicom.make_enhanced(slices), tmp_path)
    assert_expected_dwi(dicom.read_paths(tmp_path))


@pytest.mark.parametrize(
    "build",
    [
        lambda: number_instances(make_acquisition(make_ge), make_ge(800, 2, direction_type=15)),
        lambda: number_instances(
            make_ge(0, header_b=800, direction_type=14),
            make_ge(400, direction_type=15),
            make_ge(800, direction_type=15),
        ),
        lambda: make_acquisition(make_ge) + make_dwi(1500, 2000, number=6, gain=2, ImageType=DERIVED),
        lambda: number_instances(make_acquisition(make_philips), make_philips(800, 0.3, "I")),
        lambda: number_instances(
            make_acquisition(make_philips),
            make_philips(0, 0.1, ImageType=["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED"]),
        ),
        lambda: number_instances(
            make_acquisition(make_philips), make_philips(1500, 2, "I", ImageType=DERIVED)
        ),
        lambda: (
            make_acquisition(make_siemens) + make_siemens(800, 0.1, number=6, ImageType=[*DERIVED, "ADC"])
        ),
        lambda: make_acquisition(make_siemens) + make_dwi(0, 800, number=6, ImageType=[*DERIVED, "TRACEW"]),
        lambda: make_acquisition(make_canon) + make_canon(2000, 2, number=6, SeriesDescription="cDWI"),
        lambda: (
            make_acquisition(make_canon) + make_canon(0, 2, number=2, EchoTime=100, SeriesDescription="T2")
        ),
        lambda: [
            *number_instances(
                *(
                    make_siemens(b, ImageType=[*DERIVED, "TRACEW"], SequenceName=f"*ep_b{b}t")
                    for b in B_VALUES
                )
            ),
            *make_siemens(1400, 2, number=6, ImageType=[*DERIVED, "TRACEW"], SequenceName="*ep_b0_800"),
        ],
    ],
)
def test_traces_maps_and_computed_images_are_excluded(build, tmp_path):
    dicom.save_datasets(build(), tmp_path)
    assert_expected_dwi(dicom.read_paths(tmp_path))


def test_acquired_traces_are_retained_with_single_direction_shell(tmp_path):
    traces = [make_siemens(b, ImageType=[*DERIVED, "TRACEW"], SequenceName=f"*ep_b{b}t") for b in (400, 800)]
    dicom.save_datasets(number_instances(make_siemens(50, SequenceName="*ep_b50s"), *traces), tmp_path)
    assert_expected_dwi(dicom.read_paths(tmp_path), (50, 400, 800))


def test_weighted_image_without_b_value_is_rejected_as_b0(tmp_path):
    dicom.save_datasets(
        number_instances(make_siemens(50), make_siemens(400), make_mr(800, Manufacturer="SIEMENS")), tmp_path
    )
    with pytest.raises(Refusal, match="too dark"):
        dicom.read_paths(tmp_path)


def test_read_rejects_computed_image_only(tmp_path):
    dicom.save_datasets(make_siemens(800, ImageType=[*DERIVED, "FA"]), tmp_path)
    assert dicom.get_error_code(tmp_path) == "no-usable-series"


@pytest.mark.parametrize(("vendor", "tag"), [(make_siemens_mosaic, 0x0019100A), (make_uih_grid, 0x00651051)])
def test_read_rejects_mosaic_without_private_attributes(vendor, tag, tmp_path):
    (mosaic_image,) = vendor(800)
    del mosaic_image[tag]
    dicom.save_datasets([mosaic_image], tmp_path)
    with pytest.raises(Refusal, match="mosaic") as refusal:
        dicom.read_paths(tmp_path)
    assert "unplaced-mosaic" in (
        refusal.value.code,
        getattr(refusal.value.parameters.get("cause"), "code", None),
    )


def test_b_values_varying_by_direction_form_one_shell(tmp_path):
    dicom.save_datasets(make_dwi(0, 995, 1000, 1005), tmp_path)
    assert_expected_dwi(dicom.read_paths(tmp_path), (0, 1000))


@pytest.mark.parametrize("vendor", [make_siemens, make_philips, make_canon])
def test_one_series_per_b_value_is_joined(vendor, tmp_path):
    for number, b in enumerate(B_VALUES, 5):
        dicom.save_datasets(vendor(b, number=number), tmp_path)
    dicom.save_datasets(vendor(0, 2, number=2, EchoTime=100), tmp_path)
    assert_expected_dwi(dicom.read_paths(tmp_path))
    assert_expected_dwi(dicom.read_paths(tmp_path, dwi="5,7"), (0, 800))


@pytest.mark.parametrize("numbers", [(5, 5, 6, 6, 7, 7), (5, 6, 7, 8, 9, 10), (5,) * 6])
def test_breath_hold_pairs_retain_separate_b0(numbers, tmp_path):
    b_values, gains = (0, 150, 0, 300, 0, 450), (1, 1, 1.5, 1.5, 0.7, 0.7)
    volumes = zip(b_values, gains, numbers, strict=True)
    dicom.save_datasets(
        number_instances(*(make_siemens(b, gain, number=number) for b, gain, number in volumes)), tmp_path
    )
    scan = dicom.read_paths(tmp_path)
    assert_expected_dwi(scan, sorted(b_values))
    assert [image.name for image in scan.dwi] == [
        "0_with_150",
        "0_with_300",
        "0_with_450",
        "150",
        "300",
        "450",
    ]


def test_read_dwi_preserves_position_of_series_offset_by_one_slice(tmp_path):
    higher = Grid.of(GRID.shape, GRID.spacing_mm, GRID.to_patient((1, 0, 0)))
    dicom.save_datasets(make_dwi(0, 150, grid=higher) + make_dwi(0, 300, number=6), tmp_path)
    scan = dicom.read_paths(tmp_path)
    image = scan.b_image(150)
    assert dicom.get_flag_codes(scan) == ["slices-left-out", "incomplete-slices"]
    assert image.volume.missing_slices == (0,)
    np.testing.assert_allclose(image.volume.array[1:], dicom.make_signal(150)[:-1], atol=0.6)


def test_repeated_scans_or_different_echo_times_raise_open_choice(tmp_path):
    dicom.save_datasets(make_dwi(0, 800) + make_dwi(0, 800, number=6), tmp_path / "repeat")
    dicom.save_datasets(make_dwi(50) + make_dwi(800, number=6, EchoTime=90), tmp_path / "echoes")
    for directory in tmp_path.iterdir():
        with pytest.raises(OpenChoice) as raised:
            dicom.read_paths(directory)
        assert [(candidate.role, candidate.value) for candidate in raised.value.candidates] == [
            ("dwi", "5"),
            ("dwi", "6"),
        ]
    joined = dicom.read_paths(tmp_path / "echoes", dwi=[5, 6])
    assert dicom.get_flag_codes(joined) == ["unequal-echo-times"] and not has_adc(joined.dwi)


def test_read_rejects_swapped_b_values(tmp_path):
    dicom.save_datasets(
        number_instances(
            make_standard(0), make_mr(400, DiffusionBValue=800.0), make_mr(800, DiffusionBValue=400.0)
        ),
        tmp_path,
    )
    assert dicom.get_error_code(tmp_path) == "signal-rises"


def test_ge_series_with_different_receiver_gains_give_no_adc(tmp_path):
    for number, (b, receiver) in enumerate([(0, 11), (800, 12)], 5):
        dicom.save_datasets(
            set_private(make_dwi(b, number=number), 0x0019, "GEMS_ACQU_01", 0x8A, "SS", receiver), tmp_path
        )
    scan = dicom.read_paths(tmp_path)
    assert dicom.get_flag_codes(scan) == ["unequal-gains"] and not has_adc(scan.dwi)


@pytest.mark.parametrize("indices", [(0, 1, 2, 3), (0, 3)])
def test_gain_change_on_any_series_is_detected(indices):
    images = [phantoms.simulate_liver_dwi(size="small").scan.dwi[index] for index in indices]
    assert has_common_gain(images)
    for index, gain in itertools.product(range(len(images)), (0.6, 1.6)):
        changed = replace(images[index], volume=scale_volume(images[index].volume, gain))
        assert not has_common_gain([*images[:index], changed, *images[index + 1 :]]), (index, gain)


@pytest.mark.parametrize(
    ("study", "scans"),
    [
        ("prostate-many", ["8", "17,18,19"]),
        ("adc-phantom", [",".join(str(first + n) for n in range(5)) for first in (3001, 5001, 7001)]),
    ],
)
def test_real_studies_list_each_scan_as_candidate(study, scans, shared):
    with pytest.raises(OpenChoice) as raised:
        dicom.read_paths(shared / "data/scans" / study)
    assert [candidate.value for candidate in raised.value.candidates] == scans
    scan = dicom.read_paths(shared / "data/scans" / study, dwi=scans[-1])
    assert has_adc(scan.dwi) and not scan.flags
    for images in (scan.dwi, scan.dwi[::2]):
        assert has_common_gain(images)
        for gain in (0.5, 2):
            assert not has_common_gain(
                [replace(images[0], volume=scale_volume(images[0].volume, gain)), *images[1:]]
            )
            assert not has_common_gain(
                [*images[:-1], replace(images[-1], volume=scale_volume(images[-1].volume, gain))]
            )


def test_slice_without_one_direction_is_marked_missing(tmp_path):
    dicom.save_datasets(make_acquisition(make_standard), tmp_path)[-3].unlink()
    assert [image.volume.missing_slices for image in dicom.read_paths(tmp_path).dwi] == [(), (), (5,)]


@pytest.mark.filterwarnings("ignore:The DICOM readers")
def test_real_mosaic_geometry_matches_nibabel(tmp_path):
    from nibabel.nicom.dicomwrappers import wrapper_from_data

    sample = Path(nibabel.__file__).parent / "nicom/tests/data/siemens_dwi_1000.dcm.gz"
    if not sample.exists():
        pytest.skip("nibabel is installed without its samples")
    (tmp_path / "mosaic").write_bytes(gzip.decompress(sample.read_bytes()))
    reference, image = (
        wrapper_from_data(pydicom.dcmread(tmp_path / "mosaic")),
        dicom.read_paths(tmp_path).dwi[0],
    )
    assert image.b == 1000
    np.testing.assert_array_equal(image.volume.array, reference.get_data().transpose(2, 0, 1))
    np.testing.assert_allclose(
        image.volume.grid.to_patient((40, 5, 9)), (reference.affine @ (5, 9, 40, 1))[:3], atol=0.01
    )


@pytest.mark.parametrize("vendor", ["ge", "philips", "siemens-enhanced", "canon", "uih", "prostate"])
def test_real_exports_match_reference_adc(vendor, shared):
    directory = shared / "data/scans/dwi" / vendor
    scan = dicom.read_paths(directory / "dicom")
    assert [image.b for image in scan.dwi] == np.loadtxt(directory / "expected.bval").tolist()
    assert not scan.flags
    if vendor != "ge":  # its pixels are the same at both b-values
        expected = read_image(directory / "expected_adc.nii.gz").sample(scan.grid)
        ratios = adc_map(scan.dwi).array[expected > 2e-4] / expected[expected > 2e-4]
        if vendor == "prostate":  # the scanner's own fit
            assert np.median(ratios) == pytest.approx(1.05, abs=0.01)
        else:
            assert np.percentile(ratios, [1, 99]) == pytest.approx(1, abs=2e-3)
