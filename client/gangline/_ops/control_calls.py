"""The calls that go through the coordinator: barrier, exchange and split.

They take their turn in the engine's queue of collectives, so that all of a communicator's calls
have one order. Each function here checks its arguments and returns the call's *body*, which the
engine runs when that turn comes, with the call's number and timeout.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from gangline._control import codec
from gangline._ops.communicator import Communicator
from gangline_coord.protocol import limits

T = TypeVar("T")
Body: TypeAlias = Callable[[int, float], T]
Subgroup: TypeAlias = tuple[Communicator, list[str]]  # with the host of each of its members


def barrier(communicator: Communicator, name: str | None, final: bool = False) -> Body[None]:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"a barrier's name must be a string, not {name!r}; timeout= is a keyword")
    signature = "barrier()" if name is None else f"barrier({name!r})"
    if name and len(name) > limits.MAX_NAME:
        raise ValueError(f"a barrier's name may have {limits.MAX_NAME} characters at most")

    def body(number: int, timeout: float) -> None:
        _arrive(communicator, number, timeout, signature, final=final)
        communicator.barriers += 1

    return body


def exchange(communicator: Communicator, value: object) -> Body[list[Any]]:
    encoded = codec.encode(value)
    if len(encoded) > limits.MAX_VALUE:
        raise ValueError(
            f"this value takes {len(encoded)} bytes, and exchange carries {limits.MAX_VALUE} at "
            "most; use all_gather for large arrays"
        )
    return lambda number, timeout: _arrive(communicator, number, timeout, "exchange()", encoded)


def split(communicator: Communicator, color: int | None, key: int) -> Body[Subgroup | None]:
    try:
        color, key = None if color is None else operator.index(color), operator.index(key)
    except TypeError:
        raise TypeError(f"color and key must be integers, not {color!r} and {key!r}") from None
    encoded = codec.encode([color, key, communicator.membership.settings.host])

    def body(number: int, timeout: float) -> Subgroup | None:
        answers = _arrive(communicator, number, timeout, "split()", encoded)
        if color is None:
            return None
        colors, keys, hosts = zip(*answers, strict=True)
        ranks = sorted((r for r, each in enumerate(colors) if each == color), key=keys.__getitem__)
        return communicator.child(("split", number, color), ranks), [hosts[r] for r in ranks]

    return body


def _arrive(
    communicator: Communicator,
    number: int,
    timeout: float,
    signature: str,
    value: bytes | None = None,
    final: bool = False,
) -> list[Any]:
    """Waits until the coordinator has heard from every member, and returns their values."""
    release = communicator.membership.arrive(
        lane=communicator.id,
        call=number,
        signature=signature,
        timeout=timeout,
        value=value,
        members=communicator.subgroup,
        final=final,
    )
    communicator.spares = release.spares
    return [] if value is None else [codec.decode(each) for each in release.values or []]
