"""Drives Debian's Firefox through Marionette, since Playwright drives only its own build of it."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import time

# With no name lookups, nothing in the background can reach another machine.
_PREFERENCES = {
    "marionette.port": 0,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "app.normandy.enabled": False,
    "dom.push.connection.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "browser.safebrowsing.update.enabled": False,
    "browser.newtabpage.enabled": False,
    "browser.startup.page": 0,
}
_TIMEOUT_S = 60


def find_firefox():
    return shutil.which("firefox-esr")


class Firefox:
    """One window. A call sends a WebDriver command, and gives its value."""

    def __init__(self, stream):
        self._stream = stream
        self._read()
        self("NewSession", capabilities={}, timeouts={"implicit": 1000 * _TIMEOUT_S})

    def __call__(self, command, **parameters):
        message = json.dumps([0, 1, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read()
        assert not error, error
        return result.get("value") if isinstance(result, dict) else result

    def find(self, selector):
        """Waits for an element."""
        return self("FindElement", using="css selector", value=selector)

    def run_script(self, source, *arguments):
        return self("ExecuteScript", script=source, args=list(arguments))

    def drag(self, element, *offsets):
        """Presses at the first offset from an element's middle, and releases at the last."""
        first, *rest = ({"type": "pointerMove", "origin": element, "x": x, "y": y} for x, y in offsets)
        actions = [first, {"type": "pointerDown", "button": 0}, *rest, {"type": "pointerUp", "button": 0}]
        self("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def press(self, key):
        actions = [{"type": kind, "value": key} for kind in ("keyDown", "keyUp")]
        self("PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def _read(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))


@contextlib.contextmanager
def launch_firefox(profile):
    """Start a headless Firefox whose profile and home are the new directory `profile`."""
    profile.mkdir()
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    arguments = [find_firefox(), "--headless", "--marionette", "--no-remote", "--profile", profile]
    environment = os.environ | {"HOME": str(profile), "MOZ_CRASHREPORTER_DISABLE": "1"}
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            port, deadline = profile / "MarionetteActivePort", time.monotonic() + _TIMEOUT_S
            while not (port.is_file() and port.read_text()):
                assert process.poll() is None and time.monotonic() < deadline, "Firefox did not start"
                time.sleep(0.1)
            address = "127.0.0.1", int(port.read_text())
            with (
                socket.create_connection(address, 2 * _TIMEOUT_S) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield Firefox(stream)
        finally:
            process.terminate()
