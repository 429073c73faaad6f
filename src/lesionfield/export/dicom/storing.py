"""Storing DICOM files on a node, with C-STORE (DICOM PS3.4 B)."""

import math
import re
import socket
import threading
import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import pydicom
from pydicom.errors import InvalidDicomError
from pydicom.uid import ImplicitVRLittleEndian
from pynetdicom import AE, Association, evt
from pynetdicom.status import STATUS_SUCCESS, STATUS_WARNING, STORAGE_SERVICE_CLASS_STATUS, code_to_category

from lesionfield.errors import Refusal

_SEND_BUFFER_BYTES = 2**15
_POLL_INTERVAL_S = 0.05
_PROGRESS_EVENTS = (evt.EVT_DIMSE_SENT, evt.EVT_DATA_SENT)
_AE_TITLE_PATTERN = r"[!-\[\]-~][ -\[\]-~]{0,15}"  # up to 16 ASCII characters, without a backslash
_ADDRESS_PATTERN = re.compile(
    rf"({_AE_TITLE_PATTERN})@(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{{1,5}})", re.ASCII
)


@dataclass(frozen=True)
class Sent:
    """The node's C-STORE response for one file.

    Attributes:
        file: The path of the file.
        is_stored: Whether the node confirmed that it stored the file.
        status: The C-STORE status code, or None if there was no response.
        meaning: A description of the status.
        is_unconfirmed: Whether the file was sent but no response came, so that the node may have stored it.
    """

    file: Path
    is_stored: bool
    status: int | None
    meaning: str
    is_unconfirmed: bool = False

    def __str__(self) -> str:
        code = "" if self.status is None else f" (0x{self.status:04X})"
        state = "stored" if self.is_stored else "NOT confirmed" if self.is_unconfirmed else "NOT stored"
        return f"{self.file}: {state}, {self.meaning}{code}"


class _Watchdog:
    """Closes the connection when the node stalls for `timeout_s`.

    pynetdicom's timers cannot interrupt a blocked socket, and count the upload as waiting time.
    """

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s, self.has_expired = timeout_s, False
        self.connection: socket.socket | None = None
        self.stopped = threading.Event()
        self.pause()

    def start(self, event: evt.Event) -> None:
        """Watch the connection that `event` opened."""
        connection = self.connection = event.assoc.dul.socket.socket  # type: ignore[union-attr]
        assert connection is not None
        # With a small buffer, a completed send shows that the node is reading.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        threading.Thread(target=self._watch, args=(connection,), daemon=True).start()

    def pause(self) -> None:
        """Suspend the timeout until the next data is sent."""
        self._upload_start, self._deadline = math.inf, math.inf

    def extend_deadline(self, _: evt.Event) -> None:
        """Restart the timeout. Add the upload's duration, since buffers may still hold as much data again."""
        now = time.monotonic()
        self._upload_start = min(self._upload_start, now)
        self._deadline = now + self.timeout_s + (now - self._upload_start)

    def _watch(self, connection: socket.socket) -> None:
        while not self.stopped.wait(_POLL_INTERVAL_S):
            if time.monotonic() > self._deadline:
                self.has_expired = True
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                return


def store_files(files: Sequence[Path], to: str, calling_aet: str, timeout_s: float) -> list[Sent]:
    """Send `files` in order to `to` (AET@HOST:PORT) as `calling_aet`, in one association.

    `timeout_s` limits each stall, not the whole transfer. Raises `Refusal` if no association is established.
    """
    if not (address := _ADDRESS_PATTERN.fullmatch(to.strip())) or not 0 < int(address[4]) < 2**16:
        raise Refusal("bad-address", "The node address must be AET@HOST:PORT, got {given!r}.", given=to)
    if not re.fullmatch(_AE_TITLE_PATTERN, calling_aet):
        raise Refusal(
            "bad-address",
            "The calling AE title must be 1 to 16 ASCII characters, got {given!r}.",
            given=calling_aet,
        )
    if not 0 < timeout_s <= 3600:
        raise Refusal(
            "bad-timeout", "The timeout must be in (0, 3600] seconds, got {seconds:g}.", seconds=timeout_s
        )
    with warnings.catch_warnings(action="ignore"):  # pydicom warns about invalid IDs, which exports preserve
        datasets = list(map(_read_dataset, files))
        entity = AE(calling_aet)
        entity.connection_timeout = entity.acse_timeout = timeout_s
        entity.dimse_timeout = entity.network_timeout = None
        for sop_class_uid, transfer_syntax in dict.fromkeys(
            (dataset.SOPClassUID, dataset.file_meta.TransferSyntaxUID) for dataset in datasets
        ):
            entity.add_requested_context(
                sop_class_uid, list(dict.fromkeys([transfer_syntax, ImplicitVRLittleEndian]))
            )
        with ExitStack() as stack:
            watchdog = _Watchdog(timeout_s)
            stack.callback(watchdog.stopped.set)
            association = _open_association(entity, address, watchdog)
            stack.callback(association.release)
            return [
                _store_dataset(association, watchdog, *pair) for pair in zip(files, datasets, strict=True)
            ]


