"""Decides whether a Join fits its group. A refusal changes nothing for those already there."""

from ..protocol import limits
from ..protocol.access import is_loopback
from ..protocol.messages import Finished, Join, MemberInfo
from . import forming, wording
from .context import Context
from .model import Group, GroupSettings, Joiner, JoinState, Member, process_id


class Refusal(Exception):
    """Says why a Join cannot succeed."""


def check_limits(join: Join) -> None:
    """Checks the fields of a Join against the limits, which are the same for every group."""
    info = join.task
    devices = [name for kind, ids in info.devices.items() for name in (kind, *ids)]
    names = {
        "group": join.group,
        "job": join.job,
        "role": info.role,
        "host": info.host,
        "label": info.label,
        "advertise": info.contact.address,
        "devices": max(devices, key=len, default=None),
    }
    for setting, name in names.items():
        if name and len(name) > limits.MAX_NAME:
            raise Refusal(f"`{setting}` has {len(name)} characters; the limit is {limits.MAX_NAME}")
    amounts = {
        "the size of `info` in bytes": (len(info.info), limits.MAX_INFO),
        "the number of `devices`": (len(devices) - len(info.devices), limits.MAX_DEVICES),
        "the number of kinds of `devices`": (len(info.devices), limits.MAX_DEVICES),
        "the length of the contact": (len(info.contact.machine + info.contact.socket), 1024),
        "the length of its CPU limits": (len(info.contact.cores) + len(info.contact.quotas), 2048),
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


def admit(context: Context, group: Group, member: Member, join: Join) -> None:
    """Puts the member in the group's queue, tells it that its job is over, or raises `Refusal`."""
    newcomer = member.participant is None and join.previous_rank is None
    # A process that left the last generation in good order has now called `join()` once more.
    again = newcomer and process_id(join.task) in group.departed
    if join.job != group.job:
        if group.generation or group.joiners.asking:
            raise Refusal(
                f"group {group.name!r} is in use by job {group.job!r}, and this member belongs "
                f"to job {join.job!r}. Choose another `group` name, or wait for that job to end"
            )
        group.reset(join.job)
        group.settings = GroupSettings()
    elif group.job_finished and not again and not (newcomer and join.job is None):
        context.send([member.id], Finished())
        return
    elif group.idle and newcomer and join.job is None:
        group.reset(None)  # without a job id, nothing ties this member to the earlier ones

    settings = group.settings
    if (group.idle and newcomer) or (again and not group.joiners.asking):
        settings = GroupSettings()  # the first joiner of a new run may choose them anew
    spare = join.spare or member is group.excluded
    _check_version(group, join)
    _check_tls(group, join)
    _check_room(group, spare)
    size, min_size = _agree_on_sizes(group, settings, join)
    _check_rank(group, settings, member, join, size)
    if not context.public:  # or else peers find a loopback member at the coordinator's address
        _check_reach(context, group, settings, join.task)

    group.settings, group.data_version, group.tls = settings, join.data_version, join.tls
    settings.size, settings.min_size = size, min_size
    if join.rank is not None:
        _claim_rank(context, group, member, join.rank)
    member.group, member.join = group, join
    joiner = _make_joiner(context, group, member, join, spare)
    next_run = again or group.job_finished or (_winding_down(group) and not spare)
    if group.generation and not next_run:
        forming.stand_by(context, joiner)
    group.job_finished = False
    forming.enqueue(context, group, joiner)


def _claim_rank(context: Context, group: Group, member: Member, rank: int) -> None:
    """Reserves a rank for `member`. A silent joiner that had asked for it is refused."""
    holder = group.settings.claims.get(rank)
    rival = holder.joiner if holder else None
    if rival and rival.has_asked and rival.join.rank == rank:
        why = f"rank {rank} went to another joiner while this one was silent"
        forming.refuse(context, group, rival, why)
    group.settings.claims[rank] = member


def _make_joiner(context: Context, group: Group, member: Member, join: Join, spare: bool) -> Joiner:
    """Works out where the member comes from. After a restart, only its Join can tell."""
    number, rank = join.generation, join.previous_rank
    if last := member.participant:
        number, rank = max(number, last.generation.number + 1), last.rank
    if group.generation or number < group.next_number:
        rank = None  # a later generation has formed without it
    if not group.generation and not last and (rank is not None or join.waited):
        group.reconnecting = True
    if rank is not None and number > group.next_number:
        # Its generation is newer than any that this coordinator saw, so older ranks are void.
        group.next_number, group.last_size = number, join.previous_size
        group.last_begun = None
        group.joiners.forget_previous_ranks()
    return Joiner(member, JoinState.READY, join, context.now, rank, spare, number)


def _check_version(group: Group, join: Join) -> None:
    if not group.idle and join.data_version != group.data_version:
        raise Refusal(
            f"this member speaks version {join.data_version} of the protocol between members, and "
            f"the others in group {group.name!r} speak version {group.data_version}; "
            "install the same release of Gangline on all of them"
        )


def _check_tls(group: Group, join: Join) -> None:
    """Members can differ if some come through a proxy that ends TLS, and some go around it."""
    if not group.idle and join.tls != group.tls:
        ours, theirs = ("with", "without") if join.tls else ("without", "with")
        raise Refusal(
            f"this member has connected {ours} TLS, and the others in group {group.name!r} "
            f"{theirs}, so they could not link. Give all of them the same https:// address"
        )


def _check_room(group: Group, spare: bool) -> None:
    generation = group.generation
    placed = len(generation.participants) if generation else 0
    if placed + group.joiners.asking >= limits.MAX_MEMBERS:
        raise Refusal(f"group {group.name!r} has {limits.MAX_MEMBERS} members, which is the limit")
    if placed == group.settings.size and not (spare or _winding_down(group)):
        raise Refusal(wording.is_full(group))


def _winding_down(group: Group) -> bool:
    """Whether the live generation is closing, so that a joiner may wait for the next run."""
    return bool(group.generation and (group.generation.leavers or group.generation.finished))


def _agree_on_sizes(
    group: Group, settings: GroupSettings, join: Join
) -> tuple[int | None, int | None]:
    """Returns the group's `size` and `min_size` with this joiner in it, or raises `Refusal`."""
    needed = join.min_size or (None if join.spare else join.size)
    for setting, ours, theirs in (
        ("size", join.size, settings.size),
        ("min_size", needed, settings.min_size),
    ):
        if ours and theirs and ours != theirs:
            raise Refusal(
                f"this member has {setting}={ours}, and the others in group {group.name!r} have "
                f"{setting}={theirs}. All must give the same"
            )
    size, min_size = settings.size or join.size, settings.min_size or needed
    if size and min_size and min_size > size:
        raise Refusal(f"group {group.name!r} would have min_size={min_size} above size={size}")
    return size, min_size


def _check_rank(
    group: Group, settings: GroupSettings, member: Member, join: Join, size: int | None
) -> None:
    if join.rank is None:
        return
    if size and join.rank >= size and not join.spare:
        raise Refusal(f"rank {join.rank} is not in group {group.name!r}, whose size is {size}")
    rival = settings.claims.get(join.rank)
    if rival is None or rival is member or rival.join is None or rival.join.rank != join.rank:
        return
    placed = rival.live_participant and rival.live_participant.finished is None
    if placed or (rival.joiner and rival.joiner.state is not JoinState.SILENT):
        raise Refusal(
            f"rank {join.rank} of group {group.name!r} is claimed twice: "
            f"{wording.process(rival.join.task)} has it. Give each member a rank of its own"
        )


def _check_reach(context: Context, group: Group, settings: GroupSettings, info: MemberInfo) -> None:
    """Keeps members that offer a loopback address apart from members on other machines."""
    kernel = info.contact.machine.partition("/")[0]
    if len(settings.kernels) > (kernel in settings.kernels):
        if is_loopback(info.contact.address):
            raise Refusal(_unreachable(info))
        if settings.loopback and (group.generation or group.awaits_survivors):
            raise Refusal(
                f"the members of group {group.name!r} offer loopback addresses, which this "
                "machine cannot reach. Have them join by the coordinator's outside address, "
                "or set their `interface` or `advertise`"
            )
        if settings.loopback:
            for joiner in group.joiners:
                if is_loopback(joiner.join.task.contact.address):
                    group.last_refusal = _unreachable(joiner.join.task)
                    forming.refuse(context, group, joiner, group.last_refusal)
            settings.loopback = False
    if len(settings.kernels) < 2:  # enough to know that the group spans machines
        settings.kernels.add(kernel)
    settings.loopback |= is_loopback(info.contact.address)


def _unreachable(info: MemberInfo) -> str:
    return (
        f"{wording.process(info)} offers the loopback address {info.contact.address}, which "
        "members on other machines cannot reach. Have it join by the coordinator's outside "
        "address, or set its `interface` or `advertise`"
    )
