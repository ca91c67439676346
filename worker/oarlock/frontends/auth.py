"""Reads a caller's credentials from each transport. serving/access.py judges them."""

import ssl
from typing import TYPE_CHECKING, Any

from oarlock.serving.access import Access, Credentials

if TYPE_CHECKING:  # Importing it would lengthen every start.
    from aiohttp import web


def grpc_credentials(context: Any, access: Access) -> Credentials:
    if not access.guarded:
        return Credentials(context.peer())
    key = _bearer_key(dict(context.invocation_metadata()).get("authorization", ""))
    chain = context.auth_context().get("x509_pem_cert") if access.tls else None
    return Credentials(context.peer(), key, ssl.PEM_cert_to_DER_cert(chain[0].decode()) if chain else b"")


def http_credentials(request: "web.BaseRequest") -> Credentials:
    tls = request.get_extra_info("ssl_object")
    certificate = (tls and tls.getpeercert(binary_form=True)) or b""
    key = _bearer_key(request.headers.get("authorization", "")) or request.headers.get("x-api-key")
    return Credentials(request.remote or "", key, certificate)  # By host, since a client opens many connections.


def _bearer_key(authorization: str) -> str | None:
    """Another scheme gives the empty key, which is never valid."""
    if not authorization:
        return None
    scheme, _, key = authorization.partition(" ")
    return key if scheme.lower() == "bearer" else ""
