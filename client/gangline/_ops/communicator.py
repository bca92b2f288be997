"""A fixed set of members that make calls together: the whole group, or a subgroup.

The engine's `Communicator` checks, queues and runs the calls. This one holds what is Python's to
know: the membership, the futures, and the state that calls through the coordinator leave.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from gangline import _libraries, _native
from gangline._control.membership import Membership
from gangline._ops import arrays
from gangline._ops.containers import digest
from gangline._ops.futures import CallFuture, Settler
from gangline_coord.protocol.messages import WORLD


class _Hooks:
    """The Python code that the engine may call. It does not refer to the Communicator, so that a
    subgroup is freed as soon as the program drops it."""

    def __init__(self, membership: Membership) -> None:
        self.convert = partial(arrays.convert, membership)
        self.explain = membership.explain
        self.request_peers = membership.request_peers
        self.as_tensor = _libraries.as_tensor
        self.bfloat16 = _libraries.bfloat16


class Communicator:
    def __init__(
        self, membership: Membership, settler: Settler, id_: int, members: Sequence[int]
    ) -> None:
        self.membership = membership
        self.id = id_
        self.members = members  # for each rank, that member's rank in the whole group
        self.rank = members.index(membership.formed.rank)
        self.size = len(members)
        self.subgroup = None if id_ == WORLD else list(members)  # as the coordinator takes it
        self.barriers = 0
        self.spares = membership.formed.spares  # at the last barrier or exchange
        self._settler = settler
        hooks = _Hooks(membership)
        self.engine = _native.Communicator(
            membership.engine, id_, members, settler.completions, hooks
        )

    @classmethod
    def world(cls, membership: Membership) -> "Communicator":
        return cls(membership, Settler(membership), WORLD, range(membership.formed.size))

    def child(self, key: object, ranks: Sequence[int]) -> "Communicator":
        """Returns a subgroup. Members that give the same `key` get the same id for it."""
        odd_id = digest((self.id, key)) >> 2 | 1  # its mailbox takes the even id after this
        members = [self.members[rank] for rank in ranks]
        child = Communicator(self.membership, self._settler, odd_id, members)
        child.spares = self.spares
        return child

    def submit(self, *call: Any) -> Future[Any]:
        """Starts a call in the background. It takes the arguments of `engine.run`."""
        self._settler.start()
        return self.engine.submit(CallFuture(self._settler), *call)
