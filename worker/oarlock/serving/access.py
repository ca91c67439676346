"""Who may call: API keys and certificates, and which tenant they stand for."""

import ipaddress
import logging
import re
import ssl
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from oarlock.api.limits import API_KEY_PATTERN
from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.serving.errors import CallError, ErrorKind

log = logging.getLogger(__name__)


class Credentials(NamedTuple):
    """What a transport knows of a caller."""

    connection: str  # Tells clients apart when keys and certificates cannot.
    api_key: str | None = None
    certificate: bytes = b""  # In DER. TLS has already verified it.


class Caller(NamedTuple):
    tenant: bytes  # Callers share cached prefixes only within one.
    client: int  # Callers with the same one share a turn in the queue.


class Access:
    """Raises StartupError for settings that are unsafe or cannot work."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._keys = {_digest(key) for key in _read_keys(settings)}  # Digests, so a look-up's time tells nothing.
        self._has_tenants = len(self._keys) > 1 or bool(settings.tls_client_ca)
        self.guarded = bool(self._keys or settings.tls_client_ca)
        self.tls = _tls_context(settings)
        if not (self.guarded or settings.insecure or _is_loopback(settings.host)):
            raise StartupError(
                f"--host {settings.host} is not loopback: give --api-key, --api-key-file or --tls-client-ca, "
                "or --insecure to let anyone call"
            )

    def warn_of_clear_keys(self) -> None:
        if self._keys and not self.tls and not _is_loopback(self._settings.host):
            log.warning("Without --tls-cert, API keys and prompts cross the network unencrypted")

    def identify(self, credentials: Credentials) -> Caller:
        connection, key, certificate = credentials
        tenant = certificate and sha256(certificate).digest()
        if self._keys:
            if key is None or (digest := _digest(key)) not in self._keys:
                problem = "is missing: send 'authorization: Bearer KEY'" if key is None else "is not valid"
                raise CallError(ErrorKind.UNAUTHENTICATED, f"the API key {problem}")
            tenant += digest
        return Caller(tenant, hash(tenant if self._has_tenants else connection))


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()


def _read_keys(settings: Settings) -> list[str]:
    keys = list(settings.api_key)
    if file := settings.api_key_file:
        try:
            lines = [line.strip() for line in Path(file).read_text(encoding="utf-8-sig").splitlines()]
        except (OSError, UnicodeError) as error:
            raise StartupError(f"--api-key-file {file} cannot be read as UTF-8 text: {error}") from error
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise StartupError(f"--api-key-file {file} has no key")
        keys += listed
    if not all(re.fullmatch(API_KEY_PATTERN, key) for key in keys):
        raise StartupError("an API key must be 1 to 1024 printable ASCII characters, without spaces")
    return keys


def _tls_context(settings: Settings) -> ssl.SSLContext | None:
    """For the HTTP ports. Making it also checks the files, of which gRPC would say only that it cannot listen."""
    if not (settings.tls_cert or settings.tls_key or settings.tls_client_ca):
        return None
    if not (settings.tls_cert and settings.tls_key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        files = f"--tls-cert {settings.tls_cert} and --tls-key {settings.tls_key}"
        raise StartupError(f"{files} must be a PEM certificate and its unencrypted key: {error}") from error
    if settings.tls_client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        try:
            context.load_verify_locations(settings.tls_client_ca)
        except OSError as error:
            raise StartupError(f"--tls-client-ca {settings.tls_client_ca} must be PEM certificates: {error}") from error
    return context


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
