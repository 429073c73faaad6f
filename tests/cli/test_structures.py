import json
import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.io.labels import read_labels
from lesionfield.io.nifti_writer import write_volume
from lesionfield.registration import transform_points
from tests.support import external_validators
from tests.support.outlines import (
    compute_dice,
    compute_ml,
    compute_sphere_depth,
    get_voxel_positions,
    has_same_voxels,
    make_result,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:pydicom")
TRANSFORM = phantoms.make_rigid_transform((12, -9, 20), (1, 0, 3))
TUMOURS = (phantoms.LUNG_TUMOUR, phantoms.LUNG_NODULE)


def write_chest_ct(directory, seed, tumours=TUMOURS, **options):
    phantom = phantoms.simulate_lung_pet_ct(seed, size="small", tumours=tumours, motion=TRANSFORM, **options)
    phantoms.write_dicom(replace(phantom.scan, pet=None), directory)
    return phantom


def run_structures(*arguments, status=0):
    invocation = CliRunner().invoke(main, ["structures", *map(str, arguments)], catch_exceptions=False)
    assert invocation.exit_code == status, invocation.output
    return invocation.output


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A PET/CT's result in `result`, a planning CT in `ct`, and the structures on it in `plan`."""
    directory, source_phantom = (
        tmp_path_factory.mktemp("planning"),
        phantoms.simulate_lung_pet_ct(size="small", tumours=TUMOURS),
    )
    scan = lf.read(phantoms.write_dicom(source_phantom.scan, directory / "scan"))
    labels = sum(
        truth.mask.mask_on(scan.grid).astype("u1") * n for n, truth in enumerate(source_phantom.truths, 1)
    )
    lf.measure(scan, external_validators.to_itk_image(lf.Volume(scan.grid, labels))).save(
        directory / "result"
    )
    planning = write_chest_ct(directory / "ct", 2)
    margins = ["--margin", "CTV=5", "--margin", "PTV_60=3,5,12"]
    run_structures(directory / "result", "--onto", directory / "ct", *margins, "-o", directory / "plan")
    return directory, source_phantom, planning


def test_plastimatch_rasterises_structures_at_expected_positions(workspace):
    directory, _, planning = workspace
    rasterised = external_validators.rasterise_with_plastimatch(
        directory / "plan/rtstruct.dcm", directory / "ct/ct"
    )
    for name, truth in zip(("lesion 1", "lesion 2"), planning.truths, strict=True):
        assert get_voxel_positions(rasterised[name]).mean(axis=0) == pytest.approx(
            get_voxel_positions(truth.mask).mean(axis=0), abs=1
        )
    assert compute_dice(rasterised["lesion 1"], planning.truth) > 0.9
    lesions = np.vstack([get_voxel_positions(rasterised[name]) for name in ("lesion 1", "lesion 2")])
    gtv, ctv, ptv = (
        np.ptp(points, axis=0)
        for points in (
            lesions,
            get_voxel_positions(rasterised["CTV"]),
            get_voxel_positions(rasterised["PTV_60"]),
        )
    )
    half_voxel_mm = np.array(planning.scan.grid.spacing_mm[::-1]) / 2
    assert (np.abs((ctv - gtv) / 2 - 5) <= half_voxel_mm).all()
    assert (np.abs((ptv - gtv) / 2 - (8, 10, 17)) <= half_voxel_mm).all()
    rtstruct = pydicom.dcmread(directory / "plan/rtstruct.dcm")
    assert [item.RTROIInterpretedType for item in rtstruct.RTROIObservationsSequence] == [
        "GTV",
        "GTV",
        "CTV",
        "PTV",
    ]
    assert all(
        external_validators.get_dciodvfy_errors(path) == [] for path in (directory / "plan").glob("*.dcm")
    )


def read_registration_matrices(path):
    """Read the matrices of the REG at `path`, keyed by their source Frame of Reference UID."""
    return {
        item.FrameOfReferenceUID: np.reshape(
            item.MatrixRegistrationSequence[0].MatrixSequence[0].FrameOfReferenceTransformationMatrix, (4, 4)
        ).astype(float)
        for item in pydicom.dcmread(path).RegistrationSequence
    }


def test_plastimatch_agrees_with_registration_matrix(workspace, tmp_path):
    """Plastimatch cannot read a REG, so it receives the matrix, and writes its own REG for comparison."""
    directory, source_phantom, _ = workspace
    matrices_written, frame = (
        read_registration_matrices(directory / "plan/reg.dcm"),
        lf.read(directory / "scan").ct.series.frame_of_reference_uid,
    )
    assert transform_points(matrices_written[frame], np.array(source_phantom.click)) == pytest.approx(
        transform_points(TRANSFORM, np.array(source_phantom.click)), abs=1
    )
    inverse = np.linalg.inv(
        matrices_written[frame]
    )  # ITK's transforms go from the fixed image to the moving one
    numbers = " ".join(map(str, [*inverse[:3, :3].ravel(), *inverse[:3, 3]]))
    (tmp_path / "xf.tfm").write_text(
        "#Insight Transform File V1.0\n#Transform 0\nTransform: AffineTransform_double_3_3\n"
        f"Parameters: {numbers}\nFixedParameters: 0 0 0\n"
    )
    external_validators.run_program(
        "plastimatch", "convert", "--input", directory / "ct/ct", "--output-img", tmp_path / "ct.mha"
    )
    arguments = [
        "--input",
        directory / "result/membership.nii.gz",
        "--xf",
        tmp_path / "xf.tfm",
        "--fixed",
        tmp_path / "ct.mha",
    ]
    external_validators.run_program(
        "plastimatch", "warp", *arguments, "--interpolation", "nn", "--output-img", tmp_path / "moved.mha"
    )
    propagated = read_labels(directory / "plan/rtstruct.dcm", lf.read(directory / "ct"), "lesion 1")[0].mask
    warped_points = get_voxel_positions(external_validators.read_itk_mask(tmp_path / "moved.mha"))
    assert warped_points[warped_points[:, 0] < 0].mean(axis=0) == pytest.approx(
        get_voxel_positions(propagated).mean(axis=0), abs=0.5
    )

    images = ["--fixed-rcs", directory / "ct/ct", "--moving-rcs", directory / "scan/ct"]
    external_validators.run_program(
        "plastimatch",
        "xf-convert",
        "--input",
        tmp_path / "xf.tfm",
        *images,
        "--output-dicom",
        tmp_path / "sro",
    )
    (plastimatch_matrices,) = map(read_registration_matrices, (tmp_path / "sro").rglob("*.dcm"))
    assert plastimatch_matrices.keys() == matrices_written.keys() and all(
        np.allclose(plastimatch_matrices[uid], matrices_written[uid], atol=1e-3) for uid in matrices_written
    )


def test_pet_without_ct_is_registered_directly(workspace, tmp_path):
    directory, source_phantom, planning = workspace
    result = lf.measure(
        lf.read(directory / "scan/pet"), external_validators.to_itk_image(source_phantom.truth)
    )
    (roi,) = lf.structures(result, onto=directory / "ct", out=tmp_path).rois
    assert (
        planning.truth.grid.contains(get_voxel_positions(roi.mask).mean(axis=0))
        and compute_dice(roi.mask, planning.truth) > 0.82
    )


@pytest.fixture(scope="module")
def four_d_ct(tmp_path_factory):
    """Four phases and, as series 5, a breath-hold CT in one frame of reference; and each one's true mask."""
    directory, truths = tmp_path_factory.mktemp("4d"), []
    titles = [*(f"Gated, {percent}.0%" for percent in (0, 25, 50, 75)), "Breath hold"]
    for number, (title, down_mm) in enumerate(zip(titles, (0, 9, 18, 8, -9), strict=True), 1):
        tumour = replace(TUMOURS[0], centre=tuple(np.add(TUMOURS[0].centre, (0, down_mm / 4, -down_mm))))
        truths.append(write_chest_ct(directory / str(number), number, (tumour,)).truth)
        edit_headers(
            directory / f"{number}/ct",
            StudyInstanceUID="1.2.3.1",
            FrameOfReferenceUID="1.2.3.2",
            SeriesNumber=number,
            SeriesDescription=title,
        )
    return directory, truths


def edit_headers(directory, **tags):
    for path in directory.iterdir():
        file = pydicom.dcmread(path)
        file.update(tags)
        file.save_as(path)


def test_lesion_is_registered_to_breath_hold_ct_beside_phases(workspace, four_d_ct, tmp_path):
    directory, truths = four_d_ct
    gtv, _ = lf.structures(workspace[0] / "result", onto=directory, series="5", roi="1", out=tmp_path).rois
    assert gtv.centre_mm == pytest.approx(get_voxel_positions(truths[4]).mean(axis=0), abs=1)
    assert gtv.flags[-1].code == "outside-phases"
    assert gtv.flags[-1].parameters["distance_mm"] == pytest.approx(9.3, abs=1.5)


def test_lesion_on_average_takes_position_of_central_phase(workspace, four_d_ct, tmp_path):
    directory, truths = shutil.copytree(four_d_ct[0], tmp_path / "4d"), four_d_ct[1]
    edit_headers(directory / "5/ct", SeriesDescription="Average")
    gtv, _ = lf.structures(workspace[0] / "result", onto=directory, roi="1", out=tmp_path / "plan").rois
    assert gtv.centre_mm == pytest.approx(get_voxel_positions(truths[1]).mean(axis=0), abs=1.5)


def test_shared_frame_of_reference_moves_lesion_and_writes_no_registration(workspace, tmp_path):
    directory, _, planning = workspace
    frame_uid = lf.read(directory / "scan").ct.series.frame_of_reference_uid
    edit_headers(shutil.copytree(directory / "ct/ct", tmp_path / "ct"), FrameOfReferenceUID=frame_uid)
    output = lf.structures(directory / "result", onto=tmp_path / "ct", roi="1", out=tmp_path / "plan")
    assert compute_dice(output.rois[0].mask, planning.truth) > 0.9
    assert [path.name for path in output.files if path.suffix == ".dcm"] == ["rtstruct.dcm"]
    assert [note.code for note in output.notes] == ["shared-frame"]


def test_nifti_target_gets_one_mask_per_structure_on_its_grid(workspace, tmp_path):
    directory, _, planning = workspace
    ct = lf.Volume(planning.scan.grid.flipped([1]), planning.scan.ct.array[:, ::-1])
    write_volume(tmp_path / "ct.nii.gz", ct)
    margins = ["--margin", "../PTV=5", "--margin", "..:ptv=1"]
    run_structures(
        directory / "result",
        "--onto",
        tmp_path / "ct.nii.gz",
        "--roi",
        "1",
        *margins,
        "-o",
        tmp_path / "plan",
    )
    records = json.loads((tmp_path / "plan/structures.json").read_bytes())["structures"]
    assert [record["file"] for record in records] == [
        f"roi-{stem}.nii.gz" for stem in ("lesion_1", "PTV", "ptv_2")
    ]
    masks = [external_validators.read_itk_mask(tmp_path / "plan" / record["file"]) for record in records]
    assert all(mask.grid.matches(ct.grid) for mask in masks) and compute_dice(masks[0], planning.truth) > 0.9
    assert list(map(compute_ml, masks)) == pytest.approx(
        [record["volume_ml"] for record in records], abs=1e-3
    )


def test_real_tumour_is_propagated_to_diagnostic_ct(shared, tmp_path):
    """There is no true outline, so the reference is an independent segmentation of the diagnostic CT."""
    directory = shared / "data/scans/pet-visits/visit1"
    lesion = lf.segment(lf.read(pet=directory / "pet", ct=directory / "ct.nii.gz"), (47, 56, -303))
    (gtv,) = lf.structures(lesion, onto=directory / "ct-diagnostic.nii.gz", out=tmp_path).rois
    reference = lf.segment(lf.read(ct=directory / "ct-diagnostic.nii.gz"), (40, 29, -93)).mask
    assert gtv.volume_ml == pytest.approx(lesion.measurements.volume_ml, rel=0.01)
    assert compute_dice(gtv.mask, reference) > 0.85
    assert np.linalg.norm(gtv.centre_mm - get_voxel_positions(reference).mean(axis=0)) < 2.5


def test_itv_is_union_of_lesion_positions_in_all_phases(workspace, four_d_ct, tmp_path):
    directory, truths = four_d_ct[0], four_d_ct[1][:4]
    output = lf.structures(
        workspace[0] / "result", onto=directory, series="1", roi="1", margin={"PTV": 5}, out=tmp_path / "plan"
    )
    gtv, itv, ptv = output.rois
    grid = ptv.mask.grid
    assert compute_dice(gtv.mask, truths[0]) > 0.88 and (itv.name, itv.kind) == ("ITV", "ITV")
    assert (
        compute_dice(itv.mask, lf.Volume(grid, np.any([truth.mask_on(grid) for truth in truths], axis=0)))
        > 0.92
    )
    assert gtv.travel_mm == pytest.approx((0, 4.5, 18), abs=1.2)
    assert ptv.mask.array[itv.mask.mask_on(grid)].all()
    assert external_validators.get_dciodvfy_errors(tmp_path / "plan/rtstruct.dcm") == []


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"patient": "SOMEONE-ELSE"}, "other-patient"),
        ({"tumours": TUMOURS[1:]}, "poor-match-at-lesion"),  # as after surgery
    ],
)
def test_mismatched_planning_ct_is_rejected(workspace, tmp_path, options, code):
    write_chest_ct(tmp_path / "ct", 3, **options)
    with pytest.raises(lf.Refusal) as error:
        lf.structures(workspace[0] / "result", onto=tmp_path / "ct", out=tmp_path / "plan")
    assert error.value.code == code and not (tmp_path / "plan").exists()


