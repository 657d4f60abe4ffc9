import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from distributed import Client, LocalCluster

CHECKPOINT_TIMEOUT_SECONDS = 120
STEP_COUNT = 81920


def test_train_finishes_all_seeds_if_dask_worker_is_killed(cli, tmp_path):
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor() as executor,
    ):

        def kill_worker_after_checkpoints(pids):
            deadline = time.monotonic() + CHECKPOINT_TIMEOUT_SECONDS
            while len(list(tmp_path.glob("runs/*/*/checkpoint.zip"))) < 2:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            psutil.Process(min(pids)).kill()

        kill_future = executor.submit(kill_worker_after_checkpoints, client.run(os.getpid).values())
        arguments = [
            "--recipe",
            "reference",
            "--steps",
            STEP_COUNT,
            "--overwrite",
            "--scheduler",
            cluster.scheduler_address,
        ]
        status, _, errors = cli("train", "--links", 1, "--seeds", "0-2", *arguments)
        kill_future.result()
    assert status == 0, errors
    step_counts = [json.loads(path.read_text())["result"]["steps"] for path in tmp_path.glob("runs/*/*/run.json")]
    assert step_counts == [STEP_COUNT] * 3
