"""The page, in a real browser."""

import io
import shlex
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.model.grid import AXIAL
from tests.support.viewer import Server, read_lesion_records, read_mask

MARKUP = "<img src=x onerror=alert(1)>"


def test_demo_workflow_from_click_to_exports(page, tmp_path):
    output_directory, tab = tmp_path / "lesionfield-result", page.tab

    def measure_after(action, *args):
        """Submit an edit, assert that the displayed volume equals the stored one, and return it."""
        page.submit_edit(action, *args)
        assert page.read_number("Volume") == pytest.approx(
            read_lesion_records(output_directory)[0]["measurements"]["volume_ml"], abs=0.051
        )
        return read_lesion_records(output_directory)[0]["measurements"]["volume_ml"]

    with Server(cwd=tmp_path) as server:
        page.open(server).tab.get_by_text("Lung tumour, PET/CT").click()
        page.wait_until_drawn()
        click = server.fetch_json("screen")["scans"][0]["start"]
        x, y = page.go_to(click)
        clicked = measure_after(tab.mouse.click, x, y)
        truth = phantoms.simulate_lung_pet_ct(size="small").truth
        assert clicked == pytest.approx(truth.array.sum() * truth.grid.voxel_ml, rel=0.3)
        for plane in ("Axial", "Coronal", "Sagittal"):
            page.get_pane(plane).locator(".contour").wait_for()

        tight = measure_after(tab.get_by_label("Tightness").fill, "0.6")
        page.get_button("Remove").click()
        removed = measure_after(tab.mouse.click, x - 16, y)
        tab.keyboard.press("b")
        brushed = measure_after(page.drag, (x, y), (x + 70, y))
        assert clicked > tight > removed < brushed
        assert measure_after(tab.keyboard.press, "Control+z") == removed

        tab.reload()
        page.wait_until_drawn()
        assert measure_after(page.get_button("Redo").click) == brushed
        tab.get_by_label("Name", exact=True).fill(MARKUP)
        measure_after(tab.keyboard.press, "Enter")
        assert read_lesion_records(output_directory)[0]["name"] == MARKUP

        assert pydicom.dcmread(page.download("RTSTRUCT")).StructureSetROISequence[0].ROIName == MARKUP
        assert pydicom.dcmread(page.download("SEG")).pixel_array.sum() == read_mask(output_directory).sum()
        assert pydicom.dcmread(page.download("SR")).Modality == "SR"
        assert page.download("Mask").read_bytes() == (output_directory / "mask.nii.gz").read_bytes()
        assert MARKUP not in page.download("Report").read_text("utf-8")
        page.get_button("Copy the command").click()
        command = tab.evaluate("navigator.clipboard.readText()")

    subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True, capture_output=True)
    assert np.array_equal(read_mask(Path(shlex.split(command)[-1])), read_mask(output_directory))


@pytest.mark.parametrize(
    "axes",
    [
        np.array(AXIAL) @ Rotation.from_euler("xz", (12, 20), degrees=True).as_matrix(),
        ((0, 0, -1), (0, -1, 0), (-1, 0, 0)),
    ],
    ids=["oblique", "flipped"],
)
def test_contour_aligns_with_clicked_pixel_and_orientation_labels(page, axes, tmp_path):
    """The tumour is in the right lung. It is found in screenshots, so the page's geometry is not trusted."""
    lung, output_directory = phantoms.simulate_lung_pet_ct(size="small", axes=axes), tmp_path / "out"

    def locate_hot_spot(plane):
        pane = page.get_pane(plane)
        marks = pane.locator("> :not(canvas)")
        marks.evaluate_all("all => all.forEach((each) => (each.style.visibility = 'hidden'))")
        screenshot = pane.screenshot()
        marks.evaluate_all("all => all.forEach((each) => (each.style.visibility = ''))")
        brightness = np.asarray(Image.open(io.BytesIO(screenshot)).convert("RGB"), float).sum(axis=2)
        down, right = ndimage.center_of_mass(brightness > 0.5 * brightness.max())
        box = pane.bounding_box()
        return np.array([box["x"] + right + 0.5, box["y"] + down + 0.5]), right < box["width"] / 2

    with Server(phantoms.write_dicom(lung.scan, tmp_path / "scan"), "-o", output_directory) as server:
        page.open(server).wait_until_drawn()
        page.tab.get_by_label("PET opacity").fill("1")
        page.tab.mouse.click(*locate_hot_spot("MIP")[0])
        page.go_to(lung.click)
        before, on_left = locate_hot_spot("Axial")
        page.tab.mouse.move(*before)
        page.tab.keyboard.down("Control")
        page.tab.mouse.wheel(0, -100)
        page.tab.keyboard.up("Control")
        page.drag(before, before + np.array([30, -20]), "middle")
        pixel, _ = locate_hot_spot("Axial")
        assert pixel - before == pytest.approx([30, -20], abs=2)  # zoomed about the pointer, then panned
        page.tab.mouse.dblclick(*pixel)
        page.wait_until_saved()

        assert on_left and locate_hot_spot("MIP")[1]
        labels = [
            page.get_pane().locator(f".side.{edge}").inner_text()[0] for edge in ("left", "right", "top")
        ]
        assert labels == ["R", "L", "A"]
        assert page.tab.evaluate("([x, y]) => document.elementFromPoint(x, y).dataset.lesion", list(pixel))
        for plane in ("Axial", "Coronal", "Sagittal"):
            box = page.get_pane(plane).locator(".contour").bounding_box()
            middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
            assert middle == pytest.approx(locate_hot_spot(plane)[0], abs=0.12 * box["width"])

        [lesion] = read_lesion_records(output_directory)
        [click] = lesion["prompt"]["at"]
        assert not page.tab.get_by_role("alert").count()
        assert click == pytest.approx(lung.click, abs=4)
        page.tab.mouse.move(*pixel)
        displayed = page.get_pane().locator(".readout b").first.inner_text()
        assert float(displayed) == pytest.approx(
            lung.scan.pet.array[lung.scan.pet.grid.nearest(click)], abs=0.011
        )
    assert lung.truths[0].dice(lf.load(output_directory).lesions[0].mask) > 0.75


