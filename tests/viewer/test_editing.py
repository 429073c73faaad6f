"""Edits, their history and saving, without a browser."""

import json
import os
import shlex
import shutil
import tempfile
from dataclasses import fields, replace
from functools import partial

import numpy as np
import pydicom
import pytest
from click.testing import CliRunner

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.errors import Message, Refusal
from lesionfield.io.nifti_writer import write_parts
from lesionfield.measurement import adc_map
from lesionfield.model import Inputs
from lesionfield.segmentation.auto.network import WEIGHTS
from lesionfield.segmentation.registry import METHODS
from lesionfield.viewer import serialisers
from lesionfield.viewer.comparison import read_upload
from lesionfield.viewer.formatting import format_for_page
from lesionfield.viewer.workspace import Workspace
from tests.support.viewer import Editor, read_mask

NAME = "lesion 1"


@pytest.fixture
def edit(lung, lung_directory, tmp_path):
    editor = Editor(lung_directory, tmp_path / "my out")
    editor("new", point=lung.click)
    return editor


def get_volume_ml(result):
    return result.lesions[0].measurements.volume_ml


def test_viewing_writes_no_files(lung_directory, tmp_path):
    assert Editor(lung_directory, tmp_path / "out").save()["directories"][0] is None
    assert not list(tmp_path.iterdir())


def test_rejected_or_stale_edit_leaves_state_unchanged(edit):
    before = edit.session.state
    with pytest.raises(Refusal, match="outside"):
        edit("new", point=(0, 0, 5000))
    with pytest.raises(Refusal, match="another tab"):
        edit.session.apply_edit(0, before.revision - 1, {"kind": "delete", "lesion": NAME})
    assert edit.session.state is before


def test_generated_box_does_not_limit_brush(edit, lung):
    [lesion] = edit("method", value="threshold").lesions
    assert lung.truths[0].dice(lesion.mask) > 0.7
    far = np.add(lung.click, (36, 0, 0))
    assert not lesion.scan.grid.crop(lesion.request.prompt.box_window(lesion.scan.grid)).contains(far)
    mask = edit.draw_stroke(far).lesions[0].mask
    assert mask.grid.contains(far) and mask.array[mask.grid.nearest(far)]


def test_last_point_edit_decides_voxel(edit, lung):
    point = np.add(lung.click, (9, 0, 0))
    for kind in ("outside", "inside", "outside"):
        mask = edit(kind, point=point).lesions[0].mask
        assert mask.array[mask.grid.nearest(point)] == (kind == "inside")


@pytest.mark.skipif(os.name == "nt", reason="the command is quoted for PowerShell there")
@pytest.mark.parametrize("brushed", [False, True])
def test_equivalent_command_reproduces_result(edit, lung, brushed):
    edit("outside", point=np.add(lung.click, (12, 0, 0)))
    edit("tightness", value=-0.4)
    edit("new", point=lung.truths[1].click, box=lung.truths[1].slice_box, normal=(0, 0, 1))
    edit("rename", lesion="lesion 2", value='-x\'; $(rm) "é"')
    if brushed:
        edit.draw_stroke(np.add(lung.click, (-15, 0, 0)), erase=True)
    saved = edit.save()
    _, *arguments = shlex.split(saved["commands"][0])
    assert ("--replay" in arguments) == brushed
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    assert np.array_equal(read_mask(arguments[-1]), read_mask(saved["directories"][0]))
    assert [lesion.name for lesion in lf.load(arguments[-1]).lesions] == [NAME, '-x\'; $(rm) "é"']


def test_existing_result_is_replaced_only_if_opened_or_overwrite(
    edit, lung, lung_directory, monkeypatch, tmp_path
):
    output_directory = edit.session.store.path
    edit.save()
    with pytest.raises(Refusal, match="holds a result"):
        Editor(lung_directory, output_directory)
    assert get_volume_ml(Editor(output_directory).result) == get_volume_ml(edit.result)

    other = Editor(lung_directory, output_directory, overwrite=True)
    other("new", point=lung.truths[1].click)
    other.save()
    external = read_mask(output_directory)
    edit("tightness", value=0.5)
    assert edit.save()["directories"][0] == f"{output_directory}-2"
    assert np.array_equal(read_mask(output_directory), external)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "lesionfield-result").mkdir()
    assert Editor(lung_directory).session.store.path.name == "lesionfield-result-2"


