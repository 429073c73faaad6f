"""The server requires the token, and serves only the open scan."""

import asyncio
import http.client
import socket

import pytest
from click.testing import CliRunner

from lesionfield.cli import main
from lesionfield.model import Inputs
from lesionfield.viewer.auth_middleware import AuthMiddleware
from lesionfield.viewer.routes import MAX_EDIT_BYTES, create_application
from lesionfield.viewer.workspace import Workspace
from tests.support.viewer import Server

EDIT = "/api/scans/0/edit"


@pytest.fixture(scope="module")
def server(lung_directory, tmp_path_factory):
    with Server(lung_directory, "-o", tmp_path_factory.mktemp("viewer") / "out") as server:
        yield server


def test_every_route_requires_token(server):
    routes = create_application(Workspace(Inputs()), "").routes
    assert len(routes) > 10
    for route in routes:
        path, body = route.path.replace("{scan:int}", "0"), b"{}" if "POST" in route.methods else None
        for headers, query in (
            ({}, {}),
            ({"Authorization": "Bearer " + server.token[:-1]}, {}),
            ({}, {"token": ""}),
            ({}, {"token": "é"}),
            ({}, {"ticket": ""}),
        ):
            status, _, content = server.fetch(path, body, headers, **query)
            assert status == 403 and len(content) < 80 and server.token.encode() not in content


@pytest.mark.parametrize(
    "header",
    [
        {"Host": "attacker.example"},
        {"Host": "127.0.0.1.attacker.example:80"},
        {"Host": "localhost:80@attacker.example"},
        {"Origin": "http://attacker.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_token_is_rejected_from_other_origin(server, header):
    assert server.fetch("/api/screen", None, header, token=server.token)[0] == 403
    assert server.fetch("/api/screen", None, {"Origin": server.base_url}, token=server.token)[0] == 200


def test_ticket_is_single_use():
    guard = AuthMiddleware(create_application(Workspace(Inputs()), "secret"), "secret")
    request = {
        "type": "http",
        "headers": [(b"host", b"localhost")],
        "query_string": f"ticket={guard.ticket}".encode(),
    }
    sent = []

    async def send(message):
        sent.append(message)

    for _ in range(2):
        asyncio.run(guard(request, None, send))
    assert [message["status"] for message in sent if "status" in message] == [303, 403]
    assert (b"location", b"/?token=secret") in sent[0]["headers"]


def test_server_listens_on_loopback_only(server):
    psutil = pytest.importorskip("psutil")
    listening = [
        connection
        for connection in psutil.Process(server.process.pid).net_connections()
        if connection.status == "LISTEN"
    ]
    assert [tuple(connection.laddr) for connection in listening] == [("127.0.0.1", server.port)]


def test_page_disables_caching_and_external_resources(server):
    status, headers, _ = server.fetch("/")
    assert (status, headers["Cache-Control"], headers["Referrer-Policy"]) == (200, "no-store", "no-referrer")
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]


def test_other_files_and_patient_name_are_not_served(server):
    for name in ("../result.json", "/etc/passwd", "membership.nii.gz"):
        assert server.fetch("/api/scans/0/download", name=name)[0] == 404
    for path in ("/../server.py", "/%2e%2e/server.py", "/api/scans/1/saved"):
        assert server.fetch(path)[0] == 404
    assert b"PHANTOM" not in server.fetch("/api/screen")[2].upper()


def test_malformed_requests_leave_state_unchanged(server):
    valid = {"revision": 0, "layer": "PET", "slices": [0, 0, 0]}
    edits = [
        None,
        {},
        {"kind": "new", "point": [1, 2]},
        {"kind": "new", "point": [1e999, 0, 0]},
        {"kind": "x", "lesion": 3},
    ]
    for body in (b"", b"[1]", b"[" * 100_000, b"\xff", *(valid | {"edit": edit} for edit in edits)):
        assert server.fetch(EDIT, body)[0] in (400, 422)
    for query in ({"axis": 3, "index": 0}, {"axis": 0, "index": -1}, {"axis": 0, "index": "x"}):
        assert server.fetch("/api/scans/0/plane", layer="CT", near=0, **query)[0] in (400, 422)
    assert server.fetch("/api/scans/0/compare", b"not an outline", name="a.dcm")[0] == 422
    assert server.fetch_json("screen")["snapshot"]["revision"] == 0


def test_oversized_request_is_rejected_before_reading(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("POST", f"{EDIT}?token={server.token}", headers={"Content-Length": MAX_EDIT_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


def test_startup_errors_exit_with_short_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for arguments, cause in (
            (["--port", str(listener.getsockname()[1])], "--port"),
            ([str(tmp_path / "absent")], "absent"),
        ):
            outcome = CliRunner().invoke(main, ["view", "--no-browser", *arguments])
            assert (outcome.exit_code, outcome.stdout) == (2, "") and cause in outcome.stderr
