"""What the driver needs to know about the cluster: its settings, addresses and slots."""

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
_WATCH = 1.0  # and while none is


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
    """The address to bind and the one to advertise: those by which executors reach the driver."""
    if _is_local(context):
        return "127.0.0.1", "127.0.0.1"
    conf = context.getConf()
    advertised = conf.get("spark.driver.host")
    return conf.get("spark.driver.bindAddress", advertised).strip("[]"), advertised.strip("[]")


@dataclass(frozen=True)
class Slots:
    """A job's need: from `least` to `most` tasks at once.

    Spark cannot say whether more executors are coming, so a wait for them ends once the count has
    stood still for `timeout` seconds. It lasts longer where a needed one is likely to be starting.
    """

    context: SparkContext
    least: int
    most: int
    timeout: float

    def wait(self, *, rerun: bool) -> int:
        """Returns how many tasks to start."""
        slots = self._settle(self.most, rerun, threading.Event())
        if slots < self.least:
            raise ValueError(
                f"{self.least} tasks must run at once, but Spark has slots for {slots}; ask for "
                "fewer, lower min_size, add executors, or raise slot_timeout if they are starting"
            )
        return min(slots, self.most)

    @contextlib.contextmanager
    def watched(self, size: int, frozen: Callable[[], object]) -> Iterator[threading.Event]:
        """Cancels the block's Spark jobs, and sets the event, if `frozen()` or slots are lost.

        Spark itself waits for ever for a frozen task, and for the `size` slots of a barrier stage
        that it has accepted.
        """
        tag, over, cancelled = f"gangline-{uuid.uuid4()}", threading.Event(), threading.Event()

        def watch() -> None:
            while not over.wait(_WATCH):
                if (frozen() or self._settle(size, True, over) < size) and not over.is_set():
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

    def _settle(self, wanted: int, after_loss: bool, over: threading.Event) -> int:
        slots, changed = _count_slots(self.context), time.monotonic()
        while slots < wanted and not _is_local(self.context):
            expecting = slots == 0 or (after_loss and slots < self.least)
            patience = max(self.timeout, _EXECUTOR_START if expecting else 0)
            if time.monotonic() - changed >= patience or over.wait(_POLL):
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
