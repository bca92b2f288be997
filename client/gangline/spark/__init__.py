"""Gangline in Spark's barrier stages: `run` from the driver, or `join` in a task of your own."""

from gangline.spark._driver import run
from gangline.spark._task import join

__all__ = ["join", "run"]
