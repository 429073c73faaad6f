"""The calls of MONAI Label's REST protocol that its clients make for interactive segmentation."""

import json
import secrets
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from lesionfield.errors import COMMAND_FORMATTER, Refusal
from lesionfield.io.nifti_writer import write_labels, write_volume
from lesionfield.io.segmentation_nrrd import Segment, write_segmentation_nrrd
from lesionfield.loopback import is_equal_secret, is_local_request
from lesionfield.model import Grid, Lesion, Volume
from lesionfield.model.palette import get_label_colour
from lesionfield.server.datastore import Datastore
from lesionfield.server.images import DEFAULT_MODEL, MODELS, Clicks, Image
from lesionfield.storage.json_files import to_builtins
from lesionfield.version import __version__

MAX_UPLOAD_BYTES = 2**30
_NOT_FOUND_CODES = ("no-such-image", "no-such-label", "unknown-model")

Handler = Callable[[Datastore, Request, FormData], Response | dict[str, Any]]


class _LabelInfo(Struct):
    name: str


class _SaveParameters(Struct):
    label_info: list[_LabelInfo] = []
    model: str = DEFAULT_MODEL


def create_application(datastore: Datastore, token: str) -> ASGIApp:
    """Return the application for `datastore`. Every path starts with `token`."""
    lock = threading.Lock()

    def call_handler(handler: Handler, request: Request, form: FormData) -> Response:
        try:
            with lock:
                response = handler(datastore, request, form)
        except Refusal as refusal:
            status = 404 if refusal.code in _NOT_FOUND_CODES else 400
            return JSONResponse(
                {"detail": refusal.format_for(COMMAND_FORMATTER), "code": refusal.code}, status
            )
        return response if isinstance(response, Response) else JSONResponse(to_builtins(response))

    def create_endpoint(handler: Handler) -> Callable[[Request], Awaitable[Response]]:
        async def handle_request(request: Request) -> Response:
            async with request.form(max_files=2, max_fields=16) as form:
                return await run_in_threadpool(call_handler, handler, request, form)

        return handle_request

    routes = [Route(path, create_endpoint(handler), methods=[method]) for method, path, handler in _ROUTES]
    application = Starlette(routes=[Mount(f"/{token}", routes=routes)])

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        await (_check_request(Request(scope), token) or application)(scope, receive, send)

    return guard


def _check_request(request: Request, token: str) -> Response | None:
    """Return the error response for `request`, or None if it is authorised and within the size limit."""
    if not (
        is_local_request(request)
        and is_equal_secret(request.scope["path"].lstrip("/").partition("/")[0], token)
    ):
        return JSONResponse({"detail": "Give the whole address that `lesionfield serve` printed."}, 403)
    if "transfer-encoding" in request.headers:
        return JSONResponse({"detail": "A request must state its Content-Length."}, 411)
    if (size := int(request.headers.get("content-length", 0))) > MAX_UPLOAD_BYTES:
        return JSONResponse({"detail": f"A request may have {MAX_UPLOAD_BYTES} bytes, got {size}."}, 413)
    return None


def _get_info(datastore: Datastore, *_: Any) -> dict[str, Any]:
    # A model with labels would make 3D Slicer run it on each new sample, without a click.
    models = {
        name: {"type": "deepgrow", "dimension": 3, "labels": [], "description": description, "config": {}}
        for name, (_, description) in MODELS.items()
    }
    offered = [name for name, image in datastore.images.items() if image.upload is None]
    return {
        "name": "lesionfield",
        "description": "Outlines a tumour from one click. Research software, not a medical device.",
        "version": __version__,
        "labels": ["lesion 1"],
        "models": models,
        "trainers": {},
        "scoring": {},
        "strategies": {name: {"description": f"Load the {name} image"} for name in offered},
        "train_stats": {},
        "datastore": {"total": len(datastore.images), "completed": len(datastore.saved)},
    }


