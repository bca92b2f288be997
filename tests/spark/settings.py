"""Settings that make Spark cheaper to test."""

JAVA_OPTIONS = (
    "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -Xms128m "
    "-XX:MetaspaceSize=256m -XX:+UnlockDiagnosticVMOptions -XX:-BytecodeVerificationRemote"
)

QUICK = {
    "spark.python.daemon.module": "tests.spark.warm_daemon",
    "spark.python.task.killTimeout": "0s",
    "spark.locality.wait": "0s",
}


def make_home(home, package):
    """Makes `home` a SPARK_HOME for the pyspark in the folder `package`.

    It leaves out pyspark.zip, which each Python worker would compile, and list again for each task.
    """
    for part in ("bin", "jars"):
        (home / part).symlink_to(package / part)
    return home
