"""One JVM serves every test. It holds one session at a time: a cluster, or a local one."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from tests.spark.settings import JAVA_OPTIONS, QUICK, make_home
from tests.support.gang import reserved_port

LOG_TO_FILE = """
rootLogger.level = info
rootLogger.appenderRef.file.ref = file
appender.file.type = File
appender.file.name = file
appender.file.fileName = {home}/spark.log
appender.file.layout.type = PatternLayout
appender.file.layout.pattern = %d %p %c{{1}}: %m%n%ex
"""


@pytest.fixture(scope="session")
def spark_home(tmp_path_factory):
    """Starts the JVM. Its logs, and those of its executors, are under the directory returned."""
    import pyspark

    home = make_home(tmp_path_factory.mktemp("spark"), Path(pyspark.__file__).parent)
    (home / "conf").mkdir()
    (home / "conf/log4j2.properties").write_text(LOG_TO_FILE.format(home=home))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(home))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)  # the Connect server reads it from the JVM
        patch.setenv("JAVA_TOOL_OPTIONS", JAVA_OPTIONS)
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        # Before any session, whose settings would become the defaults of the next.
        pyspark.SparkContext._ensure_initialized()
        yield home


@pytest.fixture(scope="session")
def sessions(spark_home):
    """Returns the session for a master, after stopping that of any other."""
    from examples.local_spark import local_spark

    running = {}
    with contextlib.ExitStack() as stack:

        def session(master, conf):
            if master not in running:
                stack.close()
                running.clear()
                running[master] = stack.enter_context(local_spark(master, QUICK | conf))
            return running[master]

        yield session


@pytest.fixture
def cluster(sessions, spark_home):
    """Two executor processes, each with two cores and two fake GPUs."""
    discovery = spark_home / "gpus.sh"
    discovery.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["5", "7"]}'\n""")
    discovery.chmod(0o755)
    conf = {
        "spark.worker.resource.gpu.amount": "2",
        "spark.worker.resource.gpu.discoveryScript": str(discovery),
        "spark.executor.resource.gpu.amount": "2",
        "spark.task.resource.gpu.amount": "1",
        "spark.ui.enabled": "true",
        "spark.ui.port": "0",
        "spark.eventLog.enabled": "true",
        "spark.eventLog.compress": "false",
        "spark.eventLog.dir": str(spark_home),
    }
    return sessions("local-cluster[2,2,1024]", conf)


@pytest.fixture
def spark(sessions):
    """Three slots, batches of 100 rows, Spark's own retries, and a Spark Connect server."""
    with reserved_port() as port:
        pass
    conf = {
        "spark.sql.execution.arrow.maxRecordsPerBatch": "100",
        "spark.scheduler.mode": "FAIR",
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": str(port),
    }
    return sessions("local[3,4]", conf)


@pytest.fixture
def connect_url(spark):
    return f"sc://127.0.0.1:{spark.conf.get('spark.connect.grpc.binding.port')}"


@pytest.fixture
def remote(connect_url, connect_sessions):
    """A client of the Connect server."""
    from pyspark.sql.connect.session import SparkSession

    if connect_url not in connect_sessions:
        connect_sessions[connect_url] = SparkSession(connect_url)
    return connect_sessions[connect_url]


@pytest.fixture(scope="session")
def connect_sessions(sessions):
    """The clients by URL. They are kept, since each has Python workers of its own."""
    clients = {}
    yield clients
    for client in clients.values():
        client.client.release_session()
        client.client.close()


@pytest.fixture
def configure():
    """Changes a setting of a running application, for one test."""
    changed = []

    def change(session, key, value):
        conf = session.sparkContext._jsc.sc().conf()
        conf.set(key, value)
        changed.append((conf, key))

    yield change
    for conf, key in changed:
        conf.remove(key)
