"""A standalone Spark cluster whose master, workers and driver each have a network namespace.

As a program, this is the driver: it runs the functions that a test sends it.
"""

import contextlib
import os
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

import cloudpickle
import psutil

from tests.spark.settings import JAVA_OPTIONS, QUICK
from tests.support import hosts

_PORT = 7077
# Spark must not notice a lost machine by itself while a test runs.
_NO_TIMEOUT = "-Dspark.worker.timeout=900"


@contextlib.contextmanager
def cluster(directory, workers):
    with hosts.network(1 + workers) as network, contextlib.ExitStack() as stack:
        yield Cluster(network, directory, stack)


def wait_until(condition):
    while not condition():
        time.sleep(0.05)


class Cluster:
    """Its logs are in `directory`. The workers start when a test asks for them."""

    def __init__(self, network, directory, stack):
        self.network, self._directory, self._stack = network, directory, stack
        master, *self.machines = network.hosts
        self._url = f"spark://{master.address}:{_PORT}"
        self._workers = {}
        self._start_daemon(master, "master.Master", "--port", str(_PORT))
        with Listener(str(directory / "driver")) as listener:
            self._start(network.hub, sys.executable, "-m", __name__, listener.address)
            self._driver = stack.enter_context(listener.accept())
        self._wait_for_log(master, "I have been elected leader")

    def start_workers(self, *machines, cores):
        """Starts those that have no worker yet, and waits until the master knows them."""
        for machine in machines:
            if machine not in self._workers:
                options = ["--cores", str(cores), "--memory", "4g"]
                options += ["--work-dir", str(self._directory / machine.name), self._url]
                self._workers[machine] = self._start_daemon(machine, "worker.Worker", *options)
        for machine in machines:
            self._wait_for_log(machine, "Successfully registered with master")

    def kill(self, machine):
        """Kills a worker, with its executors and their tasks."""
        worker = psutil.Process(self._workers[machine].pid)
        for process in [worker, *worker.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def start_application(self, conf):
        defaults = {
            "spark.master": self._url,
            "spark.driver.host": self.network.hub.address,
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.network.timeout": "900s",
            "spark.executor.memory": "512m",
            "spark.executorEnv.GANGLINE_LIVENESS": "4",
        }
        self.submit(_start_application, QUICK | defaults | conf)
        self.result()

    def submit(self, fn, *args):
        """Has the driver call `fn(session, *args)`."""
        self._driver.send_bytes(cloudpickle.dumps((fn, args)))

    def done(self):
        return self._driver.poll()

    def result(self):
        error, value = self._driver.recv()
        assert error is None, error
        return value

    def _start_daemon(self, host, name, *options):
        launcher = Path(os.environ["SPARK_HOME"], "bin/spark-class")
        main = f"org.apache.spark.deploy.{name}"
        return self._start(host, launcher, main, "--host", host.address, *options)

    def _start(self, host, *command):
        variables = {
            "SPARK_LOCAL_IP": host.address,
            "SPARK_CONF_DIR": str(self._directory),  # which has none, so each logs to its output
            "SPARK_LOCAL_DIRS": str(self._directory),
            "PYSPARK_PYTHON": sys.executable,
            "JAVA_TOOL_OPTIONS": f"{JAVA_OPTIONS} {_NO_TIMEOUT}",
        }
        with open(self._log(host), "wb") as log:
            process = subprocess.Popen(
                [*self.network.with_names(host), *command],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process

    def _log(self, host):
        return self._directory / f"{host.name}.log"

    def _wait_for_log(self, host, text):
        wait_until(lambda: text in self._log(host).read_text())


def _start_application(previous, conf):
    from pyspark.sql import SparkSession

    if previous:
        previous.stop()
    SparkSession.builder.config(map=conf).getOrCreate()


def _serve(address):
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    with Client(address) as test, contextlib.suppress(EOFError):
        SparkContext._ensure_initialized()  # or the first session's settings would stay
        while True:
            fn, args = cloudpickle.loads(test.recv_bytes())
            try:
                test.send((None, fn(SparkSession.getActiveSession(), *args)))
            except Exception:
                test.send((traceback.format_exc(), None))


if __name__ == "__main__":
    _serve(sys.argv[1])
