"""Decides which member of a new generation gets which rank."""

import math

from .model import Joiner


def assign(joiners: list[Joiner], size: int | None, last_size: int | None) -> list[Joiner]:
    """Puts the members of a new generation in rank order.

    A member that asked for a rank gets it. Survivors then keep the ranks that they had, and the
    rest fill the holes, with the members of one host next to each other. When the group has shrunk,
    some of those ranks no longer exist, so only their order is kept. When it has grown, survivors
    are placed like the rest, so that each host's members are adjacent again.
    """
    count = len(joiners)
    claims = {
        joiner: rank
        for joiner in joiners
        if (rank := joiner.join.rank) is not None and (size is None or rank < size)
    }
    previous = {each: each.previous_rank for each in joiners if each.previous_rank is not None}
    wishes = previous | claims
    in_order = sorted(joiners, key=lambda joiner: wishes.get(joiner, math.inf))
    if any(rank >= count for rank in claims.values()):
        return in_order

    placed = {rank: joiner for joiner, rank in claims.items()}
    grown = last_size is not None and count > last_size
    if not grown:
        if any(rank >= count for rank in previous.values()) and not claims:
            return in_order
        for joiner, rank in previous.items():
            if joiner not in claims and rank < count:
                placed.setdefault(rank, joiner)

    taken = set(placed.values())
    by_host: dict[str, list[Joiner]] = {joiner.join.task.host: [] for joiner in in_order}
    for joiner in in_order:
        if joiner not in taken:
            by_host[joiner.join.task.host].append(joiner)
    rest = (joiner for neighbours in by_host.values() for joiner in neighbours)
    return [placed.get(rank) or next(rest) for rank in range(count)]
