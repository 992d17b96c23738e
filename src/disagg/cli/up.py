"""`disagg up`."""

import contextlib
import time

from disagg.cli.cluster import POLL_SECONDS, Cluster, interruptible
from disagg.cli.output import console
from disagg.config.loading import Loaded


def run_up(loaded: Loaded) -> None:
    progress = console(progress=True)
    with interruptible(), contextlib.suppress(KeyboardInterrupt), Cluster(loaded, progress) as cluster:
        config = cluster.config
        print(f"Serving {config.model.name} at http://{config.gateway.address}/v1 (Ctrl-C stops it)", flush=True)
        while True:
            time.sleep(POLL_SECONDS)
            cluster.supervise()
