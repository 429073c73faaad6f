"""The HTTP routes of the page's files and API. No request contains a file system path."""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from string import Template
from typing import Any
from urllib.parse import quote

import numpy as np
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from lesionfield.errors import Refusal
from lesionfield.longitudinal.identity import find_site
from lesionfield.measurement.size import find_axial_diameter_ends
from lesionfield.model.lesion import Review
from lesionfield.viewer import serialisers
from lesionfield.viewer.comparison import read_upload
from lesionfield.viewer.course_table import COURSE_FILES
from lesionfield.viewer.display import Display
from lesionfield.viewer.edits import get_lesion
from lesionfield.viewer.formatting import Data, format_for_page
from lesionfield.viewer.layers import Layer
from lesionfield.viewer.matching import AmbiguousLesion
from lesionfield.viewer.planning import StructureSet
from lesionfield.viewer.session import OUTDATED, Session
from lesionfield.viewer.stores import CourseStore
from lesionfield.viewer.workspace import Workspace

MAX_EDIT_BYTES = 2**20
MAX_UPLOAD_BYTES = 512 * 2**20
_SAVE_DELAY_S = 0.25  # a save waits this long after an edit, so that the page is drawn first
_STORED_MAX = 2**16 - 1
_STATIC = files(__package__) / "static"


def create_application(workspace: Workspace, token: str) -> Starlette:
    """Create the server's routes for `workspace`. They must be wrapped in `AuthMiddleware`."""
    page = Template((_STATIC / "index.html").read_text("utf-8")).substitute(token=token)
    api, scan = _Api(workspace), "/api/scans/{scan:int}"
    get_routes = (
        "plane",
        "contours",
        "diameter",
        "site",
        "distances",
        "values",
        "projection",
        "brightest",
        "decoded",
        "download",
        "planned",
    )
    structure_routes = (
        ("plane", api.get_plane, "GET"),
        ("decoded", api.get_decoded, "GET"),
        ("values", api.get_values, "GET"),
        ("contours", api.get_structure_contours, "GET"),
        ("download", api.get_structure_file, "GET"),
        ("send", api.post_send, "POST"),
    )
    routes = [
        Route("/", lambda _: Response(page, media_type="text/html")),
        Route(
            "/page.js", lambda _: Response((_STATIC / "page.js").read_bytes(), media_type="text/javascript")
        ),
        Route("/page.css", lambda _: Response((_STATIC / "page.css").read_bytes(), media_type="text/css")),
        Route("/api/screen", api.get_screen),
        *(
            Route(f"/api/{name}", api.wrap_navigation(getattr(api, f"post_{name}")), methods=["POST"])
            for name in ("choose", "back", "case", "review")
        ),
        *(
            Route(f"{scan}/{name}", getattr(api, f"post_{name}"), methods=["POST"])
            for name in ("edit", "prepare", "compare", "plan")
        ),
        Route(f"{scan}/saved", api.get_saved),
        *(Route(f"{scan}/{name}", api.wrap_scan_handler(getattr(api, f"get_{name}"))) for name in get_routes),
        *(
            Route(
                f"{scan}/structures/{{structures}}/{name}", api.wrap_scan_handler(handler), methods=[method]
            )
            for name, handler, method in structure_routes
        ),
    ]
    return Starlette(routes=routes, exception_handlers={Refusal: _create_error_response})


