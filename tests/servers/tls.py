"""An HTTPS server on loopback, in a thread of the test's process."""

import datetime
import ipaddress
import ssl
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer


@contextmanager
def https_site(handler, pem):
    """Gives the site's URL. Its certificate, which nobody trusts yet, is written to `pem`."""
    pem.write_bytes(self_signed())
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        site.socket = context.wrap_socket(site.socket, server_side=True)
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"https://127.0.0.1:{site.server_port}"
        finally:
            site.shutdown()


def self_signed():
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    valid = datetime.datetime(2020, 1, 1), datetime.datetime(2100, 1, 1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid)
    certificate = draft.add_extension(address, critical=False).sign(key, hashes.SHA256())
    private = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    return private + certificate.public_bytes(forms.Encoding.PEM)