def test_exports_persist_until_outline_changes(edit):
    output_directory = edit.session.store.path
    for name in ("rtstruct.dcm", "seg.dcm"):
        assert edit.session.read_file(0, name)[128:132] == b"DICM"
    assert len(list(output_directory.glob("*.dcm"))) == 2
    edit("tightness", value=1)
    [lesion] = json.loads(edit.session.read_file(0, "result.json"))["lesions"]
    assert lesion["prompt"]["tightness"] == 1
    assert not list(output_directory.glob("*.dcm"))


@pytest.mark.parametrize(
    ("name", "header"),
    [("a.mha", b"NDims = 3\nElementDataFile = other.raw\n"), ("a.nrrd", b"NRRD0004\ndatafile: b\n")],
)
def test_upload_with_detached_data_is_rejected(lung, name, header):
    with pytest.raises(Refusal, match="another file"):
        read_upload(lung.scan, name, header)


def test_contour_uses_mask_of_each_b_image(tmp_path):
    liver = phantoms.simulate_liver_dwi(size="small", breathing_mm=5)
    edit = Editor(phantoms.write_dicom(liver.scan, tmp_path / "scan"), tmp_path / "out")
    [lesion] = edit("new", point=liver.click, b=800).lesions
    assert lesion.request.prompt.b is None
    display = edit.session.scans[0].display
    assert list(display.layers) == ["b0", "b150", "b400", "b800", "ADC"]
    column = display.frame.nearest(liver.click)[2]
    paths = {
        name: serialisers.serialise_contours(display, edit.session.state, 0, layer, 2, column)[0]["path"]
        for name, layer in display.layers.items()
    }
    assert paths["ADC"] == paths["b800"] != paths["b0"]
    signal, adc = serialisers.serialise_voxel_values(display, display.layers["b400"], np.array(liver.click))
    assert (signal["label"], adc["label"]) == ("b400", "ADC")
    assert 0.3 < float(adc["value"]) < 3


def test_registered_pet_display_matches_measurement_and_replay(tmp_path):
    lung = phantoms.simulate_lung_pet_ct(
        size="small", pet_motion=phantoms.make_rigid_transform((6, -4, 8), (0, 0, 2))
    )
    directory, output_directory = (
        phantoms.write_dicom(lung.scan, tmp_path / "scan", same_frame=False),
        tmp_path / "out",
    )
    lf.segment(lf.read(directory, register=True), lung.click).save(output_directory)
    edit = Editor(output_directory)
    edit("delete")
    result = edit("new", point=np.add(lung.click, 5))
    edit.save()
    assert edit.session.scans[0].display.primary.image.grid == result.scan.pet.grid
    assert (
        lf.replay(output_directory).lesions[0].measurements.as_dict()
        == result.lesions[0].measurements.as_dict()
    )


def test_unwritable_output_is_rejected_at_startup(lung, lung_directory, tmp_path):
    (tmp_path / "mask.nii.gz").write_text("the user's own")
    for output_directory, cause in (
        (tmp_path, "would replace"),
        (tmp_path / "mask.nii.gz" / "out", "Cannot write"),
    ):
        with pytest.raises(Refusal, match=cause):
            Editor(lung_directory, output_directory)
    edit = Editor(lung_directory, tmp_path, overwrite=True)
    edit("new", point=lung.click)
    assert read_mask(edit.save()["directories"][0]).any()


def test_split_lesion_is_restored_when_neighbour_is_deleted_after_reopening(edit, lung):
    full_ml = get_volume_ml(edit.result)
    requests = [
        edit.result.lesions[0].request,
        lf.Request("lesion 2", lf.Prompt((tuple(np.add(lung.click, (8, 0, 0))),))),
    ]
    reopened = Editor(lf.segment_many(edit.result.scan, requests).save(edit.session.store.path))
    assert get_volume_ml(reopened.result) < 0.9 * full_ml
    alone = reopened("delete", lesion="lesion 2")
    assert get_volume_ml(alone) == full_ml == get_volume_ml(lf.replay(reopened.save()["directories"][0]))
    assert not any("lesion 2" in flag for flag in alone.lesions[0].flags)