@pytest.mark.parametrize(
    "margin",
    ["5", "CTV", "CTV=", "CTV=-101", "CTV=1,2,3,4", "CTV=5,5", "CTV=5mm", "CTV=nan", "CTV=500", "=5"],
)
def test_invalid_margin_is_rejected_before_reading(tmp_path, margin):
    assert "NAME=MM" in run_structures(
        tmp_path / "absent", "--margin", margin, "-o", tmp_path / "plan", status=2
    )


def test_edited_structure_set_is_preserved_or_backed_up(workspace, tmp_path):
    result, output_directory = workspace[0] / "result", tmp_path / "plan"
    run_structures(result, "--margin", "CTV=5", "-o", output_directory)
    assert not (output_directory / "reg.dcm").exists()
    edited = pydicom.dcmread(output_directory / "rtstruct.dcm")
    edited.ApprovalStatus = "APPROVED"
    edited.save_as(output_directory / "rtstruct.dcm")
    run_structures(result, "--margin", "CTV=5", "-o", output_directory)
    assert "different result" in run_structures(result, "--margin", "CTV=6", "-o", output_directory, status=2)
    assert pydicom.dcmread(output_directory / "rtstruct.dcm").ApprovalStatus == "APPROVED"
    run_structures(result, "--margin", "CTV=60", "-o", output_directory, "--overwrite")
    assert pydicom.dcmread(output_directory / "kept-rtstruct.dcm").ApprovalStatus == "APPROVED"
    assert (
        "cut off"
        in json.loads((output_directory / "structures.json").read_bytes())["structures"][-1]["flags"][0]
    )
    assert "holds a result" in run_structures(result, "-o", result, status=2)


