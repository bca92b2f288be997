"""The forms of a coordinator's address.

    HOST:PORT                    in the clear
    https://HOST:PORT            TLS, verified by `tls_ca` or by the system's authorities
    https://HOST:PORT#pinned     TLS to a job's own coordinator, verified by the job's token
    file://DIR                   whichever coordinator that folder names

Within Gangline, an address and a token are all that is passed on to reach a coordinator. So a
`tls_ca` that was given travels in the address too, as `#ca=PATH`.
"""

import os
from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import quote, unquote, urlsplit

from gangline_coord.protocol.access import format_address
from gangline_coord.protocol.folder import SCHEME
from gangline_coord.protocol.messages import DEFAULT_PORT

TLS_SCHEME = "https://"

_PINNED, _CA = "pinned", "ca="


@dataclass(frozen=True)
class Server:
    """An address that is not a folder. `str` gives its text back."""

    host: str
    port: int
    tls: bool = False
    pinned: bool = False
    ca: str | None = None  # an absolute path

    @classmethod
    def parse(cls, text: str, setting: str = "address") -> Self:
        try:
            if not text.startswith(TLS_SCHEME):
                return cls(*split_address(text, setting))
            authority, _, trust = text.removeprefix(TLS_SCHEME).partition("#")
            if trust in ("", _PINNED) or trust.startswith(_CA):
                ca = unquote(trust.removeprefix(_CA)) if trust.startswith(_CA) else None
                host, port = split_address(authority.removesuffix("/"), setting, 443)
                return cls(host, port, True, trust == _PINNED, ca)
        except ValueError:
            pass
        forms = f"HOST, HOST:PORT, [IPV6]:PORT, {TLS_SCHEME}HOST:PORT or {SCHEME}DIR"
        raise ValueError(f"{setting} must be {forms}, not {text!r}")

    @classmethod
    def of_job(cls, host: str, port: int, *, tls: bool) -> Self:
        """A coordinator that a job has started for itself."""
        return cls(host, port, tls, pinned=tls)

    def trusting(self, ca: str | os.PathLike[str] | None) -> Self:
        """Adds a file of authorities, unless the address needs none or has its own."""
        if not ca or not self.tls or self.pinned or self.ca:
            return self
        return replace(self, ca=os.path.abspath(os.path.expanduser(ca)))

    @property
    def authority(self) -> str:
        return format_address(self.host, self.port)

    @property
    def url(self) -> str:
        return f"{TLS_SCHEME if self.tls else 'http://'}{self.authority}"

    def __str__(self) -> str:
        trust = f"#{_PINNED}" if self.pinned else f"#{_CA}{quote(self.ca)}" if self.ca else ""
        return self.url + trust if self.tls else self.authority


def check_address(text: str, setting: str) -> None:
    """Raises ValueError unless `text` has one of the forms above."""
    if text == SCHEME or "\0" in text:
        raise ValueError(f"{setting} must name a folder after {SCHEME}, such as {SCHEME}runs/a")
    if folder_of(text) is None:
        Server.parse(text, setting)


def with_tls(
    address: str, tls: bool, ca: str | os.PathLike[str] | None, default_ca: str = ""
) -> str:
    """Adds `ca` to an address. Raises ValueError if TLS is asked for, and would not be used.

    `default_ca` does not ask for TLS, and serves only an address that has it.
    """
    if folder_of(address) is not None:
        if ca:
            raise ValueError(f"tls_ca is for an {TLS_SCHEME} address; with a folder, set tls")
        return address
    server = Server.parse(address)
    if (tls or ca) and not server.tls:
        raise ValueError(
            f"TLS is asked for, but {address} would be reached in the clear; "
            f"write {TLS_SCHEME}{server.authority}, or, if that coordinator is a launcher's own, "
            "give the launcher --tls"
        )
    trusting = server.trusting(ca or default_ca)
    return address if trusting is server else str(trusting)


def folder_of(address: str) -> str | None:
    """Returns the absolute path that file://DIR names, or None for any other address."""
    if not address.startswith(SCHEME):
        return None
    return os.path.abspath(os.path.expanduser(address.removeprefix(SCHEME)))


def split_address(text: str, setting: str, port: int = DEFAULT_PORT) -> tuple[str, int]:
    """Parses HOST, HOST:PORT or [IPV6]:PORT."""
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and "@" not in text:
            return parts.hostname, port if parts.port is None else parts.port
    except ValueError:
        pass
    raise ValueError(f"{setting} must be HOST, HOST:PORT or [IPV6]:PORT, not {text!r}")
