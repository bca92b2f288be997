"""Describes a group for people. Changes nothing."""

from collections.abc import Collection, Iterable, Iterator

from ..protocol.messages import WORLD, Task
from ..protocol.status import GroupStatus, MemberStatus, PastGeneration, WaitStatus
from . import forming, mailboxes, stalls, wording
from .model import Generation, Group, Member, Record, Seat

LONG_WAIT = 10.0  # seconds


def describe_all(groups: Iterable[Group], now: float) -> list[GroupStatus]:
    """Describes groups, with those most likely to need a look first."""

    def urgency(group: GroupStatus) -> tuple[int, str]:
        stuck = any(wait.missing and wait.seconds >= LONG_WAIT for wait in group.waits)
        order = ("forming", "running", "ended", "finished")
        return -1 if stuck else order.index(group.state), group.name

    return sorted((describe(group, now) for group in groups), key=urgency)


def describe(group: Group, now: float) -> GroupStatus:
    generation = group.generation
    status = GroupStatus(
        name=group.name,
        job=group.job,
        state="running",
        generation=generation.number if generation else None,
        epoch=generation.epoch if generation else 0,
        size=group.terms.size,
        min_size=group.terms.least,
        why=None,
        members=[],
        waits=[],
        history=[_past(record, now) for record in group.history],
    )
    if generation:
        status.members = [_seated(seat, now) for seat in generation.seats]
        _mark_barriers(status.members, generation, now)
        status.waits = sorted(_waits(generation, now), key=lambda wait: -wait.seconds)
        for wait in status.waits:
            for rank in wait.missing:
                status.members[rank].holds_up = True
        if generation.finished:
            status.state = "finished"
    elif not group.idle:
        status.state, status.why = "forming", forming.explain(group)
    else:
        closed = bool(group.history) and group.history[-1].reason == "closed"
        status.state = "finished" if closed or group.job_finished else "ended"

    for member, seat in group.awaited.items():
        row = _row(member, seat.task, now)
        row.state, row.holds_up = "rejoining", True
        status.members.append(row)
    for member, ticket in group.waiting.items():
        row = _row(member, ticket.join.task, now)
        row.state, row.seconds = "spare" if generation else "joining", _age(now, ticket.since)
        if ticket.previous_rank is not None:
            row.state = "rejoining"
        status.members.append(row)
    return status


def _age(now: float, then: float) -> float:
    return round(now - then, 3)


def _row(member: Member, task: Task, now: float) -> MemberStatus:
    return MemberStatus(
        rank=None,
        host=task.host,
        pid=task.pid,
        address=task.contact.address,
        role=task.role,
        devices=task.devices,
        gpus=member.gpus,
        state="working",
        silent=_age(now, member.heard),
    )


def _seated(seat: Seat, now: float) -> MemberStatus:
    row = _row(seat.member, seat.task, now)
    row.rank = seat.rank
    if seat.finished is not None:
        row.state, row.call, row.silent = "left", seat.finished[WORLD], 0.0
    for lane, progress in seat.lanes.items():
        position = progress.position
        if position.messages and not position.blocking and row.state != "working":
            continue  # a message in the background says less than the call that is shown
        if position.state != "done" or (lane == WORLD and row.state == "working"):
            row.call, row.signature = position.call, position.signature
        if position.state != "done":
            row.state = "on device" if position.state == "device" else "in call"
            row.seconds = position.elapsed_ms / 1000
    return row


def _mark_barriers(rows: list[MemberStatus], generation: Generation, now: float) -> None:
    """An Arrive is newer than any beat."""
    for barrier in generation.barriers.values():
        for rank, since in barrier.arrived.items():
            row = rows[rank]
            row.state, row.seconds = "in call", _age(now, since)
            row.call, row.signature = barrier.call.call, barrier.call.signature


def _waits(generation: Generation, now: float) -> Iterator[WaitStatus]:
    def wait(
        lane: int, call: int, signature: str, age: float, inside: Collection[int], late: set[int]
    ) -> WaitStatus:
        waiting = sorted(inside)
        names = wording.listing(map(str, waiting), len(waiting))
        message = f"ranks {names} have" if len(waiting) > 1 else f"rank {names} has"
        message += f" been in {signature} for {wording.seconds(age)}"
        if late:
            message += f", waiting for {wording.seats(generation.seats, late)}"
        return WaitStatus(lane, call, signature, age, waiting, sorted(late), message)

    for lane, barrier in generation.barriers.items():
        age = _age(now, next(iter(barrier.arrived.values())))
        call = barrier.call
        yield wait(lane, call.call, call.signature, age, barrier.arrived, barrier.missing)
    for (lane, number), (seats, late) in stalls.collectives(generation).items():
        longest = max((seat.lanes[lane].position for seat in seats), key=lambda p: p.elapsed_ms)
        inside = [seat.rank for seat in seats if seat.rank not in late]
        if inside:
            yield wait(lane, number, longest.signature, longest.elapsed_ms / 1000, inside, late)
    for seat, progress in stalls.message_waits(generation):
        position, late = progress.position, set(mailboxes.awaited(seat, progress))
        age = position.elapsed_ms / 1000
        yield wait(position.lane, position.call, position.signature, age, [seat.rank], late)


def _past(record: Record, now: float) -> PastGeneration:
    host, pid = record.culprit or (None, None)
    return PastGeneration(
        generation=record.generation,
        job=record.job,
        size=record.size,
        epoch=record.epoch,
        seconds=_age(record.ended, record.formed),
        ago=_age(now, record.ended),
        reason=record.reason,
        rank=record.rank,
        host=host,
        pid=pid,
        message=record.message,
        detail=record.detail,
    )
