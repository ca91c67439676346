"""A certificate authority for tests."""

import pytest


def write_certificates(folder):
    """The server's settings, and a function from a name to the options of a client with a certificate for it."""
    authority = pytest.importorskip("trustme").CA()
    folder.mkdir()
    authority.cert_pem.write_to_path(ca_file := str(folder / "ca.pem"))

    def issue(name):
        issued, cert, key = authority.issue_cert(name), str(folder / f"{name}.pem"), str(folder / f"{name}.key")
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return {"ca_file": ca_file, "cert_file": cert, "key_file": key}

    own = issue("127.0.0.1")
    return {"tls_cert": own["cert_file"], "tls_key": own["key_file"], "tls_client_ca": ca_file}, issue
