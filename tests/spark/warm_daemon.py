"""Spark's daemon, with the imports done that would cost each new Python worker seconds."""

import pandas  # noqa: F401
from pyspark import daemon

import gangline._control.remote
import gangline.elastic
import gangline.spark  # noqa: F401

if __name__ == "__main__":
    daemon.manager()
