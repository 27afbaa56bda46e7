"""A local Dask cluster on protocol="ucx": a shuffle and a merge, checked against pandas."""

import time
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster

ROWS = 200_000
# Seconds. Dask's own limits are too short for a loaded machine.
PATIENCE = 300


def libraries() -> list[str]:
    lines = Path("/proc/self/maps").read_text().splitlines()
    return sorted({line.split()[-1] for line in lines if "/lib" in line})


def in_order(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sort_values("row").reset_index(drop=True)


def main() -> None:
    random = np.random.default_rng(1)
    left = pd.DataFrame({"key": random.integers(0, 5000, ROWS), "row": np.arange(ROWS)})
    right = pd.DataFrame({"key": np.arange(5000), "value": random.random(5000)})
    timeouts = {"connect": PATIENCE, "tcp": PATIENCE}
    dask.config.set({"distributed.comm.timeouts": timeouts, "distributed.scheduler.worker-ttl": None})
    start = time.monotonic()
    with (
        LocalCluster(
            protocol="ucx", host="127.0.0.1", n_workers=2, threads_per_worker=1, dashboard_address=None
        ) as cluster,
        Client(cluster, timeout=PATIENCE) as client,
    ):
        up = time.monotonic()
        parts = dd.from_pandas(left, npartitions=8)
        shuffled = parts.shuffle("key").compute()
        merged = parts.merge(dd.from_pandas(right, npartitions=4), on="key").compute()
        pd.testing.assert_frame_equal(in_order(shuffled), left)
        pd.testing.assert_frame_equal(in_order(merged), in_order(left.merge(right, on="key")))
        print(f"up in {up - start:.1f} s, computed in {time.monotonic() - up:.1f} s")
        for mapped in [libraries(), *client.run(libraries).values()]:
            print("mapped:", *mapped, flush=True)
        for nanny in list(cluster.workers.values()):
            cluster.sync(nanny.close, timeout=PATIENCE)


if __name__ == "__main__":
    main()