@pytest.mark.parametrize(("name", "clash"), [("pet-ct", "gtv_mass"), ("lung-ct", "GTV-1")])
def test_add_to_preserves_structures_of_real_rtstruct(shared, tmp_path, name, clash):
    directory = shared / "data/scans" / name / "dicom"
    scan, path = lf.read(directory / "CT"), next((directory / "RS").iterdir())
    result = make_result(scan, {clash: compute_sphere_depth(scan.grid, 20, scan.grid.centre)})
    output = lf.structures(result, add_to=path, margin=["PTV 腫瘍=4"], out=tmp_path)
    original, copy = pydicom.dcmread(path, force=True), pydicom.dcmread(tmp_path / "rtstruct.dcm")
    count = len(original.StructureSetROISequence)
    for keyword in ("StructureSetROISequence", "ROIContourSequence", "RTROIObservationsSequence"):
        assert list(copy[keyword])[:count] == list(original[keyword])
    assert [item.ROIName for item in copy.StructureSetROISequence[count:]] == [f"{clash} 2", "PTV 腫瘍"]
    assert len({item.ROINumber for item in copy.StructureSetROISequence}) == count + 2
    assert (
        copy.PredecessorStructureSetSequence[0].ReferencedSOPInstanceUID
        == original.SOPInstanceUID
        != copy.SOPInstanceUID
    )
    assert external_validators.get_dciodvfy_errors(tmp_path / "rtstruct.dcm") == []
    assert has_same_voxels(
        read_labels(tmp_path / "rtstruct.dcm", scan, f"{clash} 2")[0].mask, output.rois[0].mask
    )


