"""Each invalid input raises `Refusal`, or withholds the SUV, with its documented code."""

import errno
import io
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

import lesionfield as lf
from lesionfield.io import limits, slabs
from lesionfield.io.formats import nifti, read_image
from lesionfield.io.planning_ct import read_planning_ct
from lesionfield.model import Grid
from tests.support import dicom
from tests.support.dicom import GRID, make_ct, make_dwi, make_pet, set_attributes, set_radiopharmaceutical

CORONAL = Grid.of(GRID.shape, GRID.spacing_mm, GRID.origin, ((0, 1, 0), (0, 0, -1), (1, 0, 0)))
DISTANT = Grid.of(GRID.shape, GRID.spacing_mm, (0, 0, 900))


def write_dicom(datasets, syntax=uid.ExplicitVRLittleEndian):
    dicom.save_datasets(datasets, Path("dicom"), syntax)
    return "dicom"


def write_file(name, content):
    Path(name).write_bytes(content)
    return name


def make_image(shape=(4, 4, 4), dtype=np.float32):
    return nibabel.Nifti1Image(np.ones(shape, dtype), np.eye(4))


def read_with_bval(content):
    make_image((4, 4, 4, 2)).to_filename("dwi.nii")
    write_file("dwi.bval", content)
    return lf.read(dwi="dwi.nii")


def write_encrypted_zip():
    with zipfile.ZipFile("scan.zip", "w") as archive:
        archive.writestr("IM0", b"x")
        archive.infolist()[0].flag_bits |= 1
    return "scan.zip"


def write_zip_with_corrupt_member():
    with zipfile.ZipFile("scan.zip", "w") as archive:
        archive.writestr("IM0", b"content")
    return write_file("scan.zip", Path("scan.zip").read_bytes().replace(b"content", b"corrupt"))


def write_undecodable_ct():
    for path in Path(write_dicom(make_ct(), uid.JPEGLosslessSV1)).iterdir():
        path.write_bytes(path.read_bytes().replace(b"\xff\xd8\xff", b"\0\0\0"))
    return "dicom"


def stack_oversized_slab():
    points = np.array([[-1e6, -1e6, 0], [1e6, 1e6, 0]])
    return slabs.stack_slabs(GRID, points, np.array([0, 0, 1.0]), np.array([[0, 3.0]]), None)


INVALID_INPUTS = {
    "no-scan": lf.read,
    "not-a-path": lambda: lf.read(""),
    "no-such-path": lambda: lf.read("absent"),
    "no-dicom": lambda: lf.read(write_file("notes.txt", b"text")),
    "unnamed-image": lambda: lf.read(write_file("pet.nii", b"")),
    "implausible-option": lambda: lf.read("dicom", weight_kg=900),
    "not-a-time": lambda: lf.read("dicom", injection_time="noon"),
    "zip-password": lambda: lf.read(write_encrypted_zip()),
    "unreadable-file": lambda: lf.read(write_zip_with_corrupt_member()),
    "damaged-file": lambda: lf.read(ct=write_file("ct.nii", b"truncated")),
    "not-an-image-file": lambda: read_image(write_file("mask.png", b"")),
    "no-geometry": lambda: read_image(np.ones((4, 4, 4))),
    "no-voxels": lambda: read_image(make_image((4, 0, 4))),
    "over-limit": lambda: read_with_bval(bytes(limits.MAX_TEXT_BYTES + 1)),
    "dimensions": lambda: read_image(sitk.Image(4, 4, sitk.sitkUInt8)),
    "several-volumes": lambda: read_image(make_image((4, 4, 4, 2))),
    "not-plain-values": lambda: read_image(make_image(dtype=np.complex64)),
    "no-b-values": lambda: lf.read(dwi=make_image((4, 4, 4, 2))),
    "not-utf8": lambda: read_with_bval("0 800".encode("utf-16")),
    "not-a-b-value": lambda: read_with_bval(b"0 8OO"),
    "b-value-count": lambda: read_with_bval(b"0 400 800"),
    "b-value-unit": lambda: read_with_bval(b"0 0.8"),
    "ambiguous-b-value": lambda: read_with_bval(b"0 1,000"),
    "b-values-stated": lambda: lf.read(write_dicom(make_dwi(0, 800)), b_values=(0, 800)),
    "different-planes": lambda: lf.read(
        write_dicom(make_dwi(0) + make_dwi(800, number=6, grid=CORONAL)), dwi="5,6"
    ),
    "no-such-series": lambda: lf.read(write_dicom(make_ct()), ct="9"),
    "several-series": lambda: lf.read(write_dicom(make_ct() + make_ct(number=4)), ct="2,4"),
    "different-patients": lambda: lf.read(write_dicom(make_pet() + make_ct(PatientID="B")), pet="3", ct="2"),
    "no-overlap": lambda: lf.read(write_dicom(make_pet() + make_ct(grid=DISTANT))),
    "unusable-geometry": lambda: lf.read(write_dicom(make_ct(PixelSpacing=[0, 0]))),
    "undecodable-pixels": lambda: lf.read(write_undecodable_ct()).ct.array,
    "uptake-against-headers": lambda: lf.read(write_dicom(make_pet()), uptake_min=90),
    "no-planning-ct": lambda: read_planning_ct(write_dicom(make_pet()), None, None),
    "which-planning-ct": lambda: read_planning_ct(write_dicom(make_ct() + make_ct(number=4)), None, None),
    "which-phases": lambda: read_planning_ct(
        write_dicom(make_ct() + make_ct(number=4, FrameOfReferenceUID="9.9")), "2", "4"
    ),
    "structure-too-large": stack_oversized_slab,
}


