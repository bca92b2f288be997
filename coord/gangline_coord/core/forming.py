"""Waiting for a place, and the decision to form a generation.

With no generation alive, the first rule that applies decides:

    survivors of the last generation are on their way    wait for them
    fewer than `min_size` are ready                      wait for more
    a survivor is among those ready                      form now
    members are coming back to a coordinator they lost   form when all are back, or after RETURN
    `size` are ready, with no spare in another's place   form now
    otherwise                                            form SETTLE after the last arrival

A joiner's timeout ends a wait: with a generation if one is possible, or else with a refusal.
"""

import math
from collections import Counter
from functools import partial

from ..protocol.messages import Finished, Formed, Message, Refused, StandBy, Waiting
from . import ranks, wording
from .model import REMINDER, Generation, Group, Member, Seat, Ticket
from .world import World

SETTLE = 2.0
RETURN = 5.0
CONTACTS_UP_TO = 64  # members; sending every contact to everybody is quadratic


def forms_at(group: Group) -> float:
    """When the next generation forms, if nothing else happens."""
    least = group.terms.least
    if group.generation or group.awaited or least is None or len(group.ready) < least:
        return math.inf
    if group.survivors:
        return -math.inf
    if group.reconnecting:
        all_back = len(group.returning) >= (group.last_size or group.terms.size or math.inf)
        return -math.inf if all_back else group.last_arrival + RETURN
    full = len(group.regulars or group.ready) >= (group.terms.size or math.inf)
    return -math.inf if full else group.last_arrival + SETTLE


def explain(group: Group) -> str:
    """Says who has come, and why that is not yet a generation."""
    if group.generation:
        return f"generation {group.generation.number} is still running"
    come = len(group.ready)
    least = group.terms.least
    clauses = [f"{come} of {least} members joined" if least else f"{come} joined"]
    if come:
        names = (wording.joiner(ticket.join.task) for ticket in group.ready.values())
        clauses[0] += f" ({wording.listing(names, come)})"
    if silent := len(group.waiting) - come:
        clauses.append(f"{silent} more joined and went silent")
    if group.awaited:
        late = wording.listing(map(wording.who, group.awaited.values()), len(group.awaited))
        clauses.append(f"{late} of the last generation did not rejoin yet")
    elif least is None:
        clauses.append("nobody has set `size` or `min_size`")
    elif come >= least:
        clauses.append("it waits a moment for more")
    else:
        clauses.append(f"missing: {_missing(group, least - come)}")
    if group.last_refusal:
        clauses.append(f"one was turned away: {group.last_refusal}")
    return "; ".join(clauses)


def _explain_lately(world: World, group: Group) -> str:
    """Joiners that time out together share one account, made before the first of them went."""
    if group.explanation is None or world.now - group.explanation[0] > 1:
        group.explanation = world.now, explain(group)
    return group.explanation[1]


def _missing(group: Group, count: int) -> str:
    size, claims = group.terms.size, group.terms.claims
    if size is None or not claims or any(t.join.rank is None for t in group.ready.values()):
        return f"{count} more"
    free = (f"rank {rank}" for rank in range(size) if claims.get(rank) not in group.ready)
    return wording.listing(free, size - len(group.ready))


def enqueue(world: World, group: Group, ticket: Ticket) -> None:
    member = ticket.member
    member.ticket = group.waiting[member] = ticket
    if group.awaited.pop(member, None):
        group.survivors.add(member)
    start_deadline(world, group, ticket)
    ticket.reminder_timer = world.at(world.now + REMINDER, partial(_remind, world, group, ticket))
    make_ready(world, group, ticket)


def make_ready(world: World, group: Group, ticket: Ticket) -> None:
    group.ready[ticket.member] = ticket
    if not ticket.stand_in:
        group.regulars.add(ticket.member)
    if ticket.previous_rank is not None:
        group.returning.add(ticket.member)
    group.last_arrival = world.now
    group.explanation = None
    consider(world, group)


def set_aside(group: Group, member: Member) -> None:
    """Stops counting on a member."""
    group.ready.pop(member, None)
    group.awaited.pop(member, None)
    group.regulars.discard(member)
    group.returning.discard(member)
    group.survivors.discard(member)


def dequeue(world: World, group: Group, ticket: Ticket, answer: Message | None = None) -> None:
    member = ticket.member
    member.ticket = None
    del group.waiting[member]
    set_aside(group, member)
    world.cancel(ticket.deadline_timer, ticket.reminder_timer)
    if answer:
        world.send([member.id], answer)


def refuse(world: World, group: Group, ticket: Ticket, why: str) -> None:
    world.note("refused", group.name, f"{wording.joiner(ticket.join.task)}: {why}")
    dequeue(world, group, ticket, Refused(why))


def stand_by(world: World, ticket: Ticket) -> None:
    """The joiner is told, so that it can tell a restarted coordinator that the job had begun."""
    if not ticket.stood_by:
        ticket.stood_by = True
        world.send([ticket.member.id], StandBy())


