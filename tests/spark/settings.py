"""Settings that make Spark cheaper to test."""

JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData"

QUICK = {
    "spark.python.daemon.module": "tests.spark.warm_daemon",
    "spark.python.task.killTimeout": "0s",
    "spark.locality.wait": "0s",
}
