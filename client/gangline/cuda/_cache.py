"""What calls on a GPU reuse: pinned buffers and streams. It goes with the generation."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from gangline._control.membership import Membership
from gangline._ops.communicator import Communicator

T = TypeVar("T")

_lock = threading.Lock()
_kept: WeakKeyDictionary[Membership, dict[Hashable, Any]] = WeakKeyDictionary()


def keep(lane: Communicator, key: Hashable, make: Callable[[], T]) -> T:
    with _lock:
        things = _kept.get(lane.membership)
        if things is None:
            things = _kept[lane.membership] = {}
            lane.membership.on_close(things.clear)
        thing: T | None = things.get(key)
        if thing is None:
            thing = things[key] = make()
        return thing
