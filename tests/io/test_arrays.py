"""In-memory images and masks, in and out."""

import itertools
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import lesionfield as lf
from lesionfield import phantoms
from tests.support.outlines import AXES

ORIENTATIONS = list(itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)))
SHAPE, SPACING_MM, ORIGIN = (9, 12, 14), np.array([3.0, 2.0, 1.5]), np.array([-31.5, 47.25, -602.0])


class FakeTensor:
    """The attributes of MONAI's `MetaTensor` that lesionfield uses, without PyTorch."""

    def __init__(self, array, affine=None, meta=None):
        self.array, self.shape, self.meta = array, array.shape, meta or {}
        self.affine = None if affine is None else FakeTensor(affine)

    def detach(self):
        return SimpleNamespace(cpu=lambda: SimpleNamespace(numpy=lambda: self.array))


def make_affine(spacing_mm, axes):
    """Return the RAS affine of an image at `ORIGIN`, without using lesionfield's conversion."""
    lps = np.vstack([np.column_stack([*(axes * spacing_mm[:, None])[::-1], ORIGIN]), (0, 0, 0, 1)])
    return np.diag([-1, -1, 1, 1]) @ lps


def make_sitk(array, spacing_mm, axes):
    image = sitk.GetImageFromArray(array)
    image.SetSpacing(spacing_mm[::-1].tolist())
    image.SetOrigin(ORIGIN.tolist())
    image.SetDirection(axes[::-1].T.ravel().tolist())
    return image


# Per array type: its constructor from a (slice, row, column) array, and whether it reverses that order.
ARRAY_TYPES = {
    "numpy": (lambda array, spacing, axes: lf.Volume.from_numpy(array, spacing, ORIGIN, axes), False),
    "sitk": (make_sitk, False),
    "nibabel": (lambda array, *geometry: nibabel.Nifti1Image(array.T, make_affine(*geometry)), True),
    "tensor": (lambda array, *geometry: FakeTensor(array.T[None], make_affine(*geometry)), True),
}


def make_labels(rng):
    """Return two boxes at random positions, which no flip or transposition maps to themselves."""
    labels = np.zeros(SHAPE, np.uint8)
    z, y, x = rng.integers(0, 2, 3)
    labels[z : z + 3, y : y + 4, x : x + 5] = 1
    labels[z + 5 : z + 7, y + 7 : y + 10, x + 9 : x + 11] = 2
    return labels


@pytest.mark.parametrize("array_type", ARRAY_TYPES)
def test_round_trip_preserves_voxels_and_geometry_in_all_48_orientations(array_type):
    construct, is_transposed = ARRAY_TYPES[array_type]
    rng = np.random.default_rng(0)
    assert len(ORIENTATIONS) == 48
    for order, signs in ORIENTATIONS:
        frame = AXES["oblique"] if rng.random() < 0.5 else np.eye(3)
        axes, labels = frame[list(order)] * np.array(signs)[:, None], make_labels(rng)
        suv = np.choose(labels, [1, 10, 5]).astype(np.float32)
        scan = lf.read(pet=construct(suv, SPACING_MM, axes), pet_units="suv")
        expected = labels.T if is_transposed else labels
        centre = ORIGIN + (np.argwhere(labels == 1).mean(axis=0) * SPACING_MM) @ axes

        lesion = lf.segment(scan, centre, method="isocontour", settings={"suv": 4})
        assert lesion.centre_mm == pytest.approx(centre, abs=1e-3)
        np.testing.assert_array_equal(lesion.to_numpy(), expected == 1, strict=True)

        result = lf.measure(scan, construct(labels, SPACING_MM, axes))
        assert [lesion.measurements.suv_mean for lesion in result.lesions] == pytest.approx([10, 5])
        np.testing.assert_array_equal(result.to_numpy(), expected, strict=True)
        np.testing.assert_array_equal(lf.measure(scan, expected).to_numpy(), expected)
        # ITK's filters raise unless both images occupy the same physical space.
        difference = result.to_sitk() != make_sitk(labels, SPACING_MM, axes)
        assert not sitk.GetArrayViewFromImage(difference).any()
        image = result.to_nibabel()
        np.testing.assert_array_equal(image.dataobj, labels.T)
        np.testing.assert_allclose(image.affine, make_affine(SPACING_MM, axes), atol=1e-9)