def test_saved_edits_survive_server_kill(page, lung, lung_directory, tmp_path):
    output_directory = tmp_path / "out"
    with Server(lung_directory, "-o", output_directory) as server:
        page.open(server).wait_until_drawn()
        page.click_at(lung.click)
        page.wait_until_saved()
        volume, voxels = page.read_number("Volume"), read_mask(output_directory) == 1
        page.click_at(lung.truths[1].click)
        page.tab.get_by_text("Saving…").wait_for()
        while not any(output_directory.glob(".lesionfield-*")) and page.tab.get_by_text("Saving…").count():
            pass  # until the second save is under way
    page.tab.keyboard.press("Control+z")
    page.tab.get_by_role("alert").get_by_text("The viewer has stopped").wait_for()
    claimed = page.tab.locator(".save-state.saved").count()

    with Server(output_directory) as server:
        page.open(server).wait_until_drawn()
        assert page.read_number("Volume") == volume
        assert page.tab.locator(".lesion").count() in ((2,) if claimed else (1, 2))
    assert np.array_equal(read_mask(output_directory) == 1, voxels)


def test_diffusion_box_comparison_and_adc_layer(page, tmp_path):
    liver, output_directory, tab = phantoms.simulate_liver_dwi(size="small"), tmp_path / "out", page.tab
    with Server(phantoms.write_dicom(liver.scan, tmp_path / "scan"), "-o", output_directory) as server:
        page.open(server).wait_until_drawn()
        page.drag(*(page.go_to(corner) for corner in liver.truths[0].slice_box))
        page.wait_until_saved()
        assert page.read_number("ADC") == pytest.approx(1000 * liver.truths[0].tumour.adc_mm2_s, rel=0.2)
        tab.get_by_label("Compare with", exact=True).select_option("threshold")
        page.get_pane().locator(".comparison").wait_for()
        page.get_button("Stop comparing").click()
        page.get_pane().locator(".comparison").wait_for(state="detached")
        tab.locator("input[type=file]").set_input_files(output_directory / "mask.nii.gz")
        tab.locator(".comparisons .score:has-text('1.00')").wait_for()
        page.get_pane().hover()
        number, count = map(int, page.get_pane().locator("h2 span").inner_text().split("/"))
        tab.mouse.wheel(0, 100)
        page.get_pane().get_by_text(f"{number + 1} / {count}").wait_for()
        card = tab.locator("article.lesion").bounding_box()
        for box in (unit.bounding_box() for unit in tab.locator("article.lesion dd small").all()):
            assert box["x"] + box["width"] < card["x"] + card["width"]
        page.get_button("ADC").click()
        tab.mouse.move(*page.go_to(liver.click))
        page.get_pane().locator(".readout").get_by_text("mm²/s").wait_for()
    [lesion] = read_lesion_records(output_directory)
    assert (lesion["method"], len(lesion["prompt"]["box"])) == ("auto", 2)


