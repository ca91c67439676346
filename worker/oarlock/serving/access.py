"""Who may call: API keys and certificates, and which tenant they stand for."""

import ipaddress
import logging
import re
import ssl
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from oarlock.api.limits import API_KEY_PATTERN
from oarlock.core.errors import StartupError
from oarlock.core.files import read_pem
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


class Certificates(NamedTuple):
    """In PEM, for gRPC, and as a context for HTTP."""

    key: bytes
    chain: bytes
    client_authority: bytes | None
    context: ssl.SSLContext


class Access:
    """Raises StartupError for settings that are unsafe or cannot work."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.reload()
        self.guarded = bool(self._keys or settings.tls_client_ca)
        self.tls = self.certificates.context if self.certificates else None  # It stands for its successors too.
        if self.tls:
            self.tls.sni_callback = self._use_latest_context
        if self._metrics_keys and not self._keys:
            raise StartupError("a metrics key needs --api-key or --api-key-file, without which it could call anything")
        if not (self.guarded or settings.insecure or _is_loopback(settings.host)):
            raise StartupError(
                f"--host {settings.host} is not loopback: give --api-key, --api-key-file or --tls-client-ca, "
                "or --insecure to let anyone call"
            )

    def reload(self) -> None:
        """Reads every file of keys and certificates. If one is wrong, it raises and nothing changes."""
        settings = self._settings
        self._keys, self._metrics_keys, self.certificates = (
            _read_keys("--api-key", settings.api_key, settings.api_key_file),
            _read_keys("--metrics-key", settings.metrics_key, settings.metrics_key_file),
            _read_certificates(settings),
        )

    def warn_of_clear_keys(self) -> None:
        if self._keys and not self.tls and not _is_loopback(self._settings.host):
            log.warning("Without --tls-cert, API keys and prompts cross the network unencrypted")

    def identify(self, credentials: Credentials, metrics: bool = False) -> Caller:
        """With `metrics`, a key that can only read those will do."""
        connection, key, certificate = credentials
        tenant = certificate and sha256(certificate).digest()
        if keys := self._keys:
            if key is None:
                raise _unauthenticated("is missing: send 'authorization: Bearer KEY'")
            if (digest := _digest(key)) not in keys:
                if digest not in self._metrics_keys:
                    raise _unauthenticated("is not valid")
                if not metrics:
                    raise _unauthenticated("can only read metrics")
            tenant += digest
        return Caller(tenant, hash(tenant if len(keys) > 1 or self._settings.tls_client_ca else connection))

    def _use_latest_context(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        assert self.certificates
        connection.context = self.certificates.context


def _unauthenticated(problem: str) -> CallError:
    return CallError(ErrorKind.UNAUTHENTICATED, f"the API key {problem}")


def _digest(key: str) -> bytes:
    return sha256(key.encode(errors="replace")).digest()


def _read_keys(flag: str, given: Sequence[str], file: str | None) -> set[bytes]:
    """As digests, so that a look-up's time tells nothing. No error quotes a key."""
    keys = [(flag, key) for key in given]
    if file:
        try:
            lines = [line.strip() for line in Path(file).read_text(encoding="utf-8-sig").splitlines()]
        except (OSError, UnicodeError) as error:
            raise StartupError(f"{flag}-file {file} cannot be read as UTF-8 text: {error}") from error
        keys += [(f"{file}, line {number}", key) for number, key in enumerate(lines, 1) if key[:1] not in ("", "#")]
        if len(keys) == len(given):
            raise StartupError(f"{flag}-file {file} has no key")
    for where, key in keys:
        if not re.fullmatch(API_KEY_PATTERN, key):
            raise StartupError(f"{where}: a key must be 1 to 1024 printable ASCII characters, without spaces")
    return {_digest(key) for _, key in keys}


def _read_certificates(settings: Settings) -> Certificates | None:
    """Making the context also checks the files, of which gRPC would say only that it cannot listen."""
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or authority):
        return None
    if not (cert and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key")
    context, roots = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), None
    try:
        context.load_cert_chain(cert, key, password="")
        pair = read_pem(key), read_pem(cert)
    except OSError as error:
        files = f"--tls-cert {cert} and --tls-key {key}"
        raise StartupError(f"{files} must be a PEM certificate and its unencrypted key: {error}") from error
    if authority:
        context.verify_mode = ssl.CERT_REQUIRED
        context.options |= ssl.OP_NO_TICKET  # A resumed session would outlast its authority's removal.
        context.num_tickets = 0
        try:
            context.load_verify_locations(authority)
            roots = read_pem(authority)
        except OSError as error:
            raise StartupError(f"--tls-client-ca {authority} must be PEM certificates: {error}") from error
    return Certificates(*pair, roots, context)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
