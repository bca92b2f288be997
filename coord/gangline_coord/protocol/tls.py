"""The TLS settings of a coordinator and of its clients.

A coordinator that a job starts for itself has no certificate from a real authority. It makes one,
under an authority whose key is derived from the job's token. Its clients derive the same key, and
trust that authority alone. So the token is all that they need, however they came by it.
"""

import datetime
import functools
import hmac
import os
import ssl
from pathlib import Path
from typing import NoReturn

from .memory_file import memory_file

# The certificate is public, and would let anybody try out tokens at leisure.
SHORTEST_TOKEN = 20


def server_context(cert: str | Path, key: str | Path | None) -> ssl.SSLContext:
    """Raises `ValueError`, with the cause, unless the files have a certificate and its key."""

    def refuse_password() -> NoReturn:  # OpenSSL would wait for one at the terminal
        raise ValueError(f"the key in {key or cert} has a password; remove it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"{cert} and {key}" if key else cert
    try:
        context.load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ValueError(f"{key or cert} does not have the key of {cert}") from None
        if error.reason and error.reason.endswith(("_TOO_SMALL", "_TOO_WEAK")):
            raise ValueError(f"OpenSSL finds {cert} too weak ({error.reason}); renew it") from None
        raise ValueError(f"{files} must have a certificate and its key, both as PEM") from None
    except OSError as error:
        raise ValueError(f"cannot read {files}: {error.strerror}") from None
    return context


def client_context(authorities: str | None) -> ssl.SSLContext:
    """Verifies a certificate and its name, by the authorities in this file or else the system's."""
    try:
        return _client_context(authorities, authorities and os.stat(authorities).st_mtime_ns)
    except ssl.SSLError:
        raise ValueError(
            f"tls_ca must be a file of PEM certificates; {authorities} is not"
        ) from None
    except OSError as error:
        raise ValueError(f"cannot read tls_ca, {authorities}: {error.strerror}") from None


@functools.lru_cache(4)  # loading many authorities takes longer than a request
def _client_context(authorities: str | None, _version: object) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authorities:
        context.load_verify_locations(authorities)
        # Without this flag, OpenSSL would trust only a root, and no intermediate authority.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    else:
        context.load_default_certs()
    return context


def check_pinning_token(token: str | None) -> str:
    if not token or len(token) < SHORTEST_TOKEN:
        raise ValueError(
            f"TLS with a job's own coordinator needs a token of {SHORTEST_TOKEN} or more random "
            "characters, such as the output of `openssl rand -hex 16`"
        )
    return token


def pinned_server_context(token: str | None) -> ssl.SSLContext:
    # `ssl` loads keys only from files, and this one is never on a disk.
    with open(memory_file("gangline-key"), "wb", buffering=0) as file:
        file.write(_issue(check_pinning_token(token), to_server=True))
        return server_context(f"/proc/self/fd/{file.fileno()}", None)


@functools.lru_cache(4)
def pinned_client_context(token: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False  # the authority has signed for no other server
    authority = _issue(check_pinning_token(token), to_server=False)
    context.load_verify_locations(cadata=authority.decode())
    return context


def _issue(token: str, *, to_server: bool) -> bytes:
    """Returns, as PEM, the authority's own certificate, or a new one with its key for a server."""
    from cryptography import x509  # slow to import
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def named(text: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])

    seed = hmac.digest(token.encode(), b"gangline authority 1", "sha256")
    signer = ec.derive_private_key(1 + int.from_bytes(seed[:31]), ec.SECP256R1())
    key = ec.generate_private_key(ec.SECP256R1()) if to_server else signer
    certificate = (
        x509.CertificateBuilder()
        .issuer_name(named("Gangline job"))
        .subject_name(named("Gangline coordinator" if to_server else "Gangline job"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # It ends with the job's token, and the machines' clocks need not agree.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.BasicConstraints(ca=not to_server, path_length=None), critical=True)
        .sign(signer, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem) + (private if to_server else b"")