def test_series_selection_is_stepwise_and_reversible(page, lung, tmp_path):
    directory, tab = phantoms.write_dicom(lung.scan, tmp_path / "scan", same_frame=False), page.tab
    uids = {"pet": pydicom.uid.generate_uid(), "ct": pydicom.uid.generate_uid()}
    for number, (role, uid) in enumerate(uids.items(), 7):
        for file in list((directory / role).iterdir()):
            copy = pydicom.dcmread(file)
            copy.SeriesInstanceUID, copy.SeriesNumber, copy.SeriesDescription = uid, number, MARKUP
            copy.SOPInstanceUID = copy.file_meta.MediaStorageSOPInstanceUID = pydicom.uid.generate_uid()
            copy.save_as(directory / f"copy-{role}-{file.name}")
    with Server(directory, "-o", tmp_path / "out") as server:
        page.open(server).tab.get_by_text(MARKUP).click()
        page.get_button("Back").wait_for()
        tab.mouse.down(click_count=2)  # the second half of a double click, however late, answers nothing
        tab.mouse.up(click_count=2)
        page.get_button("Back").click()
        page.get_button("Back").wait_for(state="detached")
        tab.get_by_text(MARKUP).click()
        tab.get_by_text("CT, series 8, aligned").wait_for()  # it is in another frame of reference
        tab.get_by_text("No CT").click()
        page.wait_until_drawn()
        [source] = tab.locator(".sources p:not(.flag)").all_inner_texts()
        assert source == str(lf.read(directory, pet="7", ct="none").series_in_use[0]) and "series 7" in source
        page.submit_edit(page.click_at, lung.click)
        page.get_button("Choose again").click()
        tab.get_by_text("Return to your outlines").wait_for()
        tab.get_by_text("No CT").click()
        page.wait_until_drawn()
        page.submit_edit(page.click_at, lung.truths[1].click)
    assert lf.load(tmp_path / "out").scan.pet.series.uid == uids["pet"]
    for record, truth in zip(read_lesion_records(tmp_path / "out"), lung.truths, strict=True):
        assert record["prompt"]["at"][0] == pytest.approx(truth.click, abs=4)


def test_shortcuts_and_double_clicks_have_no_side_effects(page, lung_result):
    tab, before = page.tab, read_mask(lung_result)
    with Server(lung_result) as server:
        page.open(server).wait_until_drawn()
        slider, name = tab.get_by_label("Tightness"), tab.get_by_label("Name", exact=True)
        box = slider.bounding_box()
        volumes = [page.read_number("Volume")]
        for start, end in ((0.5, 0.7), (0.7, 0.95)):
            page.drag(*((box["x"] + fraction * box["width"], box["y"] + 10) for fraction in (start, end)))
            page.wait_until_saved()
            volumes.append(page.read_number("Volume"))
        for control, keys in ((slider, ("ArrowDown", "End")), (tab.get_by_label("Method"), ("PageUp", "k"))):
            value, number = control.input_value(), page.read_slice_number()
            for key in keys:
                control.focus()
                tab.keyboard.press(key)
            page.get_pane().get_by_text(f"{number + (1 if control is slider else -10)} / ").wait_for()
            assert control.input_value() == value
        for volume in reversed(volumes[:-1]):
            page.submit_edit(tab.keyboard.press, "Control+z")
            assert page.read_number("Volume") == volume

        name.fill("a slip")
        tab.keyboard.press("Escape")
        assert name.input_value() == "lesion 1"
        page.submit_edit(tab.get_by_label("Method").select_option, "threshold")
        assert "maximum" in tab.locator(".settings label:has-text('percent') small").first.inner_text()
        assert "reading" in page.submit_rejected_edit(tab.keyboard.press, "p")  # only auto has another
        page.submit_edit(tab.get_by_label("Method").select_option, "auto")
        assert np.array_equal(read_mask(lung_result), before)

        page.submit_edit(page.get_button("Delete").dblclick, delay=150)
        tab.keyboard.press("Delete")
        page.wait_until_saved()
    assert [lesion["name"] for lesion in read_lesion_records(lung_result)] == ["lesion 2"]


def test_edits_target_lesion_at_pointer(page, lung, lung_result):
    tab, before, other_click = page.tab, read_mask(lung_result), lung.truths[1].click
    with Server(lung_result) as server:
        page.open(server).wait_until_drawn()
        tab.keyboard.press("h")
        page.submit_edit(page.click_at, np.add(lung.click, (6, 0, 0)))
        tab.keyboard.press("h")
        assert np.array_equal(read_mask(lung_result), before)

        tab.keyboard.press("e")
        assert "nothing to remove" in page.submit_rejected_edit(page.click_at, np.add(lung.click, (0, 70, 0)))
        tab.keyboard.press("b")
        assert "No outline is near" in page.submit_rejected_edit(
            page.click_at, np.add(other_click, (0, -70, 0))
        )
        assert tab.get_by_text("10 mm wide").bounding_box()["y"] < 100
        page.submit_edit(page.click_at, np.add(other_click, (9, 0, 0)))
        after = read_mask(lung_result)
        assert np.array_equal(after == 1, before == 1) and (after == 2).sum() > (before == 2).sum()
        tab.locator("article.lesion[aria-label='lesion 2']").wait_for()

        tab.keyboard.press("o")
        x, y = page.go_to(np.add(lung.click, (-8, 0, 12)))
        page.submit_edit(page.drag, (x - 45, y - 45), (x + 45, y + 45))
        assert [bool(lesion["prompt"].get("box")) for lesion in read_lesion_records(lung_result)] == [
            True,
            False,
        ]
        assert (read_mask(lung_result) == 1).sum() == pytest.approx((before == 1).sum(), rel=0.25)


