"""What the driver needs to know about the cluster: its settings, addresses and slots.

A *slot* is room on an executor for one task. A barrier stage starts only when there is a slot for
every one of its tasks.
"""

import contextlib
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from pyspark import SparkContext

_EXECUTOR_START = 60.0  # seconds allowed for a first executor, or for a lost one's replacement
_POLL = 0.1  # seconds between counts of the slots, while some are missing
_WATCH = 1.0  # seconds between checks on a stage that has been submitted


def check_settings(context: SparkContext) -> None:
    """Refuses the settings under which Spark would reject a barrier stage, or never start it."""
    conf = context.getConf()
    if _is_local(context):
        for key, amount in conf.getAll():
            if re.fullmatch(r"spark\.task\.resource\..+\.amount", key) and float(amount):
                raise ValueError(
                    f"{key} is set, but the master {context.master} has no such devices to give, "
                    "so no task would start; unset it, or use a cluster or local-cluster master"
                )
    elif conf.get("spark.dynamicAllocation.enabled", "false").strip().lower() == "true":
        raise ValueError(
            "Spark runs no barrier stage under dynamic allocation; start the application with "
            "spark.dynamicAllocation.enabled=false and a fixed number of executors"
        )


def coordinator_hosts(context: SparkContext) -> tuple[str, str]:
    """Returns the hosts for the coordinator to bind and to advertise, which are the driver's."""
    if _is_local(context):
        return "127.0.0.1", "127.0.0.1"
    conf = context.getConf()
    advertised = conf.get("spark.driver.host")
    return conf.get("spark.driver.bindAddress", advertised).strip("[]"), advertised.strip("[]")


@dataclass(frozen=True)
class Slots:
    """Waits for the slots of a job that needs from `least` to `most` tasks at once.

    Spark cannot say whether more executors are coming, so a wait ends once the number of slots has
    not changed for `timeout` seconds. The wait is longer if an executor is likely to be starting:
    when there is none yet, or when there are too few after a failure.
    """

    context: SparkContext
    least: int
    most: int
    timeout: float

    def wait(self, *, rerun: bool) -> int:
        """Returns how many tasks to start, or raises `ValueError` if there are too few slots."""
        slots = self._wait_for_slots(self.most, rerun, threading.Event())
        if slots < self.least:
            raise ValueError(
                f"{self.least} tasks must run at once, but Spark has slots for {slots}; ask for "
                "fewer, lower min_size, add executors, or raise slot_timeout if they are starting"
            )
        return min(slots, self.most)

    @contextlib.contextmanager
    def watched(self, size: int, frozen: Callable[[], object]) -> Iterator[threading.Event]:
        """Cancels the block's Spark jobs if a task freezes or the cluster falls below `size` slots.

        Spark itself would wait for ever in both cases. The event that this yields is set on
        cancelling.
        """
        tag, over, cancelled = f"gangline-{uuid.uuid4()}", threading.Event(), threading.Event()

        def watch() -> None:
            while not over.wait(_WATCH):
                if (
                    frozen() or self._wait_for_slots(size, True, over) < size
                ) and not over.is_set():
                    cancelled.set()
                    self.context.cancelJobsWithTag(tag)

        watcher = threading.Thread(target=watch, name="gangline-slots", daemon=True)
        self.context.addJobTag(tag)
        watcher.start()
        try:
            yield cancelled
        finally:
            over.set()
            watcher.join()
            self.context.removeJobTag(tag)

    def _wait_for_slots(self, wanted: int, after_loss: bool, over: threading.Event) -> int:
        slots, changed = _count_slots(self.context), time.monotonic()
        while slots < wanted and not _is_local(self.context):
            expecting = slots == 0 or (after_loss and slots < self.least)
            timeout = max(self.timeout, _EXECUTOR_START if expecting else 0)
            if time.monotonic() - changed >= timeout or over.wait(_POLL):
                break
            if (now := _count_slots(self.context)) != slots:
                slots, changed = now, time.monotonic()
        return slots


def _count_slots(context: SparkContext) -> int:
    # The scheduler's own count, which allows for cores and devices, has no public name.
    scala = context._jsc.sc()
    return int(scala.maxNumConcurrentTasks(scala.resourceProfileManager().defaultResourceProfile()))


def _is_local(context: SparkContext) -> bool:
    return bool(context.master.partition("[")[0] == "local")
