"""Keys, certificates and tenants."""

import shutil
import ssl
from contextlib import suppress

import grpc
import pytest

from oarlock import AsyncClient, Client
from oarlock.api import generation_pb2 as pb
from oarlock.core.errors import StartupError
from oarlock.core.settings import Settings
from oarlock.serving.access import Access
from tests.frontends.certificates import write_certificates
from tests.serving.expect import health, http, status


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "[::]", "192.0.2.1", "localhost.example", "0"])
def test_only_loopback_may_be_open_to_all(host):
    with pytest.raises(StartupError, match="not loopback"):
        Access(Settings(model="m", host=host))
    assert Access(Settings(model="m", host=host, api_key=("k",))).guarded
    assert not Access(Settings(model="m", host=host, insecure=True)).guarded


def test_settings_that_cannot_guard_are_refused(tmp_path):
    server, issue = write_certificates(tmp_path / "tls")
    (empty := tmp_path / "empty").write_text("# none\n\n")
    (spaced := tmp_path / "spaced").write_text("one\ntwo # The other team\n")
    for words, settings in [
        ("not loopback", server | {"tls_client_ca": None, "host": "192.0.2.1"}),
        ("both", {"tls_client_ca": server["tls_client_ca"]}),
        ("--tls-key", server | {"tls_key": issue("other")["key_file"]}),
        ("--tls-client-ca", server | {"tls_client_ca": str(empty)}),
        ("no key", {"api_key_file": str(empty)}),
        ("cannot be read", {"api_key_file": str(tmp_path / "absent")}),
        ("printable", {"api_key": ("",)}),
        ("spaced, line 2: a key must", {"api_key_file": str(spaced)}),
        ("needs --api-key", {"metrics_key": ("m",)}),
    ]:
        with pytest.raises(StartupError, match=words):
            Access(Settings(model="m", **settings))


def test_every_method_needs_the_key_and_health_does_not(drive):
    with drive(settings={"api_key": ("right",)}) as (client, replica), grpc.insecure_channel(client.address) as channel:
        for method in pb.DESCRIPTOR.services_by_name["Generation"].methods:
            call = channel.unary_stream(f"/oarlock.v1.Generation/{method.name}")
            for sent in (None, "Bearer wrong", "Bearer ", "right"):
                with status("UNAUTHENTICATED", "API key"):
                    list(call(b"", metadata=sent and [("authorization", sent)]))
        assert health(client.address) == "SERVING"
        assert not replica.requests


def test_keys_and_salts_each_get_a_cache_of_their_own(drive, tmp_path):
    (keys := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfone\r\n# The other team\r\n\r\n two \r\n")
    with drive(settings={"api_key_file": str(keys)}) as (anonymous, replica):
        for key, salt in [("one", None), ("one", "x"), ("one", "y"), ("two", None), ("two", "x")] * 2:
            with Client(anonymous.address, api_key=key) as client:
                assert client.generate("a", max_tokens=1, cache_salt=salt).text == "a"
    salts = [request.cache_salt for request in replica.requests]
    assert salts[:5] == salts[5:] and len(set(salts)) == 5
    assert len({request.client for request in replica.requests}) == 2


def test_tls_carries_the_key_of_the_asyncio_client(drive, tmp_path, background):
    server, _ = write_certificates(tmp_path / "tls")

    async def call(address):
        async with AsyncClient(address, api_key="k", ca_file=server["tls_client_ca"]) as client:
            return [chunk.text async for chunk in client.stream("a", max_tokens=1)]

    with drive(settings=server | {"tls_client_ca": None, "api_key": ("k",)}) as (plain, _):
        assert background(call(plain.address)).result() == ["a"]
        with status("UNAVAILABLE"):
            plain.model_info()


def test_client_certificates_guard_every_port_and_name_tenants(drive_crew, tmp_path):
    server, issue = write_certificates(tmp_path / "tls")
    _, issue_elsewhere = write_certificates(tmp_path / "elsewhere")
    trust, first, second = {"ca_file": server["tls_client_ca"]}, issue("first"), issue("second")
    with drive_crew(settings=server | {"metrics_port": 0}) as (plain, crew):
        for options in (first, second, first):
            with Client(plain.address, **options) as client:
                client.generate("a", max_tokens=1)
        for options in (trust, issue_elsewhere("first") | trust):
            with Client(plain.address, **options) as client, status("UNAVAILABLE"):
                client.model_info()
        tls = ssl.create_default_context(cafile=trust["ca_file"])
        with pytest.raises(OSError):
            http(f"{crew.driver.metrics_url}/metrics", tls=tls)
        tls.load_cert_chain(first["cert_file"], first["key_file"])
        assert http(f"{crew.driver.metrics_url}/metrics", tls=tls)[0] == 200
    one, two, again = (request.cache_salt for request in crew[0].requests)
    assert one == again != two


def test_a_metrics_key_reads_metrics_and_nothing_else(drive_crew):
    settings = {"api_key": ("k",), "metrics_key": ("m",), "metrics_port": 0, "openai_port": 0}
    with drive_crew(settings=settings) as (anonymous, crew), Client(anonymous.address, api_key="m") as client:
        assert [http(f"{crew.driver.metrics_url}/metrics", key=key)[0] for key in "kmx"] == [200, 200, 401]
        assert http(f"{crew.driver.http_url}/v1/models", key="m")[0] == 401
        for call in (client.status, client.model_info, lambda: client.generate("a")):
            with status("UNAUTHENTICATED", "only read metrics"):
                call()


def test_keys_and_certificates_reload_on_every_port_or_not_at_all(drive_crew, tmp_path):
    (server, issue), (new_server, new_issue) = (write_certificates(tmp_path / name) for name in ("old", "new"))
    old, new = issue("caller") | {"ca_file": shutil.copy(server["tls_client_ca"], tmp_path)}, new_issue("caller")
    (keys := tmp_path / "keys").write_text("old")

    def answers(options, key):
        """Of gRPC, and of HTTP."""
        tls, grpc_status, http_status = ssl.create_default_context(cafile=options["ca_file"]), "OK", None
        tls.load_cert_chain(options["cert_file"], options["key_file"])
        with suppress(OSError):
            http_status = http(f"{crew.driver.metrics_url}/metrics", key=key, tls=tls)[0]
        with Client(plain.address, api_key=key, **options) as client:
            try:
                client.model_info()
            except grpc.RpcError as error:
                grpc_status = error.code().name
        return grpc_status, http_status

    settings = server | {"api_key_file": str(keys), "metrics_port": 0}
    with (
        drive_crew(context=10**6, settings=settings) as (plain, crew),
        Client(plain.address, api_key="old", **old) as own,
    ):
        next(stream := own.stream("a"))
        keys.write_text("new")
        shutil.copy(new_server["tls_cert"], server["tls_cert"])
        with pytest.raises(StartupError, match="--tls-key"):
            crew.driver.service.model.access.reload()
        assert answers(old, "old") == ("OK", 200)
        for name, file in new_server.items():
            shutil.copy(file, server[name])
        crew.driver.service.model.access.reload()
        assert answers(new, "new") == ("OK", 200)
        assert answers(new, "old") == ("UNAUTHENTICATED", 401)
        assert answers(old | {"ca_file": new["ca_file"]}, "new") == ("UNAVAILABLE", None)
        assert crew[0].open and next(stream).text


@pytest.mark.parametrize("options", [{"api_key": "two\nlines"}, {"cert_file": "alone.pem"}, {"ssl": True}])
def test_the_client_refuses_options_that_it_cannot_honour(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Client(**options)
