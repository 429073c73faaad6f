"""`serve`, driven by MONAI Label's own client through the calls that its 3D Slicer extension makes."""

import contextlib
import http.client
import os
import subprocess
import sys
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from monailabel.client.client import MONAILabelClient, MONAILabelClientException

import lesionfield as lf
from lesionfield import phantoms

CLICK = phantoms.LUNG_TUMOUR.centre


@contextlib.contextmanager
def start_server(directory, *arguments):
    """Yield a client of a server whose uploads go to `directory`/tmp and results to `directory`/out."""
    (directory / "tmp").mkdir()
    command = [sys.executable, "-m", "lesionfield", "serve", *map(str, arguments), "-o", directory / "out"]
    environment = os.environ | {"TMPDIR": str(directory / "tmp")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield MONAILabelClient(server.stdout.readline().strip(), str(directory), "user")
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("project")
    phantoms.write_dicom(phantoms.simulate_lung_pet_ct(size="small").scan, directory / "dicom")
    lf.convert(directory / "dicom", out=directory / "nifti")
    return directory


@pytest.fixture(scope="module")
def client(project):
    with start_server(project, project / "dicom", "--export", "rtstruct") as client:
        yield client


def find_index(image, point=CLICK):
    return list(image.TransformPhysicalPointToIndex(point))


def infer(client, model, image_id, foreground, background=(), **options):
    parameters = {
        "label": "tumour",
        "foreground": foreground,
        "background": list(background),
        "result_extension": ".nrrd",
    }
    path, answer = client.infer(model, image_id, parameters, **options)
    return sitk.ReadImage(path), answer, path


def measure_centre(label):
    statistics = sitk.LabelShapeStatisticsImageFilter()
    statistics.Execute(label)
    return statistics.GetCentroid(1)


def request_status(client, method, path, headers):
    connection = http.client.HTTPConnection(urlsplit(client.get_server_url()).netloc)
    with contextlib.closing(connection):
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


@pytest.mark.parametrize("strategy", ["PET", "CT"])
def test_offered_image_is_clicked_corrected_and_saved(client, project, tmp_path, strategy):
    info = client.info()
    assert not client.auth_enabled() and not client.train_status(True)
    assert info["models"]["lesionfield"]["type"] == "deepgrow" and strategy in info["strategies"]
    sample = client.next_sample(strategy, {})
    path = urllib.request.urlretrieve(
        f"{client.get_server_url()}/datastore/image?image={sample['id']}", tmp_path / sample["name"]
    )[0]
    image = sitk.ReadImage(path)
    assert np.linalg.det(np.reshape(image.GetDirection(), (3, 3))) > 0

    label, answer, _ = infer(client, "lesionfield", sample["id"], [find_index(image)])
    assert label.GetSize() == image.GetSize() and np.allclose(label.GetOrigin(), image.GetOrigin(), atol=1e-3)
    assert np.allclose(measure_centre(label), CLICK, atol=4)
    expected = lf.segment(lf.read(project / "dicom"), CLICK).measurements
    assert answer["measurements"]["suv_max"] == pytest.approx(expected.suv_max)
    assert answer["measurements"]["volume_ml"] == pytest.approx(expected.volume_ml, rel=0.1)

    outside = find_index(image, np.add(CLICK, (11, 0, 0)).tolist())
    corrected, _, _ = infer(client, "lesionfield", sample["id"], [find_index(image)], [outside])
    assert label[outside] == 1 and corrected[outside] == 0

    sitk.WriteImage(corrected, plain_path := tmp_path / "label.nii.gz")
    saved = client.save_label(
        sample["id"], str(plain_path), params={"label_info": [{"name": "tumour", "idx": 1}]}
    )
    (lesion,) = lf.replay(saved["result"]).lesions
    assert lesion.name == "tumour" and lesion.mask.array.sum() == sitk.GetArrayFromImage(corrected).sum()
    assert Path(saved["result"], "rtstruct.dcm").is_file()
    assert "final" in client.datastore()["objects"][sample["id"]]["labels"]
    downloaded = sitk.ReadImage(client.download_label(sample["id"], "final"))
    assert np.array_equal(sitk.GetArrayFromImage(downloaded), sitk.GetArrayFromImage(corrected))


@pytest.mark.parametrize("orientation", ["LPS", "RAI", "ASL"])
def test_session_of_input_image_keeps_voxel_order_and_uses_whole_scan(client, project, tmp_path, orientation):
    image = sitk.DICOMOrient(sitk.ReadImage(project / "nifti/ct.nii.gz"), orientation)
    sitk.WriteImage(image, path := str(tmp_path / "loaded.nrrd"))
    session_id = client.create_session(path)["session_id"]
    assert client.get_session(session_id)
    label, answer, _ = infer(client, "lesionfield", "loaded", [find_index(image)], session_id=session_id)
    assert label.GetSize() == image.GetSize() and np.allclose(
        label.GetDirection(), image.GetDirection(), atol=1e-6
    )
    assert np.allclose(measure_centre(label), CLICK, atol=4) and answer["measurements"]["suv_max"] > 5
    client.remove_session(session_id)
    with pytest.raises(MONAILabelClientException, match="no-such-image"):
        client.get_session(session_id)


def test_upload_needs_modality_and_its_result_outlives_server(project, tmp_path):
    path = str(project / "nifti/ct.nii.gz")
    clicks = [find_index(sitk.ReadImage(path))]
    with start_server(tmp_path) as client:
        session_id = client.create_session(path)["session_id"]
        with pytest.raises(MONAILabelClientException, match=r"lesionfield-ct.*unknown-modality"):
            infer(client, "lesionfield", "", clicks, session_id=session_id)
        label_path, _ = client.infer("lesionfield-ct", "", {"foreground": clicks}, session_id=session_id)
        client.upload_image(path, "../chest")  # the extension uploads again before it saves
        directories = [client.save_label("../chest", label_path)["result"] for _ in range(2)]
        assert any((tmp_path / "tmp").rglob("*.nii.gz"))
    assert directories == [str(tmp_path / "out/chest-1")] * 2
    assert not any((tmp_path / "tmp").rglob("*.nii.gz"))
    assert lf.load(directories[0]).lesions[0].mask.array.sum() == np.count_nonzero(
        nibabel.load(label_path).dataobj
    )


def test_request_without_foreground_gives_empty_mask(client):
    assert not sitk.GetArrayFromImage(infer(client, "lesionfield", "PET", [], [[1, 1, 1]])[0]).any()


@pytest.mark.parametrize(
    ("model", "foreground", "code"),
    [
        ("other", [[1, 1, 1]], "unknown-model"),
        ("lesionfield", [[1, 1]], "bad-request"),
        ("lesionfield", [[9999, 1, 1]], "outside"),
    ],
)
def test_invalid_inference_request_names_its_cause(client, model, foreground, code):
    with pytest.raises(MONAILabelClientException, match=code):
        infer(client, model, "PET", foreground)


def test_absent_label_is_not_found(client):
    with pytest.raises(MONAILabelClientException, match="no-such-label"):
        client.download_label("PET", "original")


def test_token_host_origin_and_size_are_checked(client):
    path = urlsplit(client.get_server_url()).path
    statuses = [
        request_status(client, "GET", f"{path}/info/", {}),
        request_status(client, "GET", "/info/", {}),
        request_status(client, "GET", f"{path}x/info/", {}),
        request_status(client, "GET", f"{path}/info/", {"Host": "example.invalid"}),
        request_status(client, "GET", f"{path}/info/", {"Origin": "http://example.invalid"}),
        request_status(client, "PUT", f"{path}/session/", {"Content-Length": str(2**30 + 1)}),
    ]
    assert statuses == [200, 403, 403, 403, 403, 413]