def test_setting_changes_outline_and_command(edit):
    at_40 = get_volume_ml(edit("method", value="threshold"))
    assert get_volume_ml(edit("setting", name="percent", value="70")) < at_40
    assert "--set percent=70.0" in edit.save()["commands"][0]
    with pytest.raises(Refusal, match="percent"):
        edit("setting", name="percent", value="170")
    assert get_volume_ml(edit("setting", name="percent", value="")) == at_40


def test_page_message_omits_coordinate_options(edit):
    with pytest.raises(Refusal) as error:
        edit("new", point=(0, 0, 9000))
    assert "does not reach that point" in format_for_page(error.value)
    assert "--" not in format_for_page(error.value)


def test_slider_drag_is_one_undo_step(edit):
    first = edit.result
    *_, second = (edit("tightness", value=value, gesture=1) for value in (0.2, 0.4))
    *_, last = (edit("tightness", value=value, gesture=2) for value in (0.6, 1))
    assert get_volume_ml(last) < get_volume_ml(second) < get_volume_ml(first)
    assert [edit(kind) for kind in ("undo", "undo", "redo", "redo")] == [second, first, second, last]
    assert not edit("delete").lesions
    assert edit("undo") is last and edit.selected == NAME


def test_no_op_edit_adds_no_undo_step(edit, lung):
    before = edit.session.state
    for kind in ("new", "inside"):
        edit(kind, point=np.add(lung.click, 4))
    edit("rename", value=f" {NAME} ")
    assert edit.session.state is before


def test_switching_back_to_method_restores_outline_and_settings(edit, lung, tmp_path):
    edit("outside", point=np.add(lung.click, (12, 0, 0)))
    auto = edit.result.lesions[0]
    edit("method", value="threshold")
    at_60 = get_volume_ml(edit("setting", name="percent", value="60"))
    assert edit("method", value="auto").lesions[0].request == auto.request
    assert get_volume_ml(edit("method", value="threshold")) == at_60

    imported = Editor(
        lf.measure(auto.scan, auto.save(tmp_path / "ours") / "mask.nii.gz").save(tmp_path / "theirs")
    )
    [external] = imported.result.lesions
    imported("method", lesion=external.name, value="threshold")
    assert "imported" in imported.get_findings()["lesions"][0]["methods"]
    assert imported("method", lesion=external.name, value="imported").lesions[0].request == external.request


def test_every_setting_has_help_text():
    for name, method in METHODS.items():
        assert {field.name for field in fields(method.load().Settings)} <= serialisers._get_setting_help(
            name
        ).keys(), name


def test_lesion_colour_survives_deletion_and_rename(lung_result):
    edit = Editor(lung_result)
    first, second = (lesion["colour"] for lesion in edit.get_findings()["lesions"])
    edit("delete")
    edit("rename", lesion="lesion 2", value="nodule")
    assert first != second == edit.get_findings()["lesions"][0]["colour"]


def test_multi_structure_upload_lists_names_and_errors_name_the_file(lung_result):
    edit = Editor(lung_result)
    upload = partial(read_upload, edit.result.scan, "RS", edit.session.read_file(0, "rtstruct.dcm"))
    assert upload() == ([], {NAME: NAME, "lesion 2": "lesion 2"})
    [comparison], _ = upload("lesion 2")
    [(against, dice)] = comparison.compute_dice_scores(edit.result.lesions, [])
    assert (comparison.source, against) == ("RS", "lesion 2") and dice > 0.97
    with pytest.raises(Refusal, match=r"Dr Ng\.dcm") as error:
        read_upload(edit.result.scan, "Dr Ng.dcm", b"not an outline")
    assert tempfile.gettempdir() not in str(error.value)


def test_download_preserves_step_figures(lung_result, tmp_path):
    output_directory = lf.replay(lung_result).save(tmp_path / "explained", explain=True)
    Editor(output_directory).session.read_file(0, "seg.dcm")
    assert (output_directory / "steps-1.png").is_file() and (output_directory / "seg.dcm").is_file()


