"""What the driver can ask of the cluster, through a classic session or through Spark Connect.

A *slot* is room on an executor for one task. Spark starts the tasks of a *barrier stage* together,
once there is a slot for every one. It starts each task of an *ordinary stage* when it can.

Every use of Spark's private API is in this module.
"""

import contextlib
import ipaddress
import logging
import re
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from pyspark.sql import DataFrame, SparkSession

_log = logging.getLogger("gangline.spark")

_ANSWER_TIMEOUT = 2.0  # seconds for a machine to answer, and then for its executor to
_POLL = 0.05


class Classic:
    """The cluster of a session that has its own SparkContext."""

    def __init__(self, session: SparkSession) -> None:
        self.session = session
        self._context = session.sparkContext
        self._conf = self._context.getConf()
        self._scala = self._context._jsc.sc()
        self.local = self._context.master.partition("[")[0] == "local"
        # Under a local master, Spark ignores this setting.
        dynamic = self._conf.get("spark.dynamicAllocation.enabled", "false").strip().lower()
        self.fixed = self.local or dynamic != "true"  # tasks that wait bring no new executors
        if self.local:
            self._refuse_devices()

    def _refuse_devices(self) -> None:
        for key, amount in self._conf.getAll():
            if re.fullmatch(r"spark\.task\.resource\..+\.amount", key) and float(amount):
                raise ValueError(
                    f"{key} is set, but the master {self._context.master} has no such devices to "
                    "give, so no task would start; unset it, or use a cluster or local-cluster "
                    "master"
                )

    def coordinator_hosts(self) -> tuple[str, str]:
        """Returns the hosts for an embedded coordinator to bind and to advertise."""
        if self.local:
            return "127.0.0.1", "127.0.0.1"
        advertised = self._conf.get("spark.driver.host")
        bound = self._conf.get("spark.driver.bindAddress", advertised)
        return bound.strip("[]"), advertised.strip("[]")

    def count_slots(self) -> int | None:
        """Counts the slots, busy or free, as the scheduler does: by cores and by devices."""
        profile = self._scala.resourceProfileManager().defaultResourceProfile()
        return int(self._scala.maxNumConcurrentTasks(profile))

    @contextlib.contextmanager
    def tagged(self, tag: str) -> Iterator[None]:
        """Tags the jobs that this thread submits in the block."""
        self._context.addJobTag(tag)
        try:
            yield
        finally:
            self._context.removeJobTag(tag)

    def cancel(self, tag: str) -> None:
        self._context.cancelJobsWithTag(tag)

    def drop_lost_executors(self) -> bool:
        """Removes the executors of machines that are gone, and returns whether there were any.

        Spark notices a machine that has lost power only after two minutes. Until then it counts
        its slots, and would give them the next attempt's tasks. An executor is removed only if it
        fails two tests, since each alone can mislead. Its port may be behind a firewall, and its
        JVM may be too busy to answer a question.
        """
        if self.local:
            return False
        try:
            addresses = self._executor_addresses()
            with ThreadPoolExecutor(64) as pool:
                accepted = dict(zip(addresses, pool.map(_accepts, addresses.values()), strict=True))
            lost = self._silent([name for name in addresses if not accepted[name]])
            for name in lost:
                _log.warning("removing executor %s: %s does not answer", name, addresses[name])
                self._remove(name)
        except Exception as error:  # a vendor's Spark may differ, and the rerun may work anyway
            _log.warning("cannot check for executors on lost machines: %s", error)
            return False
        return bool(lost)

    def _executor_addresses(self) -> dict[str, str]:
        addresses = {}
        executors = self._scala.statusStore().executorList(True).iterator()
        while executors.hasNext():
            if (executor := executors.next()).id() != "driver":
                addresses[executor.id()] = executor.hostPort()
        return addresses

    def _silent(self, executors: list[str]) -> list[str]:
        """Returns those that do not answer a question on their own connection to the driver."""

        def ask(executor: str) -> None:
            with contextlib.suppress(Exception):  # the application may stop before Spark gives up
                self._scala.getExecutorThreadDump(executor)

        asking = {
            name: threading.Thread(target=ask, args=(name,), name="gangline-probe", daemon=True)
            for name in executors
        }
        for thread in asking.values():
            thread.start()
        deadline = time.monotonic() + _ANSWER_TIMEOUT
        for thread in asking.values():
            thread.join(max(0.0, deadline - time.monotonic()))
        return [name for name, thread in asking.items() if thread.is_alive()]

    def _remove(self, executor: str) -> None:
        """Takes the two steps that Spark takes when an executor's heartbeats time out."""
        jvm = self._context._jvm
        self._scala.killAndReplaceExecutor(executor)
        reason = jvm.org.apache.spark.scheduler.ExecutorProcessLost(
            "its machine does not answer Gangline's driver", jvm.scala.Option.empty(), False
        )
        self._scala.schedulerBackend().removeExecutor(executor, reason)
        # The removal is only queued, and the slots are counted next.
        deadline = time.monotonic() + _ANSWER_TIMEOUT
        while self._scala.getExecutorIds().contains(executor) and time.monotonic() < deadline:
            time.sleep(_POLL)


class Connect:
    """The cluster behind a Spark Connect server, which tells its clients nothing of executors."""

    local = fixed = False

    def __init__(self, session: SparkSession) -> None:
        self.session = session

    def coordinator_hosts(self) -> tuple[str, str]:
        host = self.session.client.host
        if not _is_loopback(host):
            raise ValueError(
                f"the executors behind the Spark Connect server at {host} cannot reach this "
                "client; start `gangline serve` where both can reach it, and give its HOST:PORT as "
                "`address`, with its `token`"
            )
        return "127.0.0.1", "127.0.0.1"

    def count_slots(self) -> int | None:
        return None

    @contextlib.contextmanager
    def tagged(self, tag: str) -> Iterator[None]:
        self.session.addTag(tag)
        try:
            yield
        finally:
            self.session.removeTag(tag)

    def cancel(self, tag: str) -> None:
        self.session.interruptTag(tag)

    def drop_lost_executors(self) -> bool:
        return False


Cluster = Classic | Connect


def find_cluster(data: DataFrame | None) -> Cluster:
    """Returns the cluster of `data`, or without that, of the active session."""
    # Before Spark 4, a DataFrame of Spark Connect is no subclass of DataFrame.
    remote = type(data).__module__ == "pyspark.sql.connect.dataframe"
    if not (data is None or remote or isinstance(data, DataFrame)):
        raise TypeError(f"data must be a Spark DataFrame, not {type(data).__name__}")
    session = SparkSession.active() if data is None else data.sparkSession
    return Classic(session) if isinstance(session, SparkSession) else Connect(session)


def _accepts(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _ANSWER_TIMEOUT).close()
    except OSError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