def test_add_to_resets_approval_and_requires_same_frame_of_reference(workspace, tmp_path):
    directory, original = (
        workspace[0],
        pydicom.dcmread(shutil.copy(workspace[0] / "plan/rtstruct.dcm", tmp_path / "RS.dcm")),
    )
    original.ApprovalStatus, original.ReviewerName, original.ReviewDate = "APPROVED", "Who^Dr", "20240301"
    original.StructureSetROISequence[2].ROIName = "Rückenmark"
    original.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    pydicom.dcmwrite(tmp_path / "RS.dcm", original)
    arguments = [directory / "result", "--add-to", tmp_path / "RS.dcm", "--roi", "2", "-o", tmp_path / "plan"]
    assert "another frame of reference" in run_structures(*arguments, status=2)
    assert '"lesion 2" is called "lesion 2 2"' in run_structures(
        *arguments, "--onto", directory / "ct", "--margin", "Опухоль=2"
    )
    copy = pydicom.dcmread(tmp_path / "plan/rtstruct.dcm")
    assert copy.ApprovalStatus == "UNAPPROVED" and "ReviewerName" not in copy
    assert [item.ROIName for item in copy.StructureSetROISequence[2:]] == [
        "Rückenmark",
        "PTV_60",
        "lesion 2 2",
        "Опухоль",
    ]
    assert list(copy.ROIContourSequence)[:4] == list(original.ROIContourSequence)
