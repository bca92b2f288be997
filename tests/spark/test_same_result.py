"""One job on each kind of Spark."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.spark.settings import make_home

pytestmark = [pytest.mark.slow, pytest.mark.timeout(240)]
OLD_SPARK = Path(sys.prefix, "spark-3.5")  # `make test-all` installs it


@cache
def on_spark_4(spark):
    from tests.spark.same_result import compute

    result = compute(spark)
    assert spark.version.startswith("4.")
    assert result["lines"] == [[0, "333 rows"], [1, "167 rows"]]
    assert [row[0] for row in result["centred"]] == list(range(500))
    assert [attempt for attempt, _ in result["weights"]] == [1, 1]
    return result


def in_a_new_process(**variables):
    command = [sys.executable, "-m", "tests.spark.same_result"]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout)


def test_spark_connect_gives_the_result_of_spark_4(spark, connect_url):
    _, module, result = in_a_new_process(SPARK_REMOTE=connect_url)
    assert module == "pyspark.sql.connect.session"
    assert result == on_spark_4(spark)


@pytest.mark.skipif(not OLD_SPARK.exists(), reason=f"Spark 3.5 is not in {OLD_SPARK}")
def test_spark_3_5_gives_the_result_of_spark_4(spark, tmp_path):
    version, _, result = in_a_new_process(
        SPARK_HOME=str(make_home(tmp_path, OLD_SPARK / "pyspark")),
        PYTHONPATH=f"{OLD_SPARK}{os.pathsep}{os.environ['PYTHONPATH']}",
    )
    assert version.startswith("3.5.")
    assert result == on_spark_4(spark)
