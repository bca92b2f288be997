"""Runs Gangline groups in the tasks of a Spark stage.

In the driver, `run` returns each task's result, and `transform` makes a DataFrame of the rows that
the tasks yield. `join` is for a barrier task of your own.

    _driver      `run` and `transform`, which check their arguments
    _attempt     submits an attempt's stage, and turns Spark's errors into outcomes
    _watch       follows a stage from the driver, and cancels it when it cannot succeed
    _gate        how the tasks of an ordinary stage come to start together, and only once
    _output      carries the tasks' output to the driver
    _slots       how long to wait for room for the tasks
    _cluster     what differs between a classic session and Spark Connect
    _shares      which rows go to which task
    _schemas     the Arrow schemas of the rows that go in and out
    _task        what runs in each task
    _join        `join`
"""

try:
    from gangline.spark._driver import run, transform
    from gangline.spark._join import join
except ModuleNotFoundError as error:
    error.add_note(
        "gangline.spark needs the extra `gangline[spark]`, and pyspark 3.5 or later. The extra "
        "leaves pyspark to the platform; where there is none, run `pip install pyspark`."
    )
    raise

__all__ = ["join", "run", "transform"]
