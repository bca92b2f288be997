"""Finds and checks the settings of `join`.

Each comes from the first of these that has it: an argument, the variable GANGLINE_<NAME>, the
variables of a launcher such as torchrun or srun, or the default in `Settings`.
"""

import math
import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from gangline._control.address import check_address, folder_of, split_address, with_tls
from gangline._control.errors import JoinError
from gangline._control.launchers import Launch, detect
from gangline_coord.protocol import limits
from gangline_coord.protocol.access import check_token
from gangline_coord.protocol.folder import SCHEME
from gangline_coord.protocol.trace import TRACE_START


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
    streams: int | None
    host: str | None
    interface: str | None
    advertise: str | None
    ports: int | str | range | None
    generation: int | None
    trace: str | os.PathLike[str] | None
    tls: bool | None
    tls_ca: str | os.PathLike[str] | None


TLS_VARIABLE, CA_VARIABLE = "GANGLINE_TLS", "GANGLINE_TLS_CA"
MOST_STREAMS = 64  # as in the engine, whose import would make every launcher load numpy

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
    streams: Annotated[int, Meta(ge=1, le=MOST_STREAMS)] = 8
    host: _Name = msgspec.field(default_factory=socket.gethostname)
    interface: str | None = None
    advertise: str | None = None
    ports: Any = None
    generation: Annotated[int, Meta(ge=0, lt=2**62)] = 0
    trace: str | None = None
    tls: bool = False  # `tls_ca` is kept in the address

    # These are worked out, and cannot be given.
    may_start: bool = True  # whether this member may start the first coordinator of a folder
    advice: str = ""  # what to add to the error if the members do not find each other

    def __repr__(self) -> str:
        return f"Settings(address={self.address!r}, group={self.group!r}, ...)"  # not the token


# `tls` and `tls_ca` are left out. Their variables may be set for a whole shell, where a script that
# has no other setting must still run as a group of one.
_NAMES = ("address", *(name for name in Options.__annotations__ if name not in ("tls", "tls_ca")))

_WHAT_TO_SET = (
    "set GANGLINE_ADDRESS to file://DIR, for a folder that all members can reach, "
    "or to the HOST:PORT of `gangline serve`"
)


def resolve(address: str | None, options: Options, env: Mapping[str, str] = os.environ) -> Settings:
    """Raises TypeError or ValueError for a bad setting, and JoinError for a missing address."""
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"join() has no setting named {', '.join(sorted(unknown))}")
    given: dict[str, Any] = {"address": address, **options}
    tls, ca = wants_tls(given.pop("tls", None), env), given.pop("tls_ca", None)
    if not isinstance(ca, str | os.PathLike | None):
        raise TypeError(f"tls_ca must be the path of a file, not {ca!r}")
    settings = _find(given, env)
    if settings.address is None:
        return settings
    return replace(settings, address=with_tls(settings.address, tls, ca, default_ca(env)), tls=tls)


def default_ca(env: Mapping[str, str] = os.environ) -> str:
    return env.get(CA_VARIABLE, "").strip()


def wants_tls(given: object = None, env: Mapping[str, str] = os.environ) -> bool:
    """Reads the switch `tls`, which defaults to its variable. Raises ValueError for a bad one."""
    value = (env.get(TLS_VARIABLE, "").strip() or False) if given is None else given
    try:
        return msgspec.convert(value, bool, strict=False)
    except msgspec.ValidationError:
        raise ValueError(
            f"tls and {TLS_VARIABLE} must be true, false, 1 or 0, not {value!r}"
        ) from None


def _find(given: dict[str, Any], env: Mapping[str, str]) -> Settings:
    values = {name: value for name, value in given.items() if value is not None}
    for name in _NAMES:
        if name not in values and (text := env.get(f"GANGLINE_{name.upper()}", "").strip()):
            values[name] = _from_variable(name, text)
    launch, sized = detect(env, pmi=not _places_itself(values)), "size" in values
    if launch and (values or launch.size != "1"):  # a launcher's only process needs no coordinator
        _add_place(values, launch, env)
    for name, value in values.items():
        if name != "info" and getattr(value, "shape", None) == ():  # a numpy scalar
            values[name] = value.item()
    if isinstance(values.get("trace"), str | os.PathLike):
        values["trace"] = check_trace(values["trace"])
    try:
        settings = msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad setting for join(): {error}".replace("`$.", "`")) from None
    _check(settings)
    if settings.address is None and values:
        if launch is None or launch.size is None:
            also = ""
            if launch and not sized:
                also = f". {launch.launcher} gives no size, so set GANGLINE_SIZE too"
            raise JoinError(
                f"no coordinator to join, though there are settings for {', '.join(sorted(values))}"
                f". Start the script with `gangline run`, or {_WHAT_TO_SET}{also}"
            )
        return _meet_by_default(settings, launch)
    if launch and launch.size and not sized and (folder := folder_of(settings.address or "")):
        return _meet_in(folder, settings, launch) or settings
    return settings


