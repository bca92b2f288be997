"""Runs Gangline groups in Spark's barrier stages, whose tasks all run at the same time.

Call `run` in the driver to have the stage made for you, or `join` in a barrier task of your own.
"""

from gangline.spark._driver import run
from gangline.spark._task import join

__all__ = ["join", "run"]