def dismiss_spares(world: World, group: Group) -> None:
    for ticket in list(group.waiting.values()):
        if ticket.stood_by:
            dequeue(world, group, ticket, Finished())


def is_full(group: Group) -> str:
    return (
        f"group {group.name!r} is full, with {group.terms.size} members. "
        "Set `spare` to wait for a place, or choose another `group` name"
    )


def start_deadline(world: World, group: Group, ticket: Ticket) -> None:
    world.cancel(ticket.deadline_timer)
    when = world.now + ticket.join.timeout
    ticket.deadline_timer = world.at(when, partial(_time_out, world, group, ticket))


def _time_out(world: World, group: Group, ticket: Ticket) -> None:
    if group.generation and ticket.spare:
        return
    enough = not group.generation and len(group.ready) >= (group.terms.least or math.inf)
    if enough and (group.survivors or not group.awaited) and ticket.member in group.ready:
        _form(world, group)
        if not ticket.member.ticket or ticket.spare:
            return
    waited = wording.seconds(ticket.join.timeout)
    why = f"no place in group {group.name!r} in {waited}: {_explain_lately(world, group)}"
    refuse(world, group, ticket, why)


def _remind(world: World, group: Group, ticket: Ticket) -> None:
    if not (group.generation and ticket.spare):
        text = f"waiting to join group {group.name!r}: {_explain_lately(world, group)}"
        world.send([ticket.member.id], Waiting(text))
    ticket.reminder_timer = world.at(world.now + REMINDER, partial(_remind, world, group, ticket))


def consider(world: World, group: Group) -> None:
    """Forms a generation if the time has come. Call it after any change to who waits."""
    world.cancel(group.settle_timer)
    when = forms_at(group)
    if when <= world.now:
        _form(world, group)
    elif when < math.inf:
        group.settle_timer = world.at(when, partial(consider, world, group))


def _choose(group: Group) -> list[Ticket]:
    def priority(ticket: Ticket) -> tuple[bool, ...]:
        newcomer = ticket.member not in group.survivors
        return newcomer, ticket.previous_rank is None, ticket.join.spare, ticket.stand_in

    tickets = list(group.ready.values())
    if group.candidates >= (group.terms.least or 1):
        tickets = [ticket for ticket in tickets if ticket.member is not group.benched]
    return sorted(tickets, key=priority)[: group.terms.size]


def _form(world: World, group: Group) -> None:
    tickets = ranks.assign(_choose(group), group.terms.size, group.last_size)
    size = len(tickets)
    resumed = group.last_size is not None or bool(group.returning)
    resumed |= any(ticket.join.stood_by for ticket in group.waiting.values())
    generation = Generation(
        group,
        id=world.random.randrange(1, 2**63),
        number=max(group.next_number, *(ticket.least_number for ticket in tickets)),
        formed=world.now,
        beat=min(max(0.2, size / 1000), max(t.member.liveness for t in tickets) / 4),
        tasks=[ticket.join.task for ticket in tickets],
    )
    for rank, ticket in enumerate(tickets):
        dequeue(world, group, ticket)
        newcomer = ticket.previous_rank is None
        ticket.member.seat = Seat(generation, rank, ticket.member, ticket.join.task, newcomer)
        generation.seats.append(ticket.member.seat)

    world.cancel(group.settle_timer)
    group.generation = generation
    group.next_number = generation.number + 1
    group.last_size = size
    group.reconnecting = False
    group.last_refusal = group.explanation = None
    for leftovers in (group.awaited, group.returning, group.survivors, group.departed):
        leftovers.clear()
    for ticket in list(group.waiting.values()):
        ticket.previous_rank = None
        if size == group.terms.size and not ticket.spare:
            refuse(world, group, ticket, is_full(group))
        else:
            stand_by(world, ticket)
    _announce(world, generation, resumed)


def _announce(world: World, generation: Generation, resumed: bool) -> None:
    seats = generation.seats
    secret = world.random.randbytes(16)
    contacts = [seat.task.contact for seat in seats] if len(seats) <= CONTACTS_UP_TO else None
    local_sizes = Counter(seat.task.host for seat in seats)
    local_ranks = Counter[str]()
    for seat in seats:
        host = seat.task.host
        formed = Formed(
            generation_id=generation.id,
            generation=generation.number,
            secret=secret,
            rank=seat.rank,
            size=len(seats),
            local_rank=local_ranks[host],
            local_size=local_sizes[host],
            spares=generation.group.candidates,
            beat=min(generation.beat, seat.member.liveness / 4),
            resumed=resumed,
            contacts=contacts,
        )
        world.send([seat.member.id], formed)
        local_ranks[host] += 1
    text = f"generation {generation.number}, size {len(seats)}"
    world.note("formed", generation.group.name, text)