def test_demo_result_opens_after_directory_rename(tmp_path):
    workspace = Workspace(Inputs(), tmp_path / "out")
    workspace.choose_option("liver")
    session = workspace.screen.session
    state, _ = session.apply_edit(0, 0, {"kind": "new", "point": session.scans[0].display.start})
    workspace.close()
    assert get_volume_ml(Editor((tmp_path / "out").rename(tmp_path / "kept")).result) == get_volume_ml(
        state.get_result(0)
    )


def test_other_reading_toggles(edit):
    [lesion], editor = edit.result.lesions, edit.session.scans[0].editor
    [other], _ = editor.build_requests(edit.result, {"kind": "other-reading", "lesion": NAME}, None, None)
    assert other == replace(lesion.request, prompt=replace(lesion.request.prompt, other_reading=True))
    taken = replace(edit.result, lesions=(replace(lesion, request=other),))
    assert editor.build_requests(taken, {"kind": "other-reading", "lesion": NAME}, None, None)[0] == [
        lesion.request
    ]


def test_new_lesions_use_configured_model(lung, lung_directory, tmp_path):
    model = shutil.copytree(WEIGHTS, tmp_path / "model")
    edit = Editor(lung_directory, tmp_path / "out", model=str(model))
    assert edit("new", point=lung.click).lesions[0].request.settings["model"] == str(model)


def test_page_message_maps_or_omits_options():
    message = Message("no-suv", "It has no SUV. Give <weight_kg>. Or draw <box>. Or add <overwrite=True>.")
    assert (
        format_for_page(message)
        == "It has no SUV. Give --weight-kg. Or draw a box. Options go on the command line."
    )


def test_every_series_in_pet_directory_can_be_opened(lung_directory, tmp_path):
    directory, series = shutil.copytree(lung_directory / "pet", tmp_path / "pets"), pydicom.uid.generate_uid()
    for file in list(directory.iterdir()):
        copy = pydicom.dcmread(file)
        copy.SeriesInstanceUID, copy.SeriesNumber = series, 7
        copy.SOPInstanceUID = copy.file_meta.MediaStorageSOPInstanceUID = pydicom.uid.generate_uid()
        copy.save_as(directory / f"copy-{file.name}")
    workspace, opened = (
        Workspace(Inputs(pet=str(directory), ct=str(lung_directory / "ct")), tmp_path / "out"),
        set(),
    )
    for choice in workspace.screen.choices:
        workspace.choose_option(choice.value)
        opened.add(tuple(serialisers.serialise_screen(workspace)["scans"][0]["sources"]))
        workspace.go_back()
    assert [len(sources) for sources in opened] == [2, 2]


def test_pet_longer_than_ct_is_flagged_and_opens_alone(shared, tmp_path):
    edit, heart = Editor(shared / "data/scans/pet-ct/dicom", tmp_path / "out"), (60, -30, -300)
    screen = serialisers.serialise_screen(edit.workspace)
    assert "leaves out 680 mm" in screen["scans"][0]["flags"][-1]
    with pytest.raises(Refusal) as error:
        edit("new", point=heart)
    assert "open the PET alone" in format_for_page(error.value)
    edit.workspace.choose_option(screen["choices"][0]["value"])
    assert edit.result.scan.kind == "PET" and edit.result.scan.grid.contains(heart)


def test_scanner_adc_map_is_clickable_layer(tmp_path):
    liver = phantoms.simulate_liver_dwi(size="small")
    adc = adc_map(liver.scan.dwi)
    write_parts(tmp_path / "adc.nii.gz", adc.grid, [adc.crop(adc.grid.whole)], np.float32)
    workspace = Workspace(Inputs(adc=str(tmp_path / "adc.nii.gz")), tmp_path / "out")
    [scan] = serialisers.serialise_screen(workspace)["scans"]
    assert (scan["primary"], scan["sources"], scan["has_projection"]) == ("ADC", ["ADC: adc.nii.gz"], False)
    state, _ = workspace.screen.session.apply_edit(0, 0, {"kind": "new", "point": liver.click})
    assert liver.truths[0].dice(state.get_result(0).lesions[0].mask) > 0.6
