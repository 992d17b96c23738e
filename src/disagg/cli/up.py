"""`disagg up`."""

import contextlib
import time

from disagg.cli.cluster import POLL_SECONDS, Cluster, interruptible
from disagg.cli.output import console
from disagg.config.loading import Loaded
from disagg.errors import UnavailableError


def run_up(loaded: Loaded) -> None:
    progress = console(progress=True)
    with interruptible(), contextlib.suppress(KeyboardInterrupt), Cluster(loaded, progress) as cluster:
        config = cluster.config
        print(f"Serving {config.model.name} at http://{config.gateway.address}/v1 (Ctrl-C stops it)", flush=True)
        decoders = {child.name for child in cluster.children if child.name.startswith("decode")}
        gone: set[str] = set()
        while True:
            time.sleep(POLL_SECONDS)
            for child in (child for child in cluster.exited() if child.name not in gone):
                gone.add(child.name)
                if decoders <= gone or child.name in ("coordinator", "gateway"):
                    raise UnavailableError(f"{child.failure()} Nothing can be served, so the cluster has stopped.")
                progress.print(f"{child.failure()} The others go on serving.")
