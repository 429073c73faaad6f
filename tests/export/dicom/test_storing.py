"""C-STORE tests against nodes started on 127.0.0.1: Orthanc, and pynetdicom for the failure cases."""

import contextlib
import json
import socket
import subprocess
import threading
import time

import pydicom
import pytest
from click.testing import CliRunner
from pynetdicom import AE, AllStoragePresentationContexts, evt

import lesionfield as lf
from lesionfield import phantoms
from lesionfield.cli import main
from lesionfield.io.nifti_writer import write_parts
from tests.support import external_validators

HOST = "127.0.0.1"


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A result with three exports in `result`, and structures with a registration in `plan`."""
    directory = tmp_path_factory.mktemp("exports")
    first, later = (phantoms.simulate_lung_pet_ct(seed, size="small") for seed in (0, 1))
    scan = lf.read(phantoms.write_dicom(first.scan, directory / "scan"))
    result = lf.measure(scan, external_validators.to_itk_image(first.truth))
    result.save(directory / "result", export=["rtstruct", "seg", "sr"])
    lf.structures(result, onto=phantoms.write_dicom(later.scan, directory / "later"), out=directory / "plan")
    return directory


@pytest.fixture
def orthanc(tmp_path):
    """The port of an Orthanc that stores under `archive`, has no HTTP server and accepts only localhost."""
    external_validators.require_program("Orthanc")
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "StorageDirectory": str(tmp_path / "archive"), "IndexDirectory": str(tmp_path / "index"),
        "HttpServerEnabled": False, "DicomAet": "ARCHIVE", "DicomPort": port, "DicomCheckCalledAet": True,
        "DicomAlwaysAllowEcho": False, "DicomAlwaysAllowStore": False, "DicomCheckModalityHost": True,
        "DicomModalities": {"us": ["LESIONFIELD", HOST, port]},
    }  # fmt: skip
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    with subprocess.Popen(
        ["Orthanc", tmp_path / "orthanc.json"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            assert any("Orthanc has started" in line for line in server.stderr)
            yield port
        finally:
            server.kill()


@contextlib.contextmanager
def start_node(on_store, contexts=AllStoragePresentationContexts):
    entity = AE("NODE")
    entity.supported_contexts = contexts
    server = entity.start_server((HOST, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, on_store)])
    try:
        yield f"NODE@{HOST}:{server.server_address[1]}"
    finally:
        server.shutdown()


@contextlib.contextmanager
def start_proxy(to, forward_request, forward_response):
    """Relay one connection to the node `to`. The callbacks get the bytes so far, and may delay a chunk."""

    def relay(source, target, callback):
        byte_count = 0
        with contextlib.suppress(OSError):
            while chunk := source.recv(4096):
                for part in (chunk[:20], chunk[20:]):
                    callback(byte_count)
                    target.sendall(part)
                    byte_count += len(part)
            target.shutdown(socket.SHUT_WR)

    def serve():
        with server.accept()[0] as client, socket.create_connection((HOST, to.split(":")[1])) as node:
            threading.Thread(target=relay, args=(node, client, forward_response), daemon=True).start()
            relay(client, node, forward_request)

    with socket.create_server((HOST, 0)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        threading.Thread(target=serve, daemon=True).start()
        yield f"NODE@{HOST}:{server.getsockname()[1]}"


@pytest.fixture(scope="module")
def large_file(exports, tmp_path_factory):
    """An RTSTRUCT of over 1 MB, which exceeds the socket buffers."""
    dataset, path = pydicom.dcmread(exports / "plan/rtstruct.dcm"), tmp_path_factory.mktemp("large") / "a.dcm"
    dataset.EncapsulatedDocument = bytes(2**20)
    dataset.save_as(path)
    return path


def get_send_error(*arguments, **options):
    with pytest.raises(lf.Refusal) as error:
        lf.send(*arguments, **options)
    return error.value


def test_orthanc_stores_every_export_unchanged(exports, orthanc, tmp_path):
    to = f"ARCHIVE@{HOST}:{orthanc}"
    for name, count in (("result", 3), ("plan", 2), ("plan", 2)):
        invocation = CliRunner().invoke(main, ["send", str(exports / name), "--to", to])
        assert invocation.exit_code == 0 and invocation.output.count("stored, success (0x0000)") == count, (
            invocation.output
        )
    stored = [pydicom.dcmread(path) for path in (tmp_path / "archive").rglob("*") if path.is_file()]
    exported = [pydicom.dcmread(path) for path in exports.glob("*/*.dcm")]
    assert len(stored) == 5 and {dataset.SOPInstanceUID: dataset for dataset in stored} == {
        dataset.SOPInstanceUID: dataset for dataset in exported
    }
    assert get_send_error(exports / "plan", to.replace("ARCHIVE", "OTHER")).code == "node-refused"
    assert get_send_error(exports / "plan", to, calling_aet="STRANGER").code == "node-refused"


def test_send_reports_status_of_each_file(exports):
    statuses = {"RTSTRUCT": 0xB000, "SEG": 0xA700}
    contexts = [
        context
        for context in AllStoragePresentationContexts
        if context.abstract_syntax != pydicom.uid.ComprehensiveSRStorage
    ]
    with start_node(lambda event: statuses[event.dataset.Modality], contexts) as to:
        _, rtstruct, seg, sr = str(get_send_error(exports / "result", to)).splitlines()
    assert "rtstruct.dcm: stored, warning" in rtstruct and "NOT stored" in seg and "Out of Resources" in seg
    assert "NOT stored, the node does not accept Comprehensive SR" in sr


def test_send_reports_timeout_and_unreachable_node(exports):
    with socket.create_server((HOST, 0)) as silent:
        to = f"NODE@{HOST}:{silent.getsockname()[1]}"
        assert get_send_error(exports / "plan", to, timeout_s=0.3).code == "node-timeout"
    with socket.socket() as closed:
        closed.bind((HOST, 0))
        assert (
            get_send_error(exports / "plan", f"NODE@{HOST}:{closed.getsockname()[1]}").code
            == "node-unreachable"
        )
    done = threading.Event()
    with start_node(lambda _: done.wait() and 0) as to:
        assert "timed out" in str(get_send_error(exports / "plan", to, timeout_s=1.5))
        done.set()


@pytest.mark.parametrize(
    "to",
    ["", "127.0.0.1:104", "NODE@127.0.0.1", "NODE@:104", "NODE@127.0.0.1:99999", "A" * 17 + "@127.0.0.1:1"],
)
def test_send_rejects_invalid_address(exports, to):
    assert get_send_error(exports / "plan", to).code == "bad-address"


def test_send_rejects_images_and_stale_exports(exports, tmp_path):
    result = lf.load(exports / "result")
    result.save(tmp_path / "edited", export=["rtstruct"])
    mask = result.lesions[0].mask
    write_parts(
        tmp_path / "edited/mask.nii.gz", result.scan.grid, [lf.Volume(mask.grid, mask.array[::-1])], "u1"
    )
    with start_node(lambda _: pytest.fail("something was sent")) as to:
        assert get_send_error(exports / "scan/ct", to).code == "nothing-to-send"
        assert get_send_error(tmp_path / "edited", to).code == "stale-export"


@pytest.mark.parametrize("stage", ["association", "upload", "response"])
def test_send_times_out_when_node_stalls_within_message(large_file, stage):
    finished, stored, response_offsets = threading.Event(), threading.Event(), []

    def forward_request(byte_count):
        if stage == "upload" and byte_count > 20_000:
            finished.wait()

    def forward_response(byte_count):
        if stage == "association" or (stage == "response" and stored.is_set()):
            response_offsets.append(byte_count)
            if len(response_offsets) > 1:
                finished.wait()

    with (
        start_node(lambda _: stored.set() or 0) as node,
        start_proxy(node, forward_request, forward_response) as to,
    ):
        error = get_send_error(large_file, to, timeout_s=1)
        finished.set()
    assert error.code == ("node-timeout" if stage == "association" else "not-stored")
    assert stage == "association" or "NOT confirmed, the node timed out after 1 s" in str(error)


def test_send_completes_upload_that_lasts_longer_than_timeout(large_file):
    with (
        start_node(lambda _: 0) as node,
        start_proxy(node, lambda _: time.sleep(0.006), lambda _: None) as to,
    ):
        (response,) = lf.send(large_file, to, timeout_s=2)
    assert response.is_stored


def test_send_rejects_invalid_timeout_title_and_file(exports):
    with start_node(lambda _: pytest.fail("something was sent")) as to:
        assert get_send_error(exports / "plan", to, timeout_s=0).code == "bad-timeout"
        assert get_send_error(exports / "plan", to, calling_aet="").code == "bad-address"
        assert get_send_error(exports / "plan/structures.png", to).code == "not-dicom"
