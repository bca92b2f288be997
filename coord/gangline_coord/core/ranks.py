"""Which member gets which rank."""

import math

from .model import Ticket


def assign(tickets: list[Ticket], size: int | None, last_size: int | None) -> list[Ticket]:
    """Puts the members of a new generation in rank order.

    Ranks that were asked for come first, then those that survivors had, and the rest fill the
    holes, host by host. When the group has shrunk, only the order can be kept.
    """
    count = len(tickets)
    claims = {
        ticket: rank
        for ticket in tickets
        if (rank := ticket.join.rank) is not None and (size is None or rank < size)
    }
    previous = {t: t.previous_rank for t in tickets if t.previous_rank is not None}
    wishes = previous | claims
    in_order = sorted(tickets, key=lambda ticket: wishes.get(ticket, math.inf))
    if any(rank >= count for rank in claims.values()):
        return in_order

    placed = {rank: ticket for ticket, rank in claims.items()}
    grown = last_size is not None and count > last_size
    if not grown:
        if any(rank >= count for rank in previous.values()) and not claims:
            return in_order
        for ticket, rank in previous.items():
            if ticket not in claims and rank < count:
                placed.setdefault(rank, ticket)

    taken = set(placed.values())
    by_host: dict[str, list[Ticket]] = {ticket.join.task.host: [] for ticket in in_order}
    for ticket in in_order:
        if ticket not in taken:
            by_host[ticket.join.task.host].append(ticket)
    rest = (ticket for neighbours in by_host.values() for ticket in neighbours)
    return [placed.get(rank) or next(rest) for rank in range(count)]
