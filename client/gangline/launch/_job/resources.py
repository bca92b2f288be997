"""Who gets which device. CPU cores are handed out like any other kind."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from gangline.launch._job.model import LaunchError

Devices = dict[str, list[str]]  # addresses by kind, such as {"gpu": ["3", "1"]}


def check_amount(amount: float) -> None:
    if not (math.isfinite(amount) and amount >= 0 and (amount < 1 or amount == int(amount))):
        raise LaunchError(f"an amount is a whole number or a fraction below 1, not {amount:g}")


def allocate(requests: Sequence[Mapping[str, float]], available: Devices) -> list[Devices]:
    """Gives every request its devices, or raises with the numbers.

    Whole devices go out in the order of the requests. Fractions then fill one device after another,
    largest first.
    """
    granted: list[Devices] = [{} for _ in requests]
    for kind in sorted({kind for request in requests for kind in request}):
        amounts = {i: request[kind] for i, request in enumerate(requests) if request.get(kind)}
        for amount in amounts.values():
            check_amount(amount)
        places, needed = _place(amounts)
        addresses = available.get(kind, [])
        if needed > len(addresses):
            raise LaunchError(_shortage(kind, list(amounts.values()), needed, addresses))
        for i, place in places.items():
            granted[i][kind] = addresses[place]
    return granted


def _place(amounts: Mapping[int, float]) -> tuple[dict[int, slice], int]:
    """Lays the amounts out on as many devices as it takes, and returns that count too."""
    places = {}
    used = 0
    room: dict[int, Fraction] = {}  # what is left of each shared device
    for i in sorted(amounts, key=lambda i: -min(amounts[i], 1)):
        amount = Fraction(amounts[i]).limit_denominator()  # so that ten tenths make one
        if amount >= 1:
            places[i] = slice(used, used + int(amount))
            used += int(amount)
            continue
        device = next((device for device in room if room[device] >= amount), used)
        room[device] = room.get(device, Fraction(1)) - amount
        places[i] = slice(device, device + 1)
        used = max(used, device + 1)
    return places, used


def _shortage(kind: str, amounts: Sequence[float], needed: int, addresses: Sequence[str]) -> str:
    tasks = "1 task needs" if len(amounts) == 1 else f"{len(amounts)} tasks need"
    each = f" ({amounts[0]:g} each)" if len(amounts) > 1 and len(set(amounts)) == 1 else ""
    listed = f" ({', '.join(addresses)})" if 0 < len(addresses) <= 8 else ""
    return (
        f"{tasks} {needed} {kind}{each}, but this machine offers {len(addresses)}{listed}; "
        "ask for fewer tasks, or less for each"
    )
