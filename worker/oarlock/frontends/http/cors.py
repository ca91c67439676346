"""Which web pages may call from a browser: those whose origins --cors-origin lists."""

from aiohttp import web

from oarlock.serving.errors import CallError, ErrorKind

_PREFLIGHT_HEADERS = {"access-control-allow-methods": "GET, POST", "access-control-max-age": "600"}


class Cors:
    def __init__(self, origins: tuple[str, ...]) -> None:
        self._origins = {origin.lower().removesuffix("/") for origin in origins}

    def headers(self, request: web.BaseRequest) -> dict[str, str]:
        """For any reply, an error included."""
        if not self._allows(request):
            return {"vary": "origin"} if self._origins else {}
        origin = "*" if "*" in self._origins else request.headers["origin"]
        return {"vary": "origin", "access-control-allow-origin": origin, "access-control-expose-headers": "*"}

    def preflight(self, request: web.BaseRequest) -> web.Response | None:
        """The answer, if the request is a browser's question. That never has a key."""
        if request.method != "OPTIONS" or "access-control-request-method" not in request.headers:
            return None
        if not self._allows(request):
            return web.Response(status=403, text="--cors-origin does not list this origin")
        asked = request.headers.get("access-control-request-headers", "")  # A wildcard would not cover authorization.
        headers = {"access-control-allow-headers": asked if asked.isascii() else ""}
        return web.Response(status=204, headers=self.headers(request) | _PREFLIGHT_HEADERS | headers)

    def check(self, request: web.BaseRequest) -> None:
        """Any page can post a form or plain text without asking first, even to loopback."""
        unasked = (
            request.method == "POST" and "origin" in request.headers and request.content_type != "application/json"
        )
        if unasked and not self._allows(request):
            raise CallError(ErrorKind.PERMISSION_DENIED, "--cors-origin does not list this origin")

    def _allows(self, request: web.BaseRequest) -> bool:
        origin = request.headers.get("origin")
        return origin is not None and not self._origins.isdisjoint(("*", origin.lower()))
