"""Finds the coordinators that `gangline status` and `gangline stacks` ask, and asks them."""

import shlex
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Generic, TypeVar

import typer

from gangline_coord.protocol.access import read_token
from gangline_coord.protocol.messages import DEFAULT_PORT
from gangline_coord.protocol.stacks import Stacks
from gangline_coord.protocol.status import Status

_Answer = TypeVar("_Answer", Status, Stacks)

_DEFAULT_ADDRESS = f"127.0.0.1:{DEFAULT_PORT}"
_TIMEOUT = 10.0  # seconds to wait for a coordinator
_BRIEF_TIMEOUT = 2.0  # for one of several, so that a suspended job does not hold up the rest
_LONGEST_COMMAND = 120  # characters

AddressOption = Annotated[
    str | None,
    typer.Option(
        envvar="GANGLINE_ADDRESS",
        help="The coordinator: HOST:PORT, https://HOST:PORT or file://DIR. By default, those of "
        f"your jobs on this machine, and {_DEFAULT_ADDRESS}.",
    ),
]
TokenFileOption = Annotated[
    Path | None, typer.Option(help="Read the token here, and not from GANGLINE_TOKEN.")
]

CaOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The authority for an https:// address.")
]


@dataclass
class Target:
    """A coordinator to ask."""

    address: str
    token: str | None
    groups: set[str | None] = field(default_factory=lambda: {None})  # to show; None for all
    pid: int | None = None  # of a process that uses it, if that is how it was found

    def describe(self) -> str:
        import psutil

        with suppress(psutil.Error):
            if self.pid and (words := psutil.Process(self.pid).cmdline()):
                command = shlex.join([Path(words[0]).name, *words[1:]])[:_LONGEST_COMMAND]
                return f"At {self.address}, used by pid {self.pid}: {command}"
        return f"At {self.address}"


@dataclass
class Answers(Generic[_Answer]):
    answers: list[tuple[Target, _Answer]] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # each tells the user why there is no answer


def ask(
    address: str | None,
    token_file: Path | None,
    tls_ca: Path | None,
    path: str,
    kind: type[_Answer],
    **query: str | int | None,
) -> Answers[_Answer]:
    """Asks the coordinator at `address`, or else all that can be found. Each group comes once."""
    from gangline._control.routes import request

    def fetch(target: Target) -> _Answer:
        timeout = _TIMEOUT if address else _BRIEF_TIMEOUT
        answer = request(target.address, target.token, path, kind, timeout=timeout, **query)
        return answer or kind([])

    targets = list(_targets(address, token_file, tls_ca))
    with ThreadPoolExecutor(len(targets) or 1) as threads:
        futures = [threads.submit(fetch, target) for target in targets]
    result: Answers[_Answer] = Answers()
    shown: set[tuple[str, str]] = set()
    for target, future in zip(targets, futures, strict=True):
        try:
            answer = future.result()
        except (OSError, ValueError) as error:
            # A job that has just ended is no problem, and neither is an unused default address.
            if address or not isinstance(error, ConnectionError):
                result.problems.append(_explain(target, error))
            continue
        id_ = answer.coordinator or target.address
        ours = [each for each in answer.groups if not target.groups.isdisjoint({None, each.name})]
        answer.groups[:] = [each for each in ours if (id_, each.name) not in shown]
        shown.update((id_, each.name) for each in ours)
        if answer.groups or not ours:
            result.answers.append((target, answer))
    if not (result.answers or result.problems):
        result.problems.append(
            "you have no job running on this machine, and no coordinator answers at "
            f"{_DEFAULT_ADDRESS}. For a job elsewhere, give its HOST:PORT with --address"
        )
    return result


def _targets(address: str | None, token_file: Path | None, tls_ca: Path | None) -> Iterator[Target]:
    from gangline._control.address import TLS_SCHEME, with_tls
    from gangline._control.registry import find_entries
    from gangline._control.settings import wants_tls

    if tls_ca and not address:
        raise typer.BadParameter("--tls-ca is for an https:// --address")
    try:
        token, tls = read_token(token_file), wants_tls()
        named = address or _DEFAULT_ADDRESS
        if tls_ca or (address and tls):
            named = with_tls(named, tls, tls_ca)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    found: dict[str, Target] = {}
    # A launcher's entry comes first, since its command says the most about the job.
    for entry in sorted(find_entries(), key=lambda entry: entry.group is not None):
        target = Target(entry.address, entry.token, set(), entry.pid)
        found.setdefault(entry.address, target).groups.add(entry.group)
    # An encrypted job's entry says how to trust its coordinator, which the user need not repeat.
    encrypted = (each for each in found if each.startswith(TLS_SCHEME))
    same = next((each for each in encrypted if _host_and_port(each) == _host_and_port(named)), None)
    known = found.pop(same or named, None)
    if same and not tls_ca:
        named = same
    if not address:
        yield from found.values()
    if known and known.token and not token_file:
        token = known.token  # GANGLINE_TOKEN may have been left in this shell for another job
    if address or same or not tls:  # under TLS, the token must not go to the plain default address
        yield Target(named, token)


def _host_and_port(address: str) -> str:
    return address.partition("#")[0].removeprefix("https://").removesuffix("/")


def _explain(target: Target, error: Exception) -> str:
    from gangline._control.routes import NotACoordinator, Refused

    if isinstance(error, Refused):
        return error.describe(target.address)
    if isinstance(error, NotACoordinator):
        return f"what answers at {target.address} is not a coordinator of this version"
    if target.pid:
        return (
            f"the coordinator of pid {target.pid} does not answer at {target.address} ({error}). "
            "The job may be suspended, or at a debugger's prompt"
        )
    return (
        f"no coordinator answers at {target.address} ({error}). "
        "Start one with `gangline serve`, or give its HOST:PORT with --address"
    )
