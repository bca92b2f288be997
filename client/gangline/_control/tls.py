"""Picks the TLS settings for a coordinator's address, and explains why a handshake has failed."""

import socket
import ssl

from gangline._control.address import TLS_SCHEME, Server
from gangline._control.settings import CA_VARIABLE
from gangline_coord.protocol import tls

_PROBE_TIMEOUT = 2.0  # seconds

# OpenSSL's codes for a certificate that fails.
_OUT_OF_DATE = (9, 10)
_WRONG_NAME = (62, 64)
# What its versions say of a server that answers in the clear.
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG")

_EVERYWHERE = "give --tls on every machine of the job"


def context_for(server: Server, token: str | None) -> ssl.SSLContext | None:
    """Raises ValueError for a `tls_ca` or a token that cannot be used."""
    if server.pinned:
        return tls.pinned_client_context(token)
    return tls.client_context(server.ca) if server.tls else None


def explain(server: Server, error: BaseException) -> str | None:
    """Returns the cause of a failure that another try would not mend, or else None.

    It may connect to the server, and then blocks for a few seconds at most.
    """
    if not server.tls:
        if not _speaks_tls(server):
            return None
        return (
            f"{server.authority} speaks TLS; write the address as {TLS_SCHEME}{server.authority}, "
            f"or, if that coordinator is a launcher's own, {_EVERYWHERE}"
        )
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the certificate of {server.url} is refused: {_fault(server, error)}"
    reason = getattr(error, "reason", None) if isinstance(error, ssl.SSLError) else None
    if reason in _NOT_TLS and server.pinned:
        return f"{server.authority} does not speak TLS; {_EVERYWHERE}"
    if reason in _NOT_TLS:
        return (
            f"{server.authority} does not speak TLS; start the coordinator with --tls-cert and "
            f"--tls-key, or leave {TLS_SCHEME} out of the address"
        )
    if reason and "ALERT" in reason:
        return f"{server.url} has refused the TLS handshake ({reason.lower().replace('_', ' ')})"
    return None


def _fault(server: Server, error: ssl.SSLCertVerificationError) -> str:
    why = error.verify_message.rstrip(".")
    if server.pinned:
        return "it is not the one that goes with this token. All of a job must have the same token"
    if error.verify_code in _OUT_OF_DATE:
        return f"{why}. Renew it, or correct this machine's clock"
    if error.verify_code in _WRONG_NAME:
        return f"{why}. Give the address with a name that the certificate has"
    trusted = server.ca or "this system"
    return (
        f"it is not from an authority of {trusted} ({why}). "
        f"Give the right authority's certificate as tls_ca, or in {CA_VARIABLE}. "
        "The server must send any intermediate certificates after its own"
    )


def _speaks_tls(server: Server) -> bool:
    """Such a server only hangs up on plain HTTP, as does one that is shutting down."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # it trusts nobody, and nothing is sent
    try:
        with socket.create_connection((server.host, server.port), _PROBE_TIMEOUT) as connection:
            context.wrap_socket(connection, server_hostname=server.host).close()
    except ssl.SSLCertVerificationError:
        return True
    except OSError:
        pass
    return False
