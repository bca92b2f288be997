"""Shares out a machine's devices among its tasks.

A device has a kind, such as "gpu", and an address within that kind. CPU cores are one more kind. A
task asks for a whole number of devices, which it gets to itself, or for a fraction of one device,
which it shares with other tasks.
"""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from gangline.launch._job.model import LaunchError

Devices = dict[str, list[str]]  # addresses by kind, such as {"gpu": ["3", "1"]}


def check_amount(amount: float) -> None:
    if not (math.isfinite(amount) and amount >= 0 and (amount < 1 or amount == int(amount))):
        raise LaunchError(f"an amount is a whole number or a fraction below 1, not {amount:g}")


def allocate(requests: Sequence[Mapping[str, float]], available: Devices) -> list[Devices]:
    """Returns the devices for each request, or raises `LaunchError` if there are too few.

    Whole devices go out in the order of the requests. Fractions then fill one device after another,
    largest first.
    """
    granted: list[Devices] = [{} for _ in requests]
    for kind in sorted({kind for request in requests for kind in request}):
        amounts = {i: request[kind] for i, request in enumerate(requests) if request.get(kind)}
        for amount in amounts.values():
            check_amount(amount)
        slices, needed = _pack(amounts)
        addresses = available.get(kind, [])
        if needed > len(addresses):
            raise LaunchError(_shortage(kind, list(amounts.values()), needed, addresses))
        for i, chosen in slices.items():
            granted[i][kind] = addresses[chosen]
    return granted


def _pack(amounts: Mapping[int, float]) -> tuple[dict[int, slice], int]:
    """Returns the slice of the devices that each request gets, and how many are used in all."""
    slices = {}
    used = 0
    room: dict[int, Fraction] = {}  # what is left of each shared device
    for i in sorted(amounts, key=lambda i: -min(amounts[i], 1)):
        amount = Fraction(amounts[i]).limit_denominator()  # so that ten tenths make one
        if amount >= 1:
            slices[i] = slice(used, used + int(amount))
            used += int(amount)
            continue
        device = next((device for device in room if room[device] >= amount), used)
        room[device] = room.get(device, Fraction(1)) - amount
        slices[i] = slice(device, device + 1)
        used = max(used, device + 1)
    return slices, used


def _shortage(kind: str, amounts: Sequence[float], needed: int, addresses: Sequence[str]) -> str:
    tasks = "1 task needs" if len(amounts) == 1 else f"{len(amounts)} tasks need"
    each = f" ({amounts[0]:g} each)" if len(amounts) > 1 and len(set(amounts)) == 1 else ""
    listed = f" ({', '.join(addresses)})" if 0 < len(addresses) <= 8 else ""
    return (
        f"{tasks} {needed} {kind}{each}, but this machine offers {len(addresses)}{listed}; "
        "ask for fewer tasks, or less for each"
    )
