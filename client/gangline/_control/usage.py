"""Measures how busy a member's GPUs are, for the coordinator's status page."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec

from gangline_coord.protocol.messages import Usage

_INTERVAL = 5.0


async def report_usage(devices: dict[str, list[str]], send: Callable[[Usage], None]) -> None:
    """Sends a `Usage` every few seconds, for as long as there is something to measure."""
    if not devices.get("gpu") or not find_spec("pynvml"):
        return
    while True:
        await asyncio.sleep(_INTERVAL)
        busy = await asyncio.to_thread(measure, devices["gpu"])
        if not busy:
            return
        send(Usage(busy))


def measure(gpus: list[str]) -> dict[str, float]:
    """Returns the busy share of each GPU, from 0 to 1.

    A GPU that NVML cannot measure is left out. That is so for a MIG slice, and for every GPU if
    there is no driver.
    """
    import pynvml

    busy = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for gpu in gpus:
            with suppress(pynvml.NVMLError):
                if gpu.isdecimal():
                    handle = pynvml.nvmlDeviceGetHandleByIndex(int(gpu))
                else:
                    handle = pynvml.nvmlDeviceGetHandleByUUID(gpu)
                busy[gpu] = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        pynvml.nvmlShutdown()
    return busy
