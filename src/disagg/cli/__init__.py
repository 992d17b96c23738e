"""The `disagg` command. It parses arguments and prints results; the other packages do the work."""

import os


def main() -> None:
    os.environ.setdefault("UCX_LOG_FILE", "stderr")  # stdout is for results
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

    from disagg.cli.commands import app

    app(prog_name="disagg")
