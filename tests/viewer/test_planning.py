"""Creating, downloading and sending radiotherapy structures from the page."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
from pynetdicom import AE, AllStoragePresentationContexts, evt

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.viewer.planning import Planner
from lesionfield.viewer.serialisers import serialise_plan
from tests.support.outlines import compute_sphere_depth, make_ct_grid, make_result
from tests.support.viewer import Server


def test_structures_are_registered_expanded_downloaded_and_sent(page, lung, lung_result, tmp_path):
    from playwright.sync_api import expect

    transform = phantoms.make_rigid_transform((12, -9, 20), (1, 0, 3))
    planning = phantoms.simulate_lung_pet_ct(
        2, size="small", tumours=[truth.tumour for truth in lung.truths], motion=transform
    )
    phantoms.write_dicom(replace(planning.scan, pet=None), tmp_path / "ct")
    received, entity = [], AE("NODE")
    entity.supported_contexts = AllStoragePresentationContexts
    on_store = (evt.EVT_C_STORE, lambda event: received.append(event.dataset) or 0)
    node = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=[on_store])
    to, tab = f"NODE@127.0.0.1:{node.server_address[1]}", page.tab
    try:
        with Server(lung_result, "--onto", tmp_path / "ct", "--to", to) as server:
            page.open(server).wait_until_drawn()
            tab.get_by_text("Radiotherapy structures").click()
            tab.locator(".planning").get_by_label("lesion 2").uncheck()
            page.get_button("Add a margin").click()
            page.get_button("Make structures").click()
            expect(tab.locator(".planning .flag", has_text="A margin needs a name")).to_be_in_viewport()
            tab.locator("button.lesion:has-text('lesion 2')").click()
            tab.get_by_label("Name", exact=True).fill("nodule")
            page.submit_edit(tab.keyboard.press, "Enter")
            tab.get_by_label("Size of margin 1").fill("5,5,8")
            page.get_button("Make structures").click()
            page.get_button("rtstruct.dcm").wait_for()
            expect(page.get_button(f"Send to {to}")).to_be_in_viewport()
            tab.reload()
            tab.locator(".structures [data-plane=Axial] .comparison").nth(1).wait_for()
            assert tab.get_by_label("Size of margin 1").input_value() == "5,5,8"
            with tab.expect_download() as download:
                page.get_button("RTSTRUCT").click()
            assert (
                download.value.suggested_filename == "result_lesion-1_CTV-5x5x8mm_on-planning-CT_rtstruct.dcm"
            )
            rtstruct = pydicom.dcmread(download.value.path())
            assert [roi.ROIName for roi in rtstruct.StructureSetROISequence] == ["lesion 1", "CTV"]
            assert (
                rtstruct.FrameOfReferenceUID
                == pydicom.dcmread(tmp_path / "ct/ct/0001.dcm").FrameOfReferenceUID
            )
            page.get_button(f"Send to {to}").click()
            tab.get_by_text("rtstruct.dcm: stored, success").wait_for()
            assert [dataset.Modality for dataset in received] == ["REG", "RTSTRUCT"]
            assert received[1].SOPInstanceUID == rtstruct.SOPInstanceUID

            other_tab = server.fetch_json("scans/0/plan", {"lesions": [1], "margins": [["CTV", "15"]]})[
                "made"
            ]
            for label in ("rtstruct.dcm", f"Send to {to}"):
                with tab.expect_response("**/structures/**") as response:
                    page.get_button(label).click()
                assert "Another tab" in response.value.text()
                tab.locator(".planning .flag", has_text="Another tab").wait_for()

            page.submit_edit(tab.locator("article.lesion input[type=range]").first.fill, "0.5")
            tab.locator(".structures").wait_for(state="detached")
            path = f"/api/scans/0/structures/{other_tab['id']}"
            assert server.fetch(f"{path}/download", name="rtstruct.dcm")[0] == 422
            assert server.fetch(f"{path}/send", {})[0] == 422 and len(received) == 2
    finally:
        node.shutdown()


def test_structures_on_image_file_are_offered_as_masks_and_not_sent(tmp_path):
    grid = make_ct_grid()
    result = make_result(
        lf.Scan(ct=lf.Volume(grid, np.zeros(grid.shape))), {"GTV": compute_sphere_depth(grid, 14)}
    )
    planner = Planner(to="no address")
    created = planner.create_structures(result, tmp_path, [1], [("PTV", "3")])
    assert serialise_plan(planner, result)["made"]["files"] == ["roi-GTV.nii.gz", "roi-PTV.nii.gz"]
    with pytest.raises(lf.Refusal) as error:
        planner.send_structures(result, created.id)
    assert error.value.code == "nothing-to-send"

    lf.structures(result, out=created.directory, margin={"PTV": 15}, overwrite=True)
    with pytest.raises(lf.Refusal, match="Another program"):
        planner.send_structures(result, created.id)
