"""The `disagg` command."""

import os


def main() -> None:
    os.environ.setdefault("UCX_LOG_FILE", "stderr")  # stdout is for results
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

    from disagg.cli.commands import app

    app(prog_name="disagg")
