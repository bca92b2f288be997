"""One JVM serves every test. It holds one session at a time: a cluster, then a local one."""

import os
from pathlib import Path

import pytest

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

    home = tmp_path_factory.mktemp("spark")
    for part in ("bin", "jars", "python"):
        (home / part).symlink_to(Path(pyspark.__file__).with_name(part))
    (home / "conf").mkdir()
    (home / "conf/log4j2.properties").write_text(LOG_TO_FILE.format(home=home))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_HOME", str(home))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")  # less CPU
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
        # Before any session, whose settings would become the defaults of the next.
        pyspark.SparkContext._ensure_initialized()
        yield home


@pytest.fixture(scope="module")
def cluster(spark_home):
    """Two executor processes, each with two cores and two fake GPUs."""
    from examples.local_spark import local_spark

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
    with local_spark("local-cluster[2,2,1024]", conf) as session:
        yield session


@pytest.fixture(scope="module")
def spark(spark_home):
    """Three slots, and batches of 100 rows."""
    from examples.local_spark import local_spark

    conf = {"spark.sql.execution.arrow.maxRecordsPerBatch": "100"}
    with local_spark("local[3]", conf) as session:
        yield session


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