@pytest.mark.parametrize("code", INVALID_INPUTS)
def test_invalid_input_raises_code(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(lf.Refusal) as raised:
        INVALID_INPUTS[code]()
    assert raised.value.code == code


def test_full_temporary_directory_raises_no_temporary_space(tmp_path, monkeypatch):
    class FullFile(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    make_image().to_filename(tmp_path / "pet.nii")
    monkeypatch.setattr(nifti, "_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(nifti.tempfile, "TemporaryFile", FullFile)
    assert dicom.get_error_code(pet=tmp_path / "pet.nii") == "no-temporary-space"


NO_SUV_CAUSES = {
    "missing-value": lambda: make_pet(PatientWeight=None),
    "implausible-value": lambda: make_pet(PatientWeight=900),
    "slices-disagree": lambda: (datasets := make_pet())[:4] + set_attributes(datasets[4:], Units="GML"),
    "weight-against-height": lambda: make_pet(PatientWeight=1),
    "nuclide-against-half-life": lambda: set_radiopharmaceutical(make_pet(), RadionuclideHalfLife=1223),
    "implausible-dose": lambda: set_radiopharmaceutical(make_pet(), RadionuclideTotalDose=10),
    "injection-time": lambda: set_radiopharmaceutical(make_pet(), RadiopharmaceuticalStartTime="113000"),
    "injection-date": lambda: set_radiopharmaceutical(
        make_pet(), RadionuclideHalfLife=282276, Radiopharmaceutical=None
    ),
    "unknown-time-zone": lambda: set_radiopharmaceutical(
        make_pet(), RadiopharmaceuticalStartTime=None, RadiopharmaceuticalStartDateTime="20250314090000+0000"
    ),
    "no-scan-time": lambda: make_pet(SeriesTime=None, AcquisitionTime=None),
    "no-decay-correction": lambda: make_pet(DecayCorrection=None),
    "not-attenuation-corrected": lambda: make_pet(CorrectedImage=["DECY"]),
    "unusable-rescale": lambda: set_attributes(make_pet(), RescaleSlope=-1),
    "no-pet-units": lambda: make_pet(Units=None),
    "not-an-activity": lambda: make_pet(Units="CPS"),
    "units-against-suv-type": lambda: make_pet(Units="GML", SUVType="BSA"),
    "unknown-suv-type": lambda: make_pet(Units="GML", SUVType="OTHER"),
    "no-lean-mass": lambda: make_pet(Units="GML", SUVType="IBW", PatientWeight=8, PatientSize=0.7),
}


@pytest.mark.parametrize("code", NO_SUV_CAUSES)
def test_no_suv_flag_has_cause_code(code, tmp_path):
    dicom.save_datasets(NO_SUV_CAUSES[code](), tmp_path)
    (flag,) = lf.read(tmp_path).flags
    assert (flag.code, flag.parameters["cause"].code) == ("no-suv", code)
