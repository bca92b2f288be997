"""Whether a joiner fits its group. A refusal changes nothing for those who are already there."""

from ..protocol import limits
from ..protocol.access import is_loopback
from ..protocol.messages import Finished, Join, Task
from . import forming, wording
from .model import Group, Member, Terms, Ticket, process
from .world import World


class Refusal(Exception):
    """Says why a Join cannot succeed."""


def check_alone(join: Join) -> None:
    """Checks what does not depend on the group."""
    task = join.task
    devices = [name for kind, ids in task.devices.items() for name in (kind, *ids)]
    names = {
        "group": join.group,
        "job": join.job,
        "role": task.role,
        "host": task.host,
        "advertise": task.contact.address,
        "devices": max(devices, key=len, default=None),
    }
    for setting, name in names.items():
        if name and len(name) > limits.MAX_NAME:
            raise Refusal(f"`{setting}` has {len(name)} characters; the limit is {limits.MAX_NAME}")
    amounts = {
        "the size of `info` in bytes": (len(task.info), limits.MAX_INFO),
        "the number of `devices`": (len(devices) - len(task.devices), limits.MAX_DEVICES),
        "the number of kinds of `devices`": (len(task.devices), limits.MAX_DEVICES),
        "the length of the contact": (len(task.contact.machine + task.contact.socket), 1024),
        "`size`": (join.size, limits.MAX_MEMBERS),
        "`min_size`": (join.min_size, join.size or limits.MAX_MEMBERS),
        "`rank`": (join.rank, limits.MAX_MEMBERS - 1),
        "`generation`": (join.generation, 2**62),
    }
    for what, (amount, limit) in amounts.items():
        if amount and amount > limit:
            raise Refusal(f"{what} is {amount}; the limit is {limit}")
    if 0 in (join.size, join.min_size):
        raise Refusal("`size` and `min_size` must be at least 1")


def admit(world: World, group: Group, member: Member, join: Join) -> None:
    """Puts the member in the group's queue, tells it that its job is over, or raises `Refusal`."""
    newcomer = member.seat is None and join.previous_rank is None
    again = newcomer and process(join.task) in group.departed  # a program's next `join()`
    if join.job != group.job:
        if group.generation or group.waiting:
            raise Refusal(
                f"group {group.name!r} is in use by job {group.job!r}, and this member belongs "
                f"to job {join.job!r}. Choose another `group` name, or wait for that job to end"
            )
        start_afresh(group, join.job)
        group.terms = Terms()
    elif group.job_finished and not again and not (newcomer and join.job is None):
        world.send([member.id], Finished())
        return
    elif group.idle and newcomer and join.job is None:
        start_afresh(group, None)

    terms = group.terms
    if (group.idle and newcomer) or (again and not group.waiting):
        terms = Terms()
    spare = join.spare or member is group.benched
    _check_version(group, join)
    _check_room(group, spare)
    size, min_size = _agree(group, terms, join)
    _check_rank(group, terms, member, join, size)
    if not world.public:  # or else peers find a loopback member at the coordinator's address
        _check_reach(world, group, terms, join.task)

    group.terms, group.data_version = terms, join.data_version
    terms.size, terms.min_size = size, min_size
    if join.rank is not None:
        rival = terms.claims.get(join.rank)
        if rival and rival.ticket and rival.ticket.join.rank == join.rank:
            why = f"rank {join.rank} went to another joiner while this one was silent"
            forming.refuse(world, group, rival.ticket, why)
        terms.claims[join.rank] = member
    member.group, member.join = group, join
    ticket = _ticket(world, group, member, join, spare)
    next_run = again or group.job_finished or (_winding_down(group) and not spare)
    if group.generation and not next_run:
        forming.stand_by(world, ticket)
    group.job_finished = False
    forming.enqueue(world, group, ticket)


def start_afresh(group: Group, job: str | None) -> None:
    """Forgets that a job has run under the group's name."""
    group.job = job
    group.job_finished = group.reconnecting = False
    group.next_number = 0
    group.last_size = group.benched = group.last_refusal = None
    group.awaited.clear()


