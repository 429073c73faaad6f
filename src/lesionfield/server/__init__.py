"""A server for MONAI Label's REST protocol, which gives 3D Slicer's extension click-to-outline."""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from lesionfield.export import check_exportable, parse_export_kinds
from lesionfield.io.inputs import build_inputs
from lesionfield.loopback import HOST, open_listener, run_application
from lesionfield.model import Inputs
from lesionfield.segmentation.scans import open_scan
from lesionfield.server.datastore import Datastore
from lesionfield.server.routes import create_application


def serve(
    *paths: str | os.PathLike[str],
    out: str | os.PathLike[str] = "lesionfield-labels",
    port: int = 0,
    export: Iterable[str] = (),
    model: str | os.PathLike[str] | None = None,
    announce: Callable[[str], None] = print,
    **options: Any,
) -> None:
    """Serve MONAI Label clients on 127.0.0.1 until interrupted. Uploads are then deleted.

    Args:
        *paths: A scan to offer, as for `read`. Without one, clients upload their own images.
        out: Receives a result directory for each image whose label is saved.
        port: The port to listen on. 0 selects a free one.
        export: The exports of each saved result. An uploaded image cannot have DICOM exports.
        model: A directory that `adapt` wrote, whose weights `auto` then uses.
        announce: Called with the address to give the client, which contains the access token.
        **options: As for `read`.
    """
    has_input = Inputs(tuple(map(str, paths)), **options) != Inputs()
    scan = open_scan(build_inputs(paths, options)) if has_input else None
    kinds = check_exportable(scan, export) if scan else parse_export_kinds(export)
    token, listener = secrets.token_urlsafe(24), open_listener(port)
    with tempfile.TemporaryDirectory(prefix="lesionfield-") as directory:
        settings = {"model": os.fspath(model)} if model else {}
        datastore = Datastore(scan, Path(directory), Path(out).absolute(), kinds, settings)
        announce(f"http://{HOST}:{listener.getsockname()[1]}/{token}")
        run_application(create_application(datastore, token), listener)
