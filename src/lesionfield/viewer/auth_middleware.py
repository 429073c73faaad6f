"""Restricts access to the page that was opened with the token."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lesionfield.loopback import is_equal_secret, is_local_request

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
}


class AuthMiddleware:
    """Middleware that checks the Host, the Origin and the token of every request.

    The token is sent in the URL or a header. A cookie would also go to every other port of this machine.

    Attributes:
        ticket: A single-use code for the token. The browser is started with it, as command lines are public.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.ticket: str | None = secrets.token_urlsafe(24)
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        handler = self._intercept_request(Request(scope)) or self._app
        await handler(scope, receive, send_with_headers)

    def _intercept_request(self, request: Request) -> Response | None:
        """Return the redirect or error response for `request`, or None if it is authorised."""
        if not is_local_request(request):
            return _create_forbidden_response()
        if self.ticket and is_equal_secret(request.query_params.get("ticket", ""), self.ticket):
            self.ticket = None
            return RedirectResponse(f"/?token={self._token}", 303)
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        return (
            None
            if is_equal_secret(bearer or request.query_params.get("token", ""), self._token)
            else _create_forbidden_response()
        )


def _create_forbidden_response() -> Response:
    return PlainTextResponse("Open the whole address that `lesionfield view` printed.", 403)