def _read_dataset(path: Path) -> pydicom.Dataset:
    try:
        dataset = pydicom.dcmread(path)
        if (
            dataset.get("SOPClassUID")
            and dataset.get("SOPInstanceUID")
            and dataset.file_meta.get("TransferSyntaxUID")
        ):
            return dataset
    except OSError, EOFError, ValueError, InvalidDicomError:
        pass
    raise Refusal("not-dicom", "{path} is damaged, or is not a DICOM file. Export it again.", path=str(path))


def _open_association(entity: AE, address: re.Match[str], watchdog: _Watchdog) -> Association:
    to, timeout_s, start = address[0], watchdog.timeout_s, time.monotonic()
    handlers = [
        (evt.EVT_CONN_OPEN, watchdog.start),
        *((event, watchdog.extend_deadline) for event in _PROGRESS_EVENTS),
    ]
    try:
        association = entity.associate(
            address[2] or address[3],
            int(address[4]),
            ae_title=address[1],
            evt_handlers=handlers,  # type: ignore[arg-type]
        )
    except (OSError, UnicodeError) as error:
        raise Refusal(
            "node-unreachable", "Cannot resolve the host name in {to}. Check its spelling.", to=to
        ) from error
    if association.is_established:
        watchdog.pause()
        return association
    if association.is_rejected:
        code, cause = "node-refused", "refused the association: {reason}. Check both AE titles with its owner"
    elif association.rejected_contexts:
        code, cause = "node-refused", "accepts none of the files' SOP classes"
    elif time.monotonic() - start >= 0.99 * timeout_s:
        code, cause = "node-timeout", "did not answer within {seconds:g} s. To wait longer, give <timeout_s>"
    elif watchdog.connection:
        code, cause = "node-refused", "closed the connection. Check that this is its DICOM port"
    else:
        code, cause = "node-unreachable", "cannot be reached. Check the host and the port"
    reason = association.acceptor.primitive.reason_str if association.is_rejected else ""  # type: ignore[union-attr]
    raise Refusal(code, "Nothing was sent: {to} " + cause + ".", to=to, reason=reason, seconds=timeout_s)


def _store_dataset(
    association: Association, watchdog: _Watchdog, file: Path, dataset: pydicom.Dataset
) -> Sent:
    if not association.is_established:
        return Sent(file, False, None, "the connection had ended")
    if not any(context.abstract_syntax == dataset.SOPClassUID for context in association.accepted_contexts):
        return Sent(file, False, None, f"the node does not accept {dataset.SOPClassUID.name}")
    try:
        response = association.send_c_store(dataset)
    except ValueError as error:  # such as a UID of over 64 characters
        return Sent(file, False, None, f"it cannot be encoded: {error}")
    finally:
        watchdog.pause()
    if (status := response.get("Status")) is None:
        association.abort()
        cause = (
            f"timed out after {watchdog.timeout_s:g} s" if watchdog.has_expired else "ended the connection"
        )
        meaning = f"the node {cause}. It may have stored the file; sending it again makes no duplicate"
        return Sent(file, False, None, meaning, is_unconfirmed=True)
    category = code_to_category(status)
    detail = STORAGE_SERVICE_CLASS_STATUS.get(status, ("", ""))[1]
    comment = re.sub(r"[^ -~]", "", str(response.get("ErrorComment", "")))
    meaning = ": ".join(filter(None, (category.lower(), detail, comment)))
    return Sent(file, category in (STATUS_SUCCESS, STATUS_WARNING), status, meaning)
