"""What every call passes on its way in and out, whichever service it came to."""

import asyncio
import logging
import secrets
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from grpc import StatusCode

from oarlock.api.limits import MAX_ID_CHARACTERS, MAX_OPEN_CALLS
from oarlock.core.settings import Settings
from oarlock.serving.access import Access, Caller
from oarlock.serving.errors import CallError
from oarlock.serving.fleet.fleet import Fleet
from oarlock.serving.requests.checks import check_id
from oarlock.serving.requests.quota import Quota
from oarlock.serving.requests.visit import CallContext, Usage

log = logging.getLogger(__name__)

_MAX_STATUS_CHARACTERS = 500  # A longer status may not fit a client's metadata limit.
_LATEST_DUE_SECONDS = 600.0  # Or calls with deadlines could pass one without for ever.

Observer = Callable[[str, StatusCode, float, Usage], None]  # A call's method, status, start and usage.


class Gate:
    def __init__(self, settings: Settings, access: Access, fleet: Fleet) -> None:
        self.open_calls = 0
        self.observer: Observer | None = None
        self._log_requests = settings.log_requests
        self._access = access
        self._fleet = fleet
        self._quota = Quota(settings)

    async def authenticate(self, context: Any) -> Caller:
        """For calls that are answered in any state of the server."""
        try:
            return self._identify(context)
        except CallError as error:
            await refuse(context, error)

    @asynccontextmanager
    async def admit(
        self,
        context: Any,
        method: str,
        requests: int = 0,
        adapter: str = "",
        request_id: str = "",
        caller: Caller | None = None,
    ) -> AsyncIterator[CallContext]:
        """Holds room for `requests`, and turns a CallError into the call's status. Give `caller` if already known."""
        began, usage, code = time.monotonic(), Usage(), StatusCode.UNKNOWN
        self.open_calls += 1
        try:
            caller = caller or self._identify(context)
            check_id("request_id", request_id)
            if self.open_calls > MAX_OPEN_CALLS:
                raise CallError(StatusCode.RESOURCE_EXHAUSTED, f"the server has {MAX_OPEN_CALLS} calls open")
            capacity = self._fleet.require_open().max_context
            due = began + min(context.time_remaining() or _LATEST_DUE_SECONDS, _LATEST_DUE_SECONDS)
            self._quota.take(caller.client, requests)
            try:
                with self._fleet.adapters.use(adapter) as adapter_id:
                    yield CallContext(caller, capacity, adapter_id, due, usage)
            finally:
                self._quota.give_back(caller.client, requests)
            code = StatusCode.OK
        except CallError as error:
            code = error.code
            await refuse(context, error)
        except asyncio.CancelledError:
            code = StatusCode.CANCELLED
            raise
        finally:
            self.open_calls -= 1
            if self.observer:
                self.observer(method, code, began, usage)
            if self._log_requests or code is StatusCode.INTERNAL:
                _log_call(method, request_id, code, began, usage)

    def _identify(self, context: Any) -> Caller:
        if not self._access.guarded:
            return self._access.identify(context.peer())
        authorization = dict(context.invocation_metadata()).get("authorization", "")
        chain = context.auth_context().get("x509_pem_cert") if self._access.tls else None
        certificate = ssl.PEM_cert_to_DER_cert(chain[0].decode()) if chain else b""
        return self._access.identify(context.peer(), authorization, certificate)


async def refuse(context: Any, error: CallError) -> NoReturn:
    """gRPC's abort raises, with the error as the call's status."""
    raise await context.abort(error.code, str(error)[:_MAX_STATUS_CHARACTERS])


def _log_call(method: str, request_id: str, code: StatusCode, began: float, usage: Usage) -> None:
    """Without the status's message, which may quote the request."""
    fields = {
        "request_id": request_id[:MAX_ID_CHARACTERS] or secrets.token_hex(8),
        "method": method,
        "status": code.name,
        "seconds": round(time.monotonic() - began, 4),
        "first_token_seconds": usage.first_token_at and round(usage.first_token_at - began, 4),
        "prompt_tokens": usage.prompt_tokens,
        "cached_tokens": usage.cached_tokens,
        "output_tokens": usage.output_tokens,
    }
    log.log(logging.ERROR if code is StatusCode.INTERNAL else logging.INFO, "Call ended", extra={"fields": fields})
