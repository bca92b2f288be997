"""`gangline status`: groups, members, who waits for whom, what is slow, and past failures."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated
from urllib.parse import quote

import typer

from gangline.cli._coordinators import AddressOption, Answers, CaOption, TokenFileOption, ask
from gangline_coord.protocol.status import STATUS_PATH, GroupStatus, MemberStatus, Status
from gangline_coord.protocol.text import printable

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.text import Text

_REFRESH = 2.0  # seconds between answers with --watch
_ROWS = 20  # how many members of each group are shown, without --group
_PAST = 3  # how many past generations of each group are shown, without --group
_STYLES = {
    "running": "green",
    "working": "green",
    "in call": "blue",
    "forming": "yellow",
    "joining": "yellow",
    "rejoining": "yellow",
    "on device": "yellow",
    "ended": "red",
    "failed": "red",
}


def status(
    address: AddressOption = None,
    group: Annotated[
        str | None, typer.Option(help="Show this group alone, with every member and traceback.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print JSON, one line per answer.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh until Ctrl-C.")] = False,
    token_file: TokenFileOption = None,
    tls_ca: CaOption = None,
    page: Annotated[
        bool, typer.Option("--page", help="Print a link to the status page, with its token.")
    ] = False,
) -> None:
    """Show your jobs: their members, who waits for whom, what is slow, and past failures."""
    from rich.console import Console

    console, errors = Console(), Console(stderr=True, soft_wrap=True)
    if not console.is_terminal:
        console.width = 200
    while True:
        result = ask(address, token_file, tls_ca, STATUS_PATH, Status, group=group)
        if watch and not json:
            console.clear()
        if page:
            _print_links(result, name_them=len(result.answers) > 1)
        elif json and result.answers:
            _print_json(result)
        else:
            for target, answer in result.answers:
                if not address:
                    console.print(_text(target.describe(), "dim"), soft_wrap=True)
                for part in _render(answer, group):
                    console.print(part)
        for problem in result.problems:
            errors.print(_text(f"gangline status: {problem}", "red"))
        if not watch:
            raise typer.Exit(0 if result.answers else 1)
        time.sleep(_REFRESH)


def _print_json(result: Answers[Status]) -> None:
    import msgspec

    groups = [
        msgspec.structs.replace(group, address=target.address)
        for target, answer in result.answers
        for group in answer.groups
    ]
    typer.echo(msgspec.json.format(msgspec.json.encode({"groups": groups}), indent=0))


def _print_links(result: Answers[Status], *, name_them: bool) -> None:
    """A browser never sends what follows the "#", so the token reaches no proxy and no log."""
    from gangline._control.address import Server
    from gangline._control.locate import locate

    for target, _ in result.answers:
        try:
            located = locate(target.address, target.token, _REFRESH)
        except OSError:
            located = None
        if name_them:
            typer.echo(printable(target.describe()))
        if located is None:
            raise typer.BadParameter(f"no job is running at {target.address}")
        address, token = located
        secret = f"#token={quote(token, safe='')}" if token else ""
        typer.echo(f"{Server.parse(address).url}/{secret}")


def _text(text: str, style: str = "") -> Text:
    """Returns literal text. Members choose names and messages, so controls in them are escaped."""
    from rich.text import Text

    return Text(printable(text), style)


def _render(answer: Status, only: str | None) -> Iterator[RenderableType]:
    if not answer.groups:
        yield _text("No groups." if only is None else f"No group is called {only!r}.")
    for group in answer.groups:
        yield _heading(group)
        if group.why:
            yield _text(f"Not formed: {group.why}", "yellow")
        if failure := group.failure:
            yield _text(f"The job failed {_duration(failure.ago)} ago: {failure.message}", "red")
            if only is not None:
                yield from (_text(f"    {line}", "dim") for line in failure.detail.splitlines())
        yield from (_text(each.message, "yellow") for each in group.slowdowns if each.ongoing)
        for wait in group.waits[:_ROWS]:
            yield _text(wait.message, "yellow" if wait.missing else "dim")
        members = group.members
        if only is None and len(members) > _ROWS:
            members = sorted(members, key=_urgency)[:_ROWS]
        if members:
            yield _table(members, _cells)
        if timed := [member for member in members if member.overall]:
            yield _text("Time in this generation, with its share of the last 30 s:", "dim")
            yield _table(timed, _time_cells)
        if hidden := len(group.members) - len(members):
            yield _text(f"and {hidden} more, which --group shows", "dim")
        for past in group.history[-_PAST:] if only is None else group.history:
            style = "dim" if past.reason in ("closed", "resize") else "red"
            when = f"generation {past.generation} ended {_duration(past.ago)} ago, "
            yield _text(when) + _text(past.reason, style) + _text(f": {past.message}")
            if only is not None:
                yield from (_text(f"    {line}", "dim") for line in past.detail.splitlines())
        yield ""


def _urgency(member: MemberStatus) -> tuple[bool, float]:
    return not member.holds_up, -round(member.lately.kept_waiting) if member.lately else 0


def _heading(group: GroupStatus) -> Text:
    size = sum(member.rank is not None for member in group.members)
    details = []
    if group.generation is not None:
        details.append(f"generation {group.generation}, epoch {group.epoch}, size {size}")
    if waiting := len(group.members) - size:
        details.append(f"{waiting} waiting")
    if group.job is not None:
        details.append(f"job {group.job}")
    word = "failed" if group.failure else group.state
    state = _text(f"  {word}  ", _STYLES.get(word, "dim"))
    return _text("") + _text(group.name, "bold") + state + _text(", ".join(details))


def _table(
    members: list[MemberStatus], cells: Callable[[MemberStatus], dict[str, str]]
) -> RenderableType:
    from rich.table import Table

    rows = [cells(member) for member in members]
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    table = Table(box=None, header_style="dim")
    for title in titles:
        table.add_column(title, overflow="fold")
    for member, row in zip(members, rows, strict=True):
        style = "red" if member.holds_up else _STYLES.get(member.state, "dim")
        table.add_row(*(_text(row[title], style if title == "state" else "") for title in titles))
    return table


def _cells(member: MemberStatus) -> dict[str, str]:
    after = "" if member.state in ("in call", "on device") else "after "
    return {
        "rank": "" if member.rank is None else str(member.rank),
        "host": member.host,
        "pid": str(member.pid),
        "role": member.role or "",
        "devices": "; ".join(f"{kind} {','.join(ids)}" for kind, ids in member.devices.items()),
        "GPU use": " ".join(f"{share:.0%}" for share in member.gpus.values()),
        "state": member.state + (", holding others up" if member.holds_up else ""),
        "call": f"{after}{member.call} {member.signature}" if member.call else "",
        "for": _duration(member.seconds) if member.seconds else "",
        "heard": "" if member.state == "left" else f"{_duration(member.silent)} ago",
    }


def _time_cells(member: MemberStatus) -> dict[str, str]:
    overall, lately = member.overall, member.lately
    assert overall and lately
    length = lately.computing + lately.waiting + lately.moving or 1

    def cell(part: str) -> str:
        return f"{_duration(getattr(overall, part))} ({getattr(lately, part) / length:.0%})"

    return {
        "rank": str(member.rank),
        "computing": cell("computing"),
        "waiting": cell("waiting"),
        "moving bytes": cell("moving"),
        "kept others waiting": cell("kept_waiting"),
        "sending": f"{lately.sent / length / 1e6:.1f} MB/s",
    }


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{1 if seconds < 10 else 0}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
