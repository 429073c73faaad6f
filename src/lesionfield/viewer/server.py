"""Starts and stops the viewer."""

import secrets
import sys
import threading
import webbrowser
from collections.abc import Callable

from lesionfield.loopback import HOST, open_listener, run_application
from lesionfield.viewer.auth_middleware import AuthMiddleware
from lesionfield.viewer.routes import create_application
from lesionfield.viewer.workspace import Workspace

_SWITCH_S = 0.0005  # limits how long a click waits for the GIL during a background save


def serve(workspace: Workspace, announce: Callable[[str], None], *, port: int, browser: bool) -> None:
    """Serve the page until interrupted, then save any unsaved edits.

    Args:
        workspace: What to show.
        announce: Called with the page's URL.
        port: The port on the loopback address. 0 selects a free one.
        browser: Whether to open the page.
    """
    listener = open_listener(port)
    token = secrets.token_urlsafe(24)
    app = AuthMiddleware(create_application(workspace, token), token)
    base_url = f"http://{HOST}:{listener.getsockname()[1]}/"
    announce(f"{base_url}?token={token}")
    if browser:
        threading.Thread(
            target=webbrowser.open, args=[f"{base_url}?ticket={app.ticket}"], daemon=True
        ).start()
    else:
        app.ticket = None
    sys.setswitchinterval(_SWITCH_S)
    workspace.warm_up()
    run_application(app, listener)
    workspace.close()