def _from_variable(name: str, text: str) -> object:
    if name != "devices":
        return text
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(f'GANGLINE_DEVICES must be like {{"gpu": ["0"]}}: {error}') from None


def _places_itself(values: dict[str, Any]) -> bool:
    """Whether a member names both a coordinator and its own place there.

    Programs that do so under MPICH or Intel MPI rely on getting no rank or size from the launcher.
    """
    server = "address" in values and not str(values["address"]).startswith(SCHEME)
    return server and bool(values.keys() & {"size", "min_size", "rank", "spare"})


def _add_place(values: dict[str, Any], launch: Launch, env: Mapping[str, str]) -> None:
    """Adds the rank and the size that another launcher gives, unless they were given."""
    # A rank means nothing in a group of another size. An empty GANGLINE_RANK asks for none.
    same_size = launch.size is None or str(values.setdefault("size", launch.size)) == launch.size
    if same_size and "GANGLINE_RANK" not in env:
        values.setdefault("rank", launch.rank)


def _meet_by_default(settings: Settings, launch: Launch) -> Settings:
    """Picks the folder for the processes of another launcher, which were given no address."""
    needed = settings.min_size or settings.size or 1
    if (launch.size or "").isdecimal() and needed > int(launch.size or 0):
        started = f"{launch.launcher} has started only {launch.size} of {needed} members"
        raise JoinError(f"{started}. To meet the others, {_WHAT_TO_SET}")
    try:
        folder = launch.default_folder()
    except OSError as error:
        raise JoinError(f"no folder to meet in ({error.strerror}); {_WHAT_TO_SET}") from None
    found = _meet_in(folder, settings, launch)
    if found is None:
        raise JoinError(
            f"{launch.launcher} gives no id by which this job's processes can find each other. "
            f"Set GANGLINE_JOB to a new id for each job, or {_WHAT_TO_SET}"
        )
    return found


def _meet_in(folder: str, settings: Settings, launch: Launch) -> Settings | None:
    """Gives the launcher's job a directory of its own in `folder`, if the job has a key."""
    directory = launch.directory(settings.job)
    if directory is None:
        return None
    settings = replace(settings, address=f"{SCHEME}{os.path.join(folder, directory)}")
    advice = (
        f". The processes of {launch.launcher} look for each other in {folder}. "
        f"If that is not one folder that all of them can write to, {_WHAT_TO_SET}"
    )
    if launch.launcher == "torchrun" and not launch.one_machine:
        advice += ". Also give MASTER_ADDR the same spelling on every machine"
    if launch.one_machine:
        return replace(settings, interface=settings.interface or "127.0.0.1", advice=advice)
    # If the machines do not share the folder, each could otherwise form a small group of its own.
    may_shrink = (settings.min_size or math.inf) < (settings.size or math.inf)
    return replace(settings, may_start=launch.rank == "0" or not may_shrink, advice=advice)


def _check(settings: Settings) -> None:
    """Checks what the types in `Settings` cannot express."""
    size = settings.size or math.inf
    if settings.min_size is not None and settings.min_size > size:
        raise ValueError(f"min_size is {settings.min_size}, which is more than size ({size})")
    if settings.rank is not None and settings.rank >= size:
        raise ValueError(
            f"rank is {settings.rank}, but a group of {size} has ranks 0 to {size - 1}"
        )
    for name in ("group", "job", "role", "host", "advertise", "devices"):  # these are sent
        try:
            msgspec.msgpack.encode(value := getattr(settings, name))
        except UnicodeEncodeError:
            raise ValueError(f"{name} must be valid Unicode, not {value!r}") from None
    check_token(settings.token)
    if settings.address is not None:
        check_address(settings.address, "address")
    if settings.advertise is not None:
        split_address(settings.advertise, "advertise")
    port_range(settings.ports)


def check_trace(given: str | os.PathLike[str]) -> str:
    """Returns the absolute path of a timeline's file. Raises ValueError if it cannot be written."""
    path = os.path.realpath(os.path.expanduser(given))
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"the trace needs the name of an ordinary file, and {path} is not one")
    with suppress(OSError), open(path, "rb") as existing:
        if not TRACE_START.startswith(existing.read(len(TRACE_START))):
            raise ValueError(f"the trace would overwrite {path}, which is not an earlier trace")
    if not (os.path.isdir(folder := os.path.dirname(path)) and os.access(folder, os.W_OK)):
        raise ValueError(f"the trace cannot go in {folder}, which is no folder that can be written")
    return path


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
