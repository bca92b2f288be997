"""A Spark session that talks to nothing outside this machine."""

import os
import sys

from pyspark.sql import SparkSession


def local_spark(master: str = "local[2]", conf: dict[str, str] | None = None) -> SparkSession:
    """Starts a session on loopback, unless this process has one already."""
    if session := SparkSession.getActiveSession():
        return session
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    os.environ["PYSPARK_PYTHON"] = sys.executable  # the tasks need Gangline too
    defaults = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    return SparkSession.builder.master(master).config(map=defaults | (conf or {})).getOrCreate()
