"""Finds and checks the settings of `join`.

Each comes from the first of these that has it: an argument, the variable GANGLINE_<NAME>, the
variables of a launcher such as torchrun or srun, or the default in `Settings`.
"""

import math
import os
import re
import socket
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypedDict
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from gangline._control.errors import JoinError
from gangline_coord.protocol import limits
from gangline_coord.protocol.access import check_token
from gangline_coord.protocol.messages import DEFAULT_PORT


class Options(TypedDict, total=False):
    """The keywords of `join`. None stands for a setting that was not given."""

    group: str | None
    job: str | None
    size: int | None
    min_size: int | None
    rank: int | None
    spare: bool | None
    role: str | None
    info: object
    devices: dict[str, list[str]] | None
    token: str | None
    liveness: float | None
    join_timeout: float | None
    call_timeout: float | None
    transport: str | None
    host: str | None
    interface: str | None
    advertise: str | None
    ports: int | str | range | None
    generation: int | None


_Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME)]
_Size = Annotated[int, Meta(ge=1, le=limits.MAX_MEMBERS)]
_Timeout = Annotated[float, Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A member's settings, checked and with their defaults. docs/api.md describes each."""

    address: str | None = None  # None only for a group of one
    group: _Name = "default"
    job: _Name | None = None
    size: _Size | None = None
    min_size: _Size | None = None
    rank: Annotated[int, Meta(ge=0, lt=limits.MAX_MEMBERS)] | None = None
    spare: bool = False
    role: _Name | None = None
    info: Any = None
    devices: dict[str, list[str]] = {}
    token: str | None = None
    liveness: Annotated[float, Meta(ge=limits.MIN_LIVENESS, le=86400)] = 10.0
    join_timeout: _Timeout = 300.0
    call_timeout: _Timeout = 1800.0
    transport: Literal["auto", "tcp"] = "auto"
    host: _Name = msgspec.field(default_factory=socket.gethostname)
    interface: str | None = None
    advertise: str | None = None
    ports: Any = None
    generation: Annotated[int, Meta(ge=0, lt=2**62)] = 0

    def __repr__(self) -> str:
        return f"Settings(address={self.address!r}, group={self.group!r}, ...)"  # not the token


# The variables in which other launchers give the rank and the size. One launcher may run inside
# another, as torchrun does under srun, so the innermost comes first. Slurm sets the step's size
# only under srun, so a batch script that runs one process is not taken for one of many.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("JOB_COMPLETION_INDEX", None),
)


def resolve(address: str | None, options: Options, env: Mapping[str, str] = os.environ) -> Settings:
    """Raises TypeError or ValueError for a bad setting, and JoinError for a missing address."""
    if unknown := options.keys() - Settings.__struct_fields__:
        raise TypeError(f"join() has no setting named {', '.join(sorted(unknown))}")
    given: dict[str, Any] = {"address": address, **options}
    values = {name: value for name, value in given.items() if value is not None}
    for name in Settings.__struct_fields__:
        if name not in values and (text := env.get(f"GANGLINE_{name.upper()}", "").strip()):
            values[name] = _from_variable(name, text)
    _add_launcher(values, env)
    for name, value in values.items():
        if name != "info" and getattr(value, "shape", None) == ():  # a numpy scalar
            values[name] = value.item()
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad setting for join(): {error}".replace("`$.", "`")) from None
    if settings.address is None and values:
        raise JoinError(
            f"no coordinator to join, though there are settings for {', '.join(sorted(values))}; "
            "pass an address, set GANGLINE_ADDRESS, or start the script with `gangline run`"
        )
    _check(settings)
    return settings


def _from_variable(name: str, text: str) -> object:
    if name != "devices":
        return text
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f'GANGLINE_DEVICES must be like {{"gpu": ["0"]}}: {error}') from None


def _add_launcher(values: dict[str, Any], env: Mapping[str, str]) -> None:
    """Adds the rank and the size from another launcher's variables, unless they were given."""
    for rank_name, size_name in _LAUNCHERS:
        size = env.get(size_name) if size_name else None
        if not env.get(rank_name) or (size_name and not size):
            continue
        if not values and size == "1":
            return  # a launcher's only process is a group of one, which needs no coordinator
        # A rank means nothing in a group of another size. An empty GANGLINE_RANK asks for none.
        same_size = size is None or str(values.setdefault("size", size)) == size
        if same_size and "GANGLINE_RANK" not in env:
            values.setdefault("rank", env[rank_name])
        return


def _check(settings: Settings) -> None:
    """Checks what the types in `Settings` cannot express."""
    size = settings.size or math.inf
    if settings.min_size is not None and settings.min_size > size:
        raise ValueError(f"min_size is {settings.min_size}, which is more than size ({size})")
    if settings.rank is not None and settings.rank >= size:
        raise ValueError(
            f"rank is {settings.rank}, but a group of {size} has ranks 0 to {size - 1}"
        )
    check_token(settings.token)
    if settings.address is not None:
        split_address(settings.address, "address")
    if settings.advertise is not None:
        split_address(settings.advertise, "advertise")
    port_range(settings.ports)


def split_address(text: str, setting: str, port: int = DEFAULT_PORT) -> tuple[str, int]:
    """Parses HOST, HOST:PORT or [IPV6]:PORT."""
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.netloc == text and "@" not in text:
            return parts.hostname, port if parts.port is None else parts.port
    except ValueError:
        pass
    raise ValueError(f"{setting} must be HOST, HOST:PORT or [IPV6]:PORT, not {text!r}")


def port_range(ports: object) -> range:
    """Parses a port, a range or "FIRST-LAST". None lets the system choose."""
    if ports is None:
        return range(1)
    found = ports
    if match := re.fullmatch(r"(\d+)(?:-(\d+))?", str(ports)):
        found = range(int(match[1]), int(match[2] or match[1]) + 1)
    if isinstance(found, range) and found and all(0 < p < 65536 for p in (found[0], found[-1])):
        return found
    raise ValueError(
        f'ports must be a port, a range or "FIRST-LAST", from 1 to 65535, not {ports!r}'
    )
