"""The plan of each call that goes through the coordinator."""

import operator
from typing import Any

from gangline._control import codec
from gangline._ops.communicator import Call, Communicator
from gangline_coord.protocol import limits


def barrier(lane: Communicator, name: str | None, final: bool = False) -> Call[None]:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a barrier's name must be a string, not {name!r}; timeout= is a keyword")
    signature = "barrier()" if name is None else f"barrier({name!r})"
    if name and len(name) > limits.MAX_NAME:
        raise ValueError(f"a barrier's name may have {limits.MAX_NAME} characters at most")

    def body(number: int, timeout: float) -> None:
        _meet(lane, number, timeout, signature, final=final)
        lane.barriers += 1

    return Call(body)


def exchange(lane: Communicator, value: object) -> Call[list[Any]]:
    encoded = codec.encode(value)
    if len(encoded) > limits.MAX_VALUE:
        raise ValueError(
            f"this value takes {len(encoded)} bytes, and exchange carries {limits.MAX_VALUE} at "
            "most; use all_gather for large arrays"
        )
    return Call(lambda number, timeout: _meet(lane, number, timeout, "exchange()", encoded))


def split(
    lane: Communicator, color: int | None, key: int
) -> Call[tuple[Communicator, list[str]] | None]:
    """The result is the subgroup's lane, and the host of each of its members."""
    try:
        color, key = None if color is None else operator.index(color), operator.index(key)
    except TypeError:
        raise TypeError(f"color and key must be integers, not {color!r} and {key!r}") from None
    encoded = codec.encode([color, key, lane.membership.settings.host])

    def body(number: int, timeout: float) -> tuple[Communicator, list[str]] | None:
        colors, keys, hosts = zip(*_meet(lane, number, timeout, "split()", encoded), strict=True)
        if color is None:
            return None
        seats = sorted((s for s in range(lane.size) if colors[s] == color), key=keys.__getitem__)
        return lane.child(("split", number, color), seats), [hosts[seat] for seat in seats]

    return Call(body)


def _meet(
    lane: Communicator,
    number: int,
    timeout: float,
    signature: str,
    value: bytes | None = None,
    final: bool = False,
) -> list[Any]:
    release = lane.membership.arrive(
        lane=lane.engine.id,
        call=number,
        signature=signature,
        timeout=timeout,
        value=value,
        members=lane.named_members,
        final=final,
    )
    lane.spares = release.spares
    return [] if value is None else [codec.decode(each) for each in release.values or []]