def _get_next_sample(datastore: Datastore, request: Request, _: FormData) -> dict[str, Any]:
    """Return the image that the strategy names or, for any other strategy, the first without a label."""
    strategy = request.path_params["strategy"]
    names = (
        [strategy]
        if strategy in datastore.images
        else [name for name in datastore.images if name not in datastore.saved]
    )
    return {"id": names[0], "name": _get_file_name(names[0], datastore.images[names[0]])} if names else {}


def _list_images(datastore: Datastore, *_: Any) -> dict[str, Any]:
    objects = {
        name: {
            "image": {"ext": ".nii.gz", "info": {"name": _get_file_name(name, image)}},
            "labels": {"final": {"ext": ".nii.gz", "info": {}}} if name in datastore.saved else {},
        }
        for name, image in datastore.images.items()
    }
    return {
        "name": "lesionfield",
        "total": len(objects),
        "completed": len(datastore.saved),
        "objects": objects,
    }


def _get_file_name(image_id: str, image: Image) -> str:
    """Return a name that is unique to the scan, since 3D Slicer caches downloads by name."""
    return (
        f"{image_id}-{image.scan.fingerprint[:12]}.nii.gz"
        if image.upload is None and image.scan
        else "image.nii.gz"
    )


def _download_image(datastore: Datastore, request: Request, _: FormData) -> Response:
    image = datastore.get_image(image_id := request.query_params.get("image", ""))
    write_volume(path := datastore.temporary_directory / "download.nii.gz", image.volume)
    return _create_file_response(_take_file(path), _get_file_name(image_id, image))


def _upload_image(datastore: Datastore, request: Request, form: FormData) -> dict[str, Any]:
    file = _get_file(form, "file")
    image_id = request.query_params.get("image") or Path(file.filename or "").name.partition(".")[0]
    datastore.images[image_id] = datastore.add_upload(file.filename or "", file.file)
    return {"image": image_id}


def _save_label(datastore: Datastore, request: Request, form: FormData) -> dict[str, Any]:
    image_id, file = request.query_params.get("image", ""), _get_file(form, "label")
    parameters = _parse_parameters(form, _SaveParameters)
    label = datastore.store_file(file.filename or "", file.file)
    try:
        result, directory = datastore.save_label(
            image_id, label, [info.name for info in parameters.label_info], parameters.model
        )
    finally:
        label.unlink()
    lesions = {lesion.name: _describe_lesion(lesion) for lesion in result.lesions}
    return {"image": image_id, "label": image_id, "result": str(directory), "lesions": lesions}


def _download_label(datastore: Datastore, request: Request, _: FormData) -> Response:
    image_id, tag = request.query_params.get("label", ""), request.query_params.get("tag", "final")
    if image_id not in datastore.saved or tag != "final":
        raise Refusal("no-such-label", "The image {name!r} has no label {tag!r}.", name=image_id, tag=tag)
    image = datastore.get_image(image_id)
    masks = {lesion.number: image.resample_mask(lesion) for lesion in datastore.saved[image_id][0].lesions}
    return _create_file_response(
        _encode_masks(datastore, image.volume.grid, masks, ".nii.gz"), "label.nii.gz"
    )


def _create_session(datastore: Datastore, _: Request, form: FormData) -> dict[str, Any]:
    file, session_id = _get_file(form, "files"), secrets.token_hex(16)
    datastore.sessions[session_id] = datastore.add_upload(file.filename or "", file.file)
    return {"session_id": session_id, "session_info": {"name": session_id}}


def _get_or_remove_session(datastore: Datastore, request: Request, _: FormData) -> dict[str, Any]:
    image = datastore.get_image("", session_id := request.path_params["session_id"])
    if request.method == "DELETE":
        datastore.remove_upload(image)
    return {"name": session_id}


