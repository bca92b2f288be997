"""Makes one HTTP request to a coordinator."""

from typing import TypeVar
from urllib.parse import urlencode

import msgspec

from gangline._control.address import Server
from gangline._control.locate import locate
from gangline._control.settings import default_ca

T = TypeVar("T")

_LONGEST_REFUSAL = 500  # bytes of the coordinator's explanation that are kept
_NO_UPSTREAM = (502, 503, 504)  # a proxy's answers while its coordinator is down


class Refused(OSError):
    """The coordinator refused the request, usually for its token. The message is its own."""

    def describe(self, address: str) -> str:
        return f"the coordinator at {address} refuses us: {self}"


class Untrusted(Refused):
    """TLS has failed for a reason that another try would not mend."""

    def describe(self, address: str) -> str:
        return str(self)


class NotACoordinator(OSError):
    """Something answered at the address, but not as a coordinator that has the route would."""

    def __init__(self) -> None:
        super().__init__("what answers there is not a Gangline coordinator")


def request(
    address: str,
    token: str | None,
    path: str,
    answer: type[T],
    *,
    timeout: float,
    body: object = None,
    **query: str | int | None,
) -> T | None:
    """Gets `path`, or posts `body` to it, and decodes the JSON that comes back.

    Returns None if the answer is empty, or if the address is a folder in which no job runs. Raises
    `ValueError` for a malformed address. Every other failure is an `OSError`.
    """
    import http.client  # slow to import, and most processes never make a request

    from gangline._control import tls

    if (located := locate(address, token, timeout)) is None:
        return None
    address, token = located
    if given := {name: value for name, value in query.items() if value is not None}:
        path += f"?{urlencode(given)}"
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
    server = Server.parse(address).trusting(default_ca())
    try:
        context = tls.context_for(server, token)
    except ValueError as error:
        raise Untrusted(str(error)) from None
    try:
        connection = http.client.HTTPConnection(server.host, server.port, timeout=timeout)
    except http.client.InvalidURL as error:
        raise ValueError(str(error)) from None
    try:
        connection.connect()
        if context:  # `HTTPSConnection` would look for a name's final dot in the certificate
            name = server.host.rstrip(".")
            connection.sock = context.wrap_socket(connection.sock, server_hostname=name)
        connection.request(method, path, data, headers)
        response = connection.getresponse()
        if response.status in (http.client.UNAUTHORIZED, http.client.FORBIDDEN):
            raise Refused(response.read(_LONGEST_REFUSAL).decode(errors="replace"))
        if response.status == http.client.NO_CONTENT:
            return None
        if response.status in _NO_UPSTREAM:
            raise ConnectionRefusedError(f"a proxy answers with HTTP status {response.status}")
        return msgspec.json.decode(response.read(), type=answer)
    except (Refused, ConnectionRefusedError, TimeoutError):
        raise
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as error:
        if why := tls.explain(server, error):
            raise Untrusted(why) from None
        if isinstance(error, OSError):
            raise  # a peer that hangs up is an HTTPException too, but has not answered at all
        raise NotACoordinator from error
    finally:
        connection.close()
