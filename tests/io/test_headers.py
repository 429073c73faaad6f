"""The caching header reader and the decoders agree with pydicom and SimpleITK."""

from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from lesionfield.io.dicom.file import HeaderReader
from lesionfield.io.dicom.sources import FileFinder
from tests.support import dicom

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
CHOICES = {
    "SeriesInstanceUID": ["1.2", "1.2", "1.2", "1.23"],
    "AcquisitionTime": ["11", "110000", None],
    "PatientWeight": ["7", "70", "70", "70", "70", None],
    "StationName": ["A", "A", "A", "Longer", None],
    "Units": ["BQML"] * 9 + ["CNTS"],
}


@pytest.mark.parametrize("seed", range(3))
def test_parser_cache_leaks_no_values_between_files(seed, tmp_path):
    rng = np.random.default_rng(seed)
    slices = [dataset for _ in range(5) for dataset in dicom.make_pet()]
    for dataset in slices:
        dicom.set_attributes(
            [dataset], **{key: values[rng.integers(len(values))] for key, values in CHOICES.items()}
        )
        dicom.set_radiopharmaceutical([dataset], RadionuclideTotalDose=int(rng.choice([1, 1, 1, 100])))
        dataset["RadiopharmaceuticalInformationSequence"].is_undefined_length = seed > 0
    dicom.save_datasets(
        slices, tmp_path, uid.ImplicitVRLittleEndian if seed == 1 else uid.ExplicitVRLittleEndian
    )
    for dataset, file in zip(
        slices, map(HeaderReader().read, FileFinder().find_files([str(tmp_path)])), strict=True
    ):
        for key in CHOICES.keys() - {"StationName"} | {"SOPInstanceUID"}:
            assert file.header.get_text(key) == str(dataset.get(key, ""))
        dose = file.header.get_item("RadiopharmaceuticalInformationSequence").get_number(
            "RadionuclideTotalDose"
        )
        assert dose == dataset.RadiopharmaceuticalInformationSequence[0].RadionuclideTotalDose
        assert file.decode_frame(0).tobytes() == dataset.PixelData


@pytest.mark.parametrize(
    "name",
    [
        "JPGExtended",
        "JPEG2000",
        "MR_small_padded",
        "MR_small_jpeg_ls_lossless",
        "JPEGLSNearLossless_08",
        "JPEGLSNearLossless_16",
    ],
)
def test_pydicom_sample_files_decode_as_in_simpleitk(name):
    if not (path := SAMPLES / f"{name}.dcm").exists():
        pytest.skip("pydicom is installed without its samples")
    file = HeaderReader().read(FileFinder().find_files([str(path)])[0])
    assert file.is_complete()
    np.testing.assert_array_equal(file.decode_frame(0), sitk.GetArrayFromImage(sitk.ReadImage(path))[0])


@pytest.mark.parametrize("block", [0x11, 0x18, 0xFF])
def test_private_attribute_is_found_in_any_block(block, tmp_path):
    slices = dicom.make_pet(2000, Units="CNTS", Manufacturer="Philips")
    for dataset in slices:
        dataset.add_new((0x7053, 0x10), "LO", "ANOTHER")
        dataset.add_new((0x7053, 0x1000), "DS", "7")
        dataset.add_new((0x7053, block), "LO", "Philips PET Private Group")
        dataset.add_new((0x7053, block << 8), "DS", "0.0005")
    dicom.save_datasets(slices, tmp_path)
    np.testing.assert_allclose(dicom.read_paths(tmp_path).pet.array, dicom.make_suv(), rtol=1e-5)


@pytest.mark.parametrize("is_undefined_length", [False, True])
@pytest.mark.parametrize(
    ("charset", "name"), [("ISO_IR 192", "Désoxyglucose ¹⁸F"), ("ISO_IR 144", "Глюкоза")]
)
def test_items_inherit_the_character_set(charset, name, is_undefined_length, tmp_path):
    coded = [dicom.make_item(CodeMeaning=name)]
    slices = dicom.make_pet(SpecificCharacterSet=charset)
    for dataset in dicom.set_radiopharmaceutical(
        slices, Radiopharmaceutical=None, RadiopharmaceuticalCodeSequence=coded
    ):
        dataset["RadiopharmaceuticalInformationSequence"].is_undefined_length = is_undefined_length
    dicom.save_datasets(slices, tmp_path)
    assert dicom.read_paths(tmp_path).uptake.tracer == name