def test_points_and_boxes_can_be_moved_and_removed(page, lung, lung_result):
    tab, before = page.tab, read_mask(lung_result)

    def read_prompt():
        return read_lesion_records(lung_result)[0]["prompt"]

    with Server(lung_result) as server:
        page.open(server).wait_until_drawn()
        first, second = np.add(lung.click, (12, 0, 0)), np.add(lung.click, (0, 12, 0))
        tab.keyboard.press("x")
        page.submit_edit(page.click_at, first)
        tab.keyboard.press("o")
        page.submit_edit(page.drag, page.go_to(first), page.go_to(second))
        assert read_prompt()["not_at"][0] == pytest.approx(second, abs=2)
        page.click_at(second)
        page.submit_edit(tab.keyboard.press, "Delete")
        assert np.array_equal(read_mask(lung_result), before)

        corners = np.add(lung.click, [(-35, -35, 0), (35, 35, 0), (45, 40, 0)])
        page.submit_edit(page.drag, *map(page.go_to, corners[:2]))
        page.submit_edit(page.drag, *map(page.go_to, corners[1:]))
        assert np.allclose(read_prompt()["box"], corners[::2], atol=2)
        page.submit_edit(page.get_button("Delete Box").click)
        assert np.array_equal(read_mask(lung_result), before)

        page.get_button("Go to the longest diameter").click()
        length = page.get_pane().locator(".diameter text").text_content()
        assert (
            length
            == f"{read_lesion_records(lung_result)[0]['measurements']['longest_axial_diameter_mm']:.1f} mm"
        )
        tab.keyboard.press("m")
        page.drag(*(page.go_to(np.add(lung.click, shift), 1) for shift in ((0, 0, 0), (48, 0, 36))))
        assert float(page.get_pane("Coronal").locator(".ruler text").text_content()[:-3]) == pytest.approx(
            60, abs=1
        )
        tab.keyboard.press("Escape")
        tab.locator(".ruler").wait_for(state="detached")


def test_multi_component_upload_is_compared_with_union_and_method(page, lung_result, tmp_path):
    tab, result = page.tab, lf.load(lung_result)
    image = nibabel.load(lung_result / "mask.nii.gz")
    nibabel.save(
        nibabel.Nifti1Image(read_mask(lung_result).clip(0, 1), image.affine), tmp_path / "both.nii.gz"
    )
    lf.measure(result.scan, tmp_path / "both.nii.gz").save(tmp_path / "theirs", export=["seg"])
    with Server(lung_result) as server:
        page.open(server).wait_until_drawn()
        tab.locator("input[type=file]").set_input_files(
            (tmp_path / "theirs/seg.dcm").rename(tmp_path / "Dr Ng.dcm")
        )
        external_card = tab.locator(".comparisons article:has-text('Dr Ng.dcm')")
        assert external_card.locator(".score").text_content() == "Dice with lesion 1 + lesion 2 1.00"
        assert external_card.locator("dt:text-is('HD95') + dd").inner_text() == "0.0 mm"
        page.submit_edit(tab.get_by_label("Compare with", exact=True).select_option, "threshold")
        assert tab.get_by_label("Compare with", exact=True).input_value() == ""
        assert tab.locator(".comparisons article").count() == tab.locator(".legend li").count() == 2
        assert all(line.bounding_box()["y"] < 700 for line in tab.locator(".legend b").all())
        page.submit_edit(external_card.get_by_label("Stop comparing").click)
        assert tab.locator(".comparisons .name").all_inner_texts()[0].startswith("threshold")


def test_ct_projection_shows_bone_and_click_in_air_has_no_measurements(page, lung, lung_directory, tmp_path):
    with Server(lung_directory / "ct", "-o", tmp_path / "out") as server:
        page.open(server).wait_until_drawn()
        screenshot = np.asarray(
            Image.open(io.BytesIO(page.get_pane("MIP").locator("canvas").screenshot())).convert("L")
        )
        assert (screenshot > 245).mean() < 0.05 < (screenshot > 60).mean()
        page.submit_edit(page.click_at, lung.scan.grid.to_patient((lung.scan.grid.shape[0] // 2, 4, 4)))
        assert "no lesion" in page.tab.locator("article.lesion .flag").first.inner_text()
        assert not page.tab.locator(".numbers").count()
        assert page.get_button("RTSTRUCT").is_disabled() and page.get_button("Report").is_enabled()
