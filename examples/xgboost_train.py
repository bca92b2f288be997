"""XGBoost on every member's rows. Rank 0 starts XGBoost's tracker, and the group says where it is.

gangline run -n 2 examples/xgboost_train.py
"""

from urllib.parse import urlsplit

import numpy as np
import xgboost
from xgboost.tracker import RabitTracker

import gangline

with gangline.join() as group:
    tracker = None
    if group.rank == 0:
        # The address at which the other members reach this one. XGBoost would otherwise guess.
        host = urlsplit(f"//{group.task_infos()[0].address}").hostname or "127.0.0.1"
        tracker = RabitTracker(group.size, host, sortby="task", timeout=300)
        tracker.start()
    where = group.exchange(tracker.worker_args() if tracker else None)[0]

    # Each member has one stretch of the line y = x.
    x = group.rank + np.random.default_rng(group.rank).random((1000, 1))
    with xgboost.collective.CommunicatorContext(**where, dmlc_task_id=f"{group.rank:05}"):
        booster = xgboost.train({"max_depth": 6}, xgboost.DMatrix(x, x[:, 0]), 30)
    if tracker:
        tracker.wait_for(timeout=300)

    middles = np.arange(group.size)[:, None] + 0.5
    print("predictions:", *(f"{value:.1f}" for value in booster.inplace_predict(middles)))