@pytest.mark.parametrize("is_file", [False, True])
def test_mask_of_sheared_input_is_returned_on_input_voxels(tmp_path, is_file):
    labels, axes = make_labels(np.random.default_rng(0)), np.array([(0, 0.4, 1), (0, 1, 0), (1, 0, 0)])
    pet, mask = (
        nibabel.Nifti1Image(array.T, make_affine(SPACING_MM, axes)) for array in (1.0 + labels, labels)
    )
    nibabel.save(pet, tmp_path / "pet.nii")
    scan = lf.read(pet=tmp_path / "pet.nii" if is_file else pet, pet_units="suv")
    assert scan.grid.shape != SHAPE
    image = lf.measure(scan, mask).to_nibabel()
    np.testing.assert_array_equal(image.dataobj, labels.T)
    np.testing.assert_allclose(image.affine, mask.affine, atol=1e-5)


def test_images_and_masks_of_scan_are_accepted_as_inputs(tmp_path):
    phantom = phantoms.simulate_lung_pet_ct(size="small")
    original = lf.read(phantoms.write_dicom(phantom.scan, tmp_path / "scan"))
    lesion = lf.segment(original, phantom.click, box=phantom.box, method="threshold")
    scan = lf.read(pet=original.pet, ct=original.ct, pet_units="suv")
    (copy,) = lf.measure(scan, lesion.mask).lesions
    for name in ("volume_ml", "suv_max", "hu_mean"):
        assert getattr(copy.measurements, name) == pytest.approx(getattr(lesion.measurements, name))
    np.testing.assert_array_equal(copy.to_numpy(), lesion.mask.mask_on(original.grid))
    assert lf.load(copy.save(tmp_path / "result"), scan).lesions[0].digest == copy.digest


def test_b_images_and_volume_lists_are_accepted_as_dwi(tmp_path):
    phantom = phantoms.simulate_liver_dwi(size="small")
    volumes = [image.volume for image in phantom.scan.dwi]
    scans = [
        phantom.scan,
        lf.read(dwi=phantom.scan.dwi),
        lf.read(dwi=volumes, b_values=phantom.scan.b_values),
    ]
    adcs = [lf.measure(scan, phantom.truth).lesions[0].measurements.adc_mean_mm2_s for scan in scans]
    assert adcs[1:] == pytest.approx([adcs[0]] * 2)
    with pytest.raises(lf.Refusal) as error:
        lf.load(lf.measure(scans[2], phantom.truth).save(tmp_path))
    assert error.value.code == "scan-in-memory"


def test_unnamed_image_is_accepted_only_if_it_is_evidently_ct():
    phantom = phantoms.simulate_lung_pet_ct(size="small")
    assert lf.measure(phantom.scan.ct, phantom.truth).lesions[0].measurements.hu_mean > -100
    with pytest.raises(lf.Refusal, match=r"lf\.read\(pet=") as error:
        lf.segment(phantom.scan.pet, phantom.click)
    assert error.value.code == "unnamed-image"


def test_meta_tensor_channels_and_space_are_interpreted():
    values, affine = (
        np.arange(np.prod(SHAPE), dtype=np.float32).reshape(SHAPE),
        make_affine(SPACING_MM, np.eye(3)),
    )
    expected = lf.Grid.of(SHAPE, SPACING_MM, ORIGIN, np.eye(3))
    for tensor in (
        FakeTensor(values.T, affine),
        FakeTensor(values.T[None, None], affine[None]),
        FakeTensor(values.T[..., None], affine, {"spatial_shape": SHAPE[::-1]}),
        FakeTensor(values.T, np.diag([-1, -1, 1, 1]) @ affine, {"space": "LPS"}),
    ):
        pet = lf.read(pet=tensor).pet
        assert pet.grid.matches(expected) and np.array_equal(pet.array, values)


def test_missing_geometry_and_overlap_are_rejected():
    values = 1.0 + make_labels(np.random.default_rng(0))
    scan = lf.read(pet=lf.Volume.from_numpy(values, SPACING_MM))
    for code, call in [
        ("no-geometry", lambda: lf.read(pet=values)),
        ("no-geometry", lambda: lf.read(pet=FakeTensor(values, np.eye(4)))),
        ("no-geometry", lambda: lf.measure(scan, values.T > 1)),
        ("bad-grid", lambda: lf.Volume.from_numpy(values[0], SPACING_MM)),
        ("overlapping-lesions", lambda: lf.measure(scan, sphere=[(9, 9, 9, 9), (9, 9, 9, 12)]).to_numpy()),
    ]:
        with pytest.raises(lf.Refusal) as error:
            call()
        assert error.value.code == code