class _Api:
    """A method for each request. Starlette runs those that are not coroutines in threads."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._save_lock = asyncio.Lock()

    def get_screen(self, _: Request) -> Response:
        return JSONResponse(serialisers.serialise_screen(self._workspace))

    # Requests that navigate to another screen, and return it.

    def wrap_navigation(self, navigate: Callable[[Data], None]) -> Callable[[Request], Awaitable[Response]]:
        async def handle_request(request: Request) -> Response:
            await run_in_threadpool(navigate, await _read_json(request))
            return await run_in_threadpool(self.get_screen, request)

        return handle_request

    def post_choose(self, body: Data) -> None:
        self._workspace.choose_option(str(body.get("value")))

    def post_back(self, _: Data) -> None:
        self._workspace.go_back()

    def post_case(self, body: Data) -> None:
        self._workspace.open_case(str(body.get("name")))

    def post_review(self, body: Data) -> None:
        if (verdict := body.get("verdict")) not in (None, *Review):
            raise HTTPException(400, "The request has no usable verdict.")
        self._workspace.review_case(str(body.get("name")), verdict and Review(verdict))

    # Requests that read from one scan. Each handler gets the session and the scan's index in it.

    def wrap_scan_handler(
        self, read: Callable[[Request, Session, int], Response]
    ) -> Callable[[Request], Response]:
        def handle_request(request: Request) -> Response:
            with self._workspace.use_scan(request.path_params["scan"]) as (session, visit):
                return read(request, session, visit)

        return handle_request

    def get_plane(self, request: Request, session: Session, visit: int) -> Response:
        display = self._get_display(request, session, visit)
        indices = (_get_query_value(request, name, _parse_int) for name in ("axis", "index", "near"))
        return _encode_pixels(*display.sample_layer(_get_layer(request, display), *indices))

    def get_decoded(self, request: Request, session: Session, visit: int) -> Response:
        session.decode_slices(
            self._get_display(request, session, visit), _get_query_value(request, "near", _parse_int)
        )
        return Response()

    def get_contours(self, request: Request, session: Session, visit: int) -> Response:
        display = session.scans[visit].display
        axis, index = _get_plane_index(request)
        return JSONResponse(
            serialisers.serialise_contours(
                display, session.state, visit, _get_layer(request, display), axis, index
            )
        )

    def get_diameter(self, request: Request, session: Session, visit: int) -> Response:
        lesion = get_lesion(session.state.get_result(visit), _get_query_value(request, "lesion", str))
        return JSONResponse(find_axial_diameter_ends(lesion.mask))

    def get_site(self, request: Request, session: Session, visit: int) -> Response:
        course, name = session.state.course, _get_query_value(request, "lesion", str)
        return JSONResponse(
            find_site(course, visit, name, session.store.aligner) if name in course.names else None
        )

    def get_distances(self, request: Request, session: Session, visit: int) -> Response:
        state = session.state
        comparison = _get_query_value(request, "index", lambda text: state.comparisons[visit][int(text)])
        return JSONResponse(serialisers.serialise_distances(comparison, state.get_result(visit)))

    def get_values(self, request: Request, session: Session, visit: int) -> Response:
        display, position = (
            self._get_display(request, session, visit),
            np.array([_get_query_value(request, name, _parse_finite) for name in "xyz"]),
        )
        return JSONResponse(
            serialisers.serialise_voxel_values(display, _get_layer(request, display), position)
        )

    def get_projection(self, request: Request, session: Session, visit: int) -> Response:
        return _encode_pixels(
            session.scans[visit]
            .display.get_projection()
            .render_image(_get_query_value(request, "degrees", _parse_finite))
        )

    def get_brightest(self, request: Request, session: Session, visit: int) -> Response:
        coordinates = (_get_query_value(request, name, _parse_finite) for name in ("degrees", "x", "y"))
        return JSONResponse(session.scans[visit].display.get_projection().locate_maximum(*coordinates))

    def get_download(self, request: Request, session: Session, visit: int) -> Response:
        name = _get_query_value(request, "name", str)
        is_course_file = name in COURSE_FILES and isinstance(session.store, CourseStore)
        if not (is_course_file or name in serialisers.list_downloads(session.scans[visit].scan)):
            raise HTTPException(404)
        self._workspace.save(session)
        content = (
            (session.store.path / COURSE_FILES[name][1]).read_bytes()
            if is_course_file
            else session.read_file(visit, name)
        )
        directory = None if is_course_file else session.store.get_saved_directory(visit)
        description = "all-lesions_on-scan" * (name == "rtstruct.dcm")  # unlike a set for planning
        return _create_download(content, (directory or session.store.path).name, description, name)

    # Requests for radiotherapy structures.

    def get_planned(self, _: Request, session: Session, visit: int) -> Response:
        return JSONResponse(
            serialisers.serialise_plan(self._workspace.planner, session.state.get_result(visit))
        )

    def get_structure_contours(self, request: Request, session: Session, visit: int) -> Response:
        structure_set = self._get_structures(request, session, visit)
        return JSONResponse(
            serialisers.serialise_structure_contours(structure_set, *_get_plane_index(request))
        )

    def get_structure_file(self, request: Request, session: Session, visit: int) -> Response:
        structure_set, name = (
            self._get_structures(request, session, visit),
            _get_query_value(request, "name", str),
        )
        content = _get_query_value(request, "name", structure_set.files.__getitem__)
        prefix = self._workspace.planner.get_download_prefix(structure_set)
        return _create_download(content, structure_set.directory.parent.name, prefix, name)

    async def post_plan(self, request: Request) -> Response:
        """Create the structures, and return the plan."""
        body = await _read_json(request)

        def handle_request(_: Request, session: Session, visit: int) -> Response:
            result = self._workspace.save(session).get_result(visit)
            with _reject_malformed_input():
                numbers = list(map(int, body["lesions"]))
                margins = [(str(name), str(size)) for name, size in body["margins"]]
            directory = session.store.get_saved_directory(visit) or session.store.path
            self._workspace.planner.create_structures(
                result, directory, numbers, margins, session.scans[visit].display
            )
            return self.get_planned(request, session, visit)

        return await run_in_threadpool(self.wrap_scan_handler(handle_request), request)

    def post_send(self, request: Request, session: Session, visit: int) -> Response:
        result = self._workspace.save(session).get_result(visit)
        return JSONResponse(
            self._workspace.planner.send_structures(result, request.path_params["structures"])
        )

    def _get_structures(self, request: Request, session: Session, visit: int) -> StructureSet:
        return self._workspace.planner.get_structures(
            session.state.get_result(visit), request.path_params["structures"]
        )

    def _get_display(self, request: Request, session: Session, visit: int) -> Display:
        """Return the display of the structure set that `request` names, or else that of the scan."""
        if "structures" in request.path_params:
            return self._get_structures(request, session, visit).display
        return session.scans[visit].display

    # Requests that change one scan's findings.

    async def post_edit(self, request: Request) -> Response:
        """Apply an edit, return the findings and the contours in the displayed planes, then save."""
        body = await _read_json(request)

        def handle_request(request: Request, session: Session, visit: int) -> Response:
            display = session.scans[visit].display
            session.check_unchanged()
            with _reject_malformed_input():
                layer = display.layers[body["layer"]]
                slices = list(zip(range(3), map(int, body["slices"]), strict=True))
                edit = {**body["edit"], "selected": body.get("selected")}
                state, selected = session.apply_edit(visit, body["revision"], edit, layer.b)
            contours = [
                serialisers.serialise_contours(display, state, visit, layer, *plane_index)
                for plane_index in slices
            ]
            return JSONResponse(
                {
                    "snapshot": serialisers.serialise_snapshot(session, state),
                    "selected": selected,
                    "contours": contours,
                },
                background=BackgroundTask(self._save_in_background, request),
            )

        return await run_in_threadpool(self.wrap_scan_handler(handle_request), request)

    async def post_prepare(self, request: Request) -> Response:
        body = await _read_json(request)

        def handle_request(_: Request, session: Session, visit: int) -> Response:
            with _reject_malformed_input():
                session.precompute_edit(
                    visit, body["edit"], session.scans[visit].display.layers[body["layer"]].b
                )
            return Response()

        return await run_in_threadpool(self.wrap_scan_handler(handle_request), request)

    async def post_compare(self, request: Request) -> Response:
        """Add the outlines of an uploaded file as comparisons, or list its structures to choose from."""
        name, content = _get_query_value(request, "name", str), await _read_body(request, MAX_UPLOAD_BYTES)

        def handle_request(request: Request, session: Session, visit: int) -> Response:
            scan = session.state.get_result(visit).scan
            comparisons, structures = read_upload(scan, name, content, request.query_params.get("roi"))
            snapshot = serialisers.serialise_snapshot(session, session.add_comparisons(visit, comparisons))
            return JSONResponse({"snapshot": snapshot, "structures": list(structures.items())})

        return await run_in_threadpool(self.wrap_scan_handler(handle_request), request)

    async def get_saved(self, request: Request) -> Response:
        """Respond once the latest edit is on disk."""

        def handle_request(_: Request, session: Session, __: int) -> Response:
            saved = serialisers.serialise_saved_state(session, self._workspace.save(session))
            return JSONResponse(saved | {"worklist": serialisers.serialise_worklist(self._workspace)})

        async with self._save_lock:
            session = self._workspace.screen.session
            if session and session.state.course is not session.store.saved_course:
                await asyncio.sleep(_SAVE_DELAY_S)
            return await run_in_threadpool(self.wrap_scan_handler(handle_request), request)

    async def _save_in_background(self, request: Request) -> None:
        with suppress(Refusal):  # the page gets the error from its own request
            await self.get_saved(request)


def _create_error_response(_: Request, refusal: Exception) -> Response:
    assert isinstance(refusal, Refusal)
    if isinstance(refusal, AmbiguousLesion):
        return JSONResponse({"candidates": [candidate._asdict() for candidate in refusal.candidates]})
    status = {OUTDATED: 409, "no-such-scan": 404}.get(refusal.code, 422)
    return PlainTextResponse(format_for_page(refusal).encode(errors="replace"), status)


@contextmanager
def _reject_malformed_input() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        raise HTTPException(400, f"That edit could not be made: {error!r}") from error


def _get_layer(request: Request, display: Display) -> Layer:
    return _get_query_value(request, "layer", display.layers.__getitem__)


def _get_plane_index(request: Request) -> tuple[int, int]:
    return _get_query_value(request, "axis", ("0", "1", "2").index), _get_query_value(
        request, "index", _parse_int
    )


def _create_download(content: bytes, *name_parts: str) -> Response:
    """Return `content` as an attachment whose file name joins the non-empty `name_parts`."""
    name = re.sub(r"[^\w.+-]+", "-", "_".join(filter(None, name_parts)))
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
    return Response(content, 200, headers, "application/octet-stream")


def _parse_int(text: str) -> int:
    return int(_parse_finite(text))


def _get_query_value[T](request: Request, name: str, convert: Callable[[str], T]) -> T:
    try:
        return convert(request.query_params[name])
    except (LookupError, ValueError) as error:
        raise HTTPException(400, f"The request has no usable {name}.") from error


def _parse_finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


async def _read_body(request: Request, limit: int) -> bytes:
    """Read the body of `request`, which must declare a length of at most `limit` bytes."""
    length = request.headers.get("content-length")
    if length is None or "transfer-encoding" in request.headers:
        raise HTTPException(411)
    if int(length) > limit:
        raise HTTPException(413, f"That is more than the {limit // 2**20} MiB that the viewer takes.")
    return await request.body()


async def _read_json(request: Request) -> dict[str, Any]:
    try:
        return dict(json.loads(await _read_body(request, MAX_EDIT_BYTES)))
    except (ValueError, TypeError, RecursionError) as error:
        raise HTTPException(400, "The request is not a JSON object.") from error


def _encode_pixels(values: np.ndarray, coarse: bool = False) -> Response:
    """Encode `values` as 16-bit integers, with an X-Pixels header that gives their shape and scale."""
    low = float(values.min())
    slope = (float(values.max()) - low) / _STORED_MAX or 1e-6
    stored = np.rint((values - low) / slope).astype("<u2")
    rows, columns = values.shape
    header = {"rows": rows, "columns": columns, "slope": slope, "intercept": low, "coarse": coarse}
    return Response(stored.tobytes(), 200, {"X-Pixels": json.dumps(header)}, "application/octet-stream")
