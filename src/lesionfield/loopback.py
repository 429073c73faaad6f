"""What the viewer's and the MONAI Label servers share: a loopback socket, and the checks on its requests."""

import secrets
import socket
from contextlib import suppress

import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp

from lesionfield.errors import Refusal

HOST = "127.0.0.1"


def open_listener(port: int) -> socket.socket:
    """Listen on `port` of the loopback address. 0 selects a free port."""
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        template = "Cannot listen on port {port}: it is in use or reserved. Choose another <port>."
        raise Refusal("port-taken", template, port=port) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_application(application: ASGIApp, listener: socket.socket) -> None:
    """Serve `application` on `listener` until the process is interrupted."""
    config = uvicorn.Config(
        application, log_level="warning", lifespan="off", ws="none", proxy_headers=False, server_header=False
    )
    with listener, suppress(KeyboardInterrupt):
        uvicorn.Server(config).run([listener])


def is_local_request(request: Request) -> bool:
    """Return whether the Host of `request` is this machine, and its Origin, if it has one, is that host."""
    host = request.headers.get("host", "")
    name, _, port = host.partition(":")
    # Any port is accepted, since a tunnel from another machine may change it.
    is_local_host = name in (HOST, "localhost") and (not port or port.isdecimal())
    return is_local_host and request.headers.get("origin", f"http://{host}") == f"http://{host}"


def is_equal_secret(candidate: str, secret: str) -> bool:
    """Compare `candidate` with `secret` in constant time."""
    return secrets.compare_digest(candidate.encode(), secret.encode())
