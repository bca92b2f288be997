"""`gangline stacks`: where each member's Python threads are."""

from typing import Annotated

import typer

from gangline.cli._coordinators import AddressOption, CaOption, TokenFileOption, ask
from gangline_coord.protocol.stacks import STACKS_PATH, Stacks, as_lines
from gangline_coord.protocol.text import printable


def stacks(
    rank: Annotated[int | None, typer.Option(min=0, max=10**6, help="Ask this rank alone.")] = None,
    group: Annotated[str | None, typer.Option(help="Ask this group alone.")] = None,
    address: AddressOption = None,
    token_file: TokenFileOption = None,
    tls_ca: CaOption = None,
) -> None:
    """Show each member's Python stacks. Equal ones are merged, and the rarest comes first."""
    result = ask(address, token_file, tls_ca, STACKS_PATH, Stacks, group=group, rank=rank)
    shown = False
    for target, answer in result.answers:
        for each in (each for each in answer.groups if each.stacks):
            job = "" if each.job is None else f", job {each.job}"
            typer.echo(printable(f"Group {each.name}{job}. {target.describe()}") + "\n")
            for stack in each.stacks:
                heading, *frames = map(printable, as_lines(stack))
                typer.secho(heading, bold=True)
                typer.echo("".join(f"{frame}\n" for frame in frames))
            shown = True
    if result.answers and not shown:
        whose = "no running group" if group is None else f"no running group called {group!r}"
        result.problems.append(f"{whose} has a {'member' if rank is None else f'rank {rank}'}")
    for problem in result.problems:
        typer.echo(f"gangline stacks: {printable(problem)}", err=True)
    raise typer.Exit(0 if shown else 1)