def _ticket(world: World, group: Group, member: Member, join: Join, spare: bool) -> Ticket:
    number, rank = join.generation, join.previous_rank
    if member.seat:
        number, rank = max(number, member.seat.generation.number + 1), member.seat.rank
    if group.generation or number < group.next_number:
        rank = None  # the group has moved on without it
    if not group.generation and not member.seat and (rank is not None or join.waited):
        group.reconnecting = True
    if rank is not None and number > group.next_number:
        # It comes from a generation that this coordinator never saw, which outdates all others.
        group.next_number, group.last_size = number, join.previous_size
        for other in group.waiting.values():
            other.previous_rank = None
        group.returning.clear()
    return Ticket(member, join, world.now, spare, number, rank)


def _check_version(group: Group, join: Join) -> None:
    if not group.idle and join.data_version != group.data_version:
        raise Refusal(
            f"this member speaks version {join.data_version} of the protocol between members, and "
            f"the others in group {group.name!r} speak version {group.data_version}; "
            "install the same release of Gangline on all of them"
        )


def _check_room(group: Group, spare: bool) -> None:
    generation = group.generation
    seated = len(generation.seats) if generation else 0
    if seated + len(group.waiting) >= limits.MAX_MEMBERS:
        raise Refusal(f"group {group.name!r} has {limits.MAX_MEMBERS} members, which is the limit")
    if seated == group.terms.size and not (spare or _winding_down(group)):
        raise Refusal(forming.is_full(group))


def _winding_down(group: Group) -> bool:
    """Whether its members are on their way out, so that a joiner may wait for the next run."""
    return bool(group.generation and (group.generation.leavers or group.generation.finished))


def _agree(group: Group, terms: Terms, join: Join) -> tuple[int | None, int | None]:
    """The group's `size` and `min_size` with this joiner in it."""
    least = join.min_size or (None if join.spare else join.size)
    for setting, ours, theirs in (
        ("size", join.size, terms.size),
        ("min_size", least, terms.min_size),
    ):
        if ours and theirs and ours != theirs:
            raise Refusal(
                f"this member has {setting}={ours}, and the others in group {group.name!r} have "
                f"{setting}={theirs}. All must give the same"
            )
    size, min_size = terms.size or join.size, terms.min_size or least
    if size and min_size and min_size > size:
        raise Refusal(f"group {group.name!r} would have min_size={min_size} above size={size}")
    return size, min_size


def _check_rank(group: Group, terms: Terms, member: Member, join: Join, size: int | None) -> None:
    if join.rank is None:
        return
    if size and join.rank >= size and not join.spare:
        raise Refusal(f"rank {join.rank} is not in group {group.name!r}, whose size is {size}")
    rival = terms.claims.get(join.rank)
    if rival is None or rival is member or rival.join is None or rival.join.rank != join.rank:
        return
    seated = rival.live_seat and rival.live_seat.finished is None
    if seated or rival in group.ready or rival in group.awaited:
        raise Refusal(
            f"rank {join.rank} of group {group.name!r} is claimed twice: "
            f"{wording.joiner(rival.join.task)} has it. Give each member a rank of its own"
        )


def _check_reach(world: World, group: Group, terms: Terms, task: Task) -> None:
    """Keeps members that offer a loopback address apart from members on other machines."""
    kernel = task.contact.machine.partition("/")[0]
    if len(terms.kernels) > (kernel in terms.kernels):
        if is_loopback(task.contact.address):
            raise Refusal(_unreachable(task))
        if terms.loopback and (group.generation or group.awaited):
            raise Refusal(
                f"the members of group {group.name!r} offer loopback addresses, which this "
                "machine cannot reach. Have them join by the coordinator's outside address, "
                "or set their `interface` or `advertise`"
            )
        if terms.loopback:
            for ticket in list(group.waiting.values()):
                if is_loopback(ticket.join.task.contact.address):
                    group.last_refusal = _unreachable(ticket.join.task)
                    forming.refuse(world, group, ticket, group.last_refusal)
            terms.loopback = False
    if len(terms.kernels) < 2:  # enough to know that the group spans machines
        terms.kernels.add(kernel)
    terms.loopback |= is_loopback(task.contact.address)


def _unreachable(task: Task) -> str:
    return (
        f"{wording.joiner(task)} offers the loopback address {task.contact.address}, which members "
        "on other machines cannot reach. Have it join by the coordinator's outside address, "
        "or set its `interface` or `advertise`"
    )