def _infer(datastore: Datastore, request: Request, form: FormData) -> Response | dict[str, Any]:
    query, clicks = request.query_params, _parse_parameters(form, Clicks)
    if "file" in form:
        file = _get_file(form, "file")
        image = datastore.add_upload(file.filename or "", file.file)
    else:
        image = datastore.get_image(query.get("image", ""), query.get("session_id", ""))
    lesion = image.segment_clicks(clicks, request.path_params["model"], datastore.settings)
    parameters = {"label_names": {clicks.label: 1}} | (_describe_lesion(lesion) if lesion else {})
    if query.get("output") == "json":
        return parameters
    suffix = ".nrrd" if clicks.result_extension.endswith(".nrrd") else ".nii.gz"
    masks = {1: image.resample_mask(lesion)} if lesion and lesion.found else {}
    content, name = (
        _encode_masks(datastore, image.volume.grid, masks, suffix),
        f"{secrets.token_hex(8)}{suffix}",
    )
    if query.get("output") == "image":
        return _create_file_response(content, name)
    boundary = secrets.token_hex(16)
    head = (
        f'--{boundary}\r\nContent-Disposition: form-data; name="params"\r\n'
        "Content-Type: application/json\r\n\r\n"
        f"{json.dumps(to_builtins(parameters))}\r\n"
        f'--{boundary}\r\nContent-Disposition: form-data; name="image"; filename="{name}"\r\n'
        "Content-Type: application/octet-stream\r\n\r\n"
    )
    body = head.encode() + content + f"\r\n--{boundary}--\r\n".encode()
    return Response(body, media_type=f"multipart/form-data; boundary={boundary}")


def _describe_lesion(lesion: Lesion) -> dict[str, Any]:
    return {
        "measurements": lesion.measurements.as_dict(),
        "flags": [flag.format_for(COMMAND_FORMATTER) for flag in lesion.flags],
    }


def _encode_masks(datastore: Datastore, grid: Grid, masks: dict[int, Volume], suffix: str) -> bytes:
    """Return a label image of the file type `suffix` on the whole of `grid`, with `masks` by label."""
    path = datastore.temporary_directory / f"label{suffix}"
    masks = {label: mask for label, mask in masks.items() if mask.array.any()}
    if suffix == ".nrrd":
        segments = [
            Segment(f"lesion {label}", label, 0, get_label_colour(label), mask)
            for label, mask in masks.items()
        ]
        write_segmentation_nrrd(path, grid, segments)
    else:
        write_labels(path, grid, masks)
    return _take_file(path)


def _take_file(path: Path) -> bytes:
    """Return the content of the temporary file `path`, and delete it."""
    content = path.read_bytes()
    path.unlink()
    return content


def _create_file_response(content: bytes, name: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(content, media_type="application/octet-stream", headers=headers)


def _get_file(form: FormData, field: str) -> UploadFile:
    if not isinstance(file := form.get(field), UploadFile):
        raise Refusal("bad-request", "The request has no file in its field {field!r}.", field=field)
    return file


def _parse_parameters[T](form: FormData, parameter_type: type[T]) -> T:
    try:
        return msgspec.json.decode(str(form.get("params") or "{}"), type=parameter_type)
    except msgspec.DecodeError as error:
        raise Refusal("bad-request", "params is invalid: {cause}.", cause=str(error)) from error


_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/auth/", lambda *_: {"enabled": False}),  # the token in the address authorises
    ("GET", "/info/", _get_info),
    ("POST", "/activelearning/{strategy}", _get_next_sample),
    ("GET", "/datastore/", _list_images),
    ("PUT", "/datastore/", _upload_image),
    ("GET", "/datastore/image", _download_image),
    ("GET", "/datastore/label", _download_label),
    ("PUT", "/datastore/label", _save_label),
    ("PUT", "/session/", _create_session),
    ("GET", "/session/{session_id}", _get_or_remove_session),
    ("DELETE", "/session/{session_id}", _get_or_remove_session),
    ("POST", "/infer/{model}", _infer),
]
