"""Every command's arguments, and its exit code: 0 for success, 1 for a failed check or run, 2 for bad input.

Each command imports its work only when it runs, so that `--help` answers at once.
"""

import contextlib
import enum
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from disagg.errors import ConfigError, DisaggError, SettingError

if TYPE_CHECKING:
    from disagg.config.loading import Loaded

app = typer.Typer(
    help="Disaggregated LLM serving, with every KV handoff checked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_ALONE = "One process at a time"

ConfigFile = Annotated[
    Path | None, typer.Argument(metavar="[CONFIG]", help="A YAML file. Without one, every key has its default.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Coordinator = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Overrides coordinator.address.")]
Listen = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Where to listen, overriding the config.")]
WorkerId = Annotated[str | None, typer.Option("--id", help="Its name in replies and status. By default a random one.")]
Launched = Annotated[bool, typer.Option("--launched", hidden=True)]  # by `disagg up`; see cli/process.py


@contextlib.contextmanager
def _configured(path: Path | None, /, *, launched: bool = False, **flags: tuple[str, object]) -> Iterator["Loaded"]:
    """The config with `flags` (each a key and its value) applied. Errors inside become a message and an exit code."""
    from disagg.config.loading import Loaded, load_config

    loaded = Loaded()
    try:
        loaded = Loaded.model_validate_json(sys.stdin.readline()) if launched else load_config(path)
        for flag, (key, value) in flags.items():
            if value is not None:
                loaded = loaded.override({key: value}, f"--{flag}")
        yield loaded
    except DisaggError as error:
        message = loaded.describe(error) if isinstance(error, SettingError) else str(error)
        print(message, file=sys.stdout if launched else sys.stderr)
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None


@app.command()
def up(config: ConfigFile = None) -> None:
    """Start the coordinator, both pools and the gateway, restart any that dies, and serve until Ctrl-C."""
    from disagg.cli.up import run_up

    with _configured(config) as loaded:
        run_up(loaded)


@app.command()
def verify(
    config: ConfigFile = None,
    chaos: Annotated[
        bool, typer.Option("--chaos", help="Instead, check answers and leaks while processes are killed and paused.")
    ] = False,
    requests: Annotated[int, typer.Option(min=1, help="With --chaos: at least this many requests.")] = 500,
    faults: Annotated[int, typer.Option(min=0, help="With --chaos: this many faults.")] = 10,
    seed: Annotated[int, typer.Option(help="With --chaos: of the prompts and the faults.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Start the pools, and check that prompts around every block edge come out as they do in one process."""
    from disagg.cli.chaos.run import run_chaos
    from disagg.cli.verify import run_verify

    with _configured(config) as loaded:
        passed = run_chaos(loaded, requests, faults, seed, as_json) if chaos else run_verify(loaded, as_json)
    raise typer.Exit(0 if passed else 1)


@app.command()
def status(
    config: ConfigFile = None,
    coordinator: Coordinator = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a running cluster's workers, their blocks, the paths in use and the handoffs under way."""
    from disagg.cli.status import run_status, watch_status

    with _configured(config, coordinator=("coordinator.address", coordinator)) as loaded:
        if watch:
            watch_status(loaded.config, as_json)
        elif not run_status(loaded.config, as_json):
            raise typer.Exit(1)


@app.command()
def doctor(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Report this machine's UCX, transports, devices and limits, with a remedy for whatever is in the way."""
    from disagg.cli.doctor import run_doctor

    with _configured(config) as loaded:
        healthy = run_doctor(loaded.config, as_json)
    raise typer.Exit(0 if healthy else 1)


@app.command()
def check(config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Check a config against its model and this machine, without loading weights. --json prints it resolved."""
    from disagg.cli.check import run_check

    with _configured(config) as loaded:
        run_check(loaded, as_json)


@app.command()
def explain(
    config: ConfigFile = None,
    tokens: Annotated[int, typer.Option(min=1, help="The prompt's length.")] = 100,
    cached: Annotated[int, typer.Option(min=0, help="How many of them decode's prefix cache has.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Draw a prompt's handoff, block by block and rank by rank, without loading weights."""
    with _configured(config) as loaded:
        from disagg.cli.explain import run_explain

        run_explain(loaded.config, tokens, cached, as_json)


class Shape(enum.StrEnum):
    scattered = "scattered"
    block_major = "block-major"
    small = "small"
    tiny = "tiny"
    model = "model"


class Placement(enum.StrEnum):
    random = "random"
    fresh = "fresh"
    aged = "aged"


Tokens = Annotated[int, typer.Option(min=1, help="The prompt's length, for a config's own model.")]


@app.command()
def bench(
    config: ConfigFile = None,
    shape: Annotated[
        Shape | None, typer.Option(help="What moves: by default a config's model, or else scattered.")
    ] = None,
    tokens: Tokens = 2048,
    path: Annotated[str | None, typer.Option(help="Overrides transfer.path.")] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N. By default decode's first.")] = None,
    checksum: Annotated[
        bool | None, typer.Option("--checksum/--no-checksum", help="Overrides transfer.checksum.")
    ] = None,
    map_pools: Annotated[bool | None, typer.Option("--map/--no-map", help="Overrides transfer.map_pools.")] = None,
    blocks: Annotated[
        Placement, typer.Option(help="Or from the workers' allocator, on a new or a long-used pool.")
    ] = Placement.random,
    peers: Annotated[
        bool, typer.Option("--peers", help="Also time NIXL at its best settings, ucxx and a raw socket.")
    ] = False,
    busy: Annotated[
        bool, typer.Option("--busy", help="Put both ends on one core, and also time them beside a busy Python thread.")
    ] = False,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the comparison, as PNG, SVG or PDF.")] = None,
    repeats: Annotated[
        int, typer.Option(min=1, max=10_000, help="Turns for each contender, after one to warm up.")
    ] = 15,
    as_json: AsJson = False,
) -> None:
    """Time whole handoffs between two processes, beside a memcpy of the same pieces."""
    flags = {"path": ("transfer.path", path), "device": ("decode.devices", device)}
    switches = {"checksum": ("transfer.checksum", checksum), "map": ("transfer.map_pools", map_pools)}
    with _configured(config, launched=False, **flags, **switches) as loaded:
        from disagg.cli.bench import choose_workload, run_bench

        name = shape.value if shape else "model" if config else "scattered"
        workload = choose_workload(loaded.config, name, tokens, loaded.config.decode.devices[0], blocks.value)
        exact = run_bench(loaded.config, name, workload, repeats, peers=peers, busy=busy, plot=plot, as_json=as_json)
    raise typer.Exit(0 if exact else 1)


@app.command()
def tune(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML file to tune.")],
    tokens: Tokens = 2048,
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="On the prefill machine: serve one search.")
    ] = None,
    peer: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="On the decode machine: where that one listens.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Turns for each setting.")] = 9,
    write: Annotated[bool, typer.Option("--write/--dry-run", help="Whether to change the file.")] = True,
    as_json: AsJson = False,
) -> None:
    """Find the best path, message size and depth for this model and link, and write them into the config."""
    with _configured(config) as loaded:
        from disagg.cli.bench import choose_workload
        from disagg.cli.tune import run_tune, serve_source

        if listen:
            serve_source(loaded.config, listen)
        else:
            workload = choose_workload(loaded.config, "model", tokens, loaded.config.decode.devices[0], "random")
            run_tune(loaded.config, config, workload, peer, repeats, write, as_json)


class Policy(enum.StrEnum):
    kv_aware = "kv_aware"
    least_loaded = "least_loaded"
    round_robin = "round_robin"


@app.command()
def simulate(
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="Requests in Mooncake's format, one on each line.")],
    prefill_workers: Annotated[int, typer.Option(min=1, max=16384)] = 8,
    cache_tokens: Annotated[int, typer.Option(min=1, help="In each worker.")] = 1_024_000,
    policy: Annotated[Policy, typer.Option(case_sensitive=False)] = Policy.kv_aware,
    block_size: Annotated[int, typer.Option(min=1, max=2**20, help="Tokens for each of the trace's hash_ids.")] = 512,
    tokens_per_second: Annotated[float, typer.Option(min=1, max=1e9, help="How fast a worker prefills.")] = 10_000,
    overhead_ms: Annotated[float, typer.Option(min=0, max=1e6, help="Added to each prompt's time.")] = 20,
    max_queued: Annotated[int, typer.Option(min=0, max=2**24, help="Requests that may wait in one worker.")] = 1024,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Draw the result, as PNG, SVG or PDF.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace through the router and the index, to size a prefill pool."""
    from disagg.cli.simulate import run_simulate
    from disagg.coordinator.simulation import Cluster

    costs = tokens_per_second, overhead_ms / 1e3, 1 + max_queued
    with _configured(None):
        run_simulate(trace, Cluster(prefill_workers, cache_tokens, policy.value, block_size, *costs), plot, as_json)


@app.command("bench-end", hidden=True)
def bench_end() -> None:
    from disagg.cli.bench import serve_end

    serve_end()


@app.command()
def random_model(
    architecture: Annotated[str, typer.Argument(help="A transformers model type, such as kimi_linear.")],
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
) -> None:
    """Write a tiny checkpoint with seeded random weights, for testing."""
    from disagg.engine.random_model import write_random_model

    with _configured(None):
        write_random_model(architecture, folder, seed)
    print(f"Wrote a {architecture} checkpoint with random weights to {folder}.")


@app.command("coordinator", rich_help_panel=_ALONE)
def coordinator_process(config: ConfigFile = None, address: Listen = None, launched: Launched = False) -> None:
    """Run the coordinator."""
    from disagg.cli.process import run_coordinator

    with _configured(config, launched=launched, address=("coordinator.address", address)) as loaded:
        run_coordinator(loaded.config, launched)


@app.command("prefill", rich_help_panel=_ALONE, help="Run one prefill worker.")
@app.command("decode", rich_help_panel=_ALONE, help="Run one decode worker.")
def worker_process(
    context: typer.Context,
    config: ConfigFile = None,
    coordinator: Coordinator = None,
    address: Listen = None,
    worker_id: WorkerId = None,
    launched: Launched = False,
) -> None:
    from disagg.cli.process import run_worker

    flags = {"coordinator": ("coordinator.address", coordinator), "address": (f"{context.info_name}.address", address)}
    with _configured(config, launched=launched, **flags) as loaded:
        run_worker(loaded.config, "prefill" if context.info_name == "prefill" else "decode", worker_id, launched)


@app.command("gateway", rich_help_panel=_ALONE)
def gateway_process(
    config: ConfigFile = None, coordinator: Coordinator = None, address: Listen = None, launched: Launched = False
) -> None:
    """Run the OpenAI-compatible gateway."""
    from disagg.cli.process import run_gateway

    flags = {"coordinator": ("coordinator.address", coordinator), "address": ("gateway.address", address)}
    with _configured(config, launched=launched, **flags) as loaded:
        run_gateway(loaded.config, launched)


@app.command("store", rich_help_panel=_ALONE)
def store_process(config: ConfigFile = None, address: Listen = None, launched: Launched = False) -> None:
    """Run a Mooncake store for the prefill workers: its master, and store.size of memory."""
    from disagg.cli.process import run_store

    with _configured(config, launched=launched, address=("store.address", address)) as loaded:
        run_store(loaded.config, launched)


@app.command("indexer", rich_help_panel=_ALONE)
def indexer_process(
    config: ConfigFile = None,
    address: Listen = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Overrides the port of index.address.")] = None,
    block_size: Annotated[int | None, typer.Option(help="Overrides index.block_size.")] = None,
    engines: Annotated[str | None, typer.Option(metavar="FILE", help="A watched list of engines to follow.")] = None,
    dns: Annotated[str | None, typer.Option(metavar="NAME", help="Follow an engine at each of its addresses.")] = None,
    model_name: Annotated[str | None, typer.Option(help="What queries call those engines' model.")] = None,
    dp_size: Annotated[int | None, typer.Option(help="Their data-parallel ranks, each at port + rank.")] = None,
    events_port: Annotated[int | None, typer.Option(help="Where they publish. By default 5557.")] = None,
    replay_port: Annotated[int | None, typer.Option(help="Where they replay.")] = None,
    recover_port: Annotated[int | None, typer.Option(help="Where they serve /kv_recover.")] = None,
) -> None:
    """Run a standalone index of the prefixes that vLLM, SGLang and disagg workers have cached."""
    from disagg.cli.process import run_indexer
    from disagg.config.values import host_of, join_address

    given = {"address": address, "block_size": block_size, "engines": engines, "dns": dns, "model_name": model_name}
    given |= {"dp_size": dp_size, "events_port": events_port, "replay_port": replay_port, "recover_port": recover_port}
    flags = {name.replace("_", "-"): (f"index.{name}", value) for name, value in given.items()}
    with _configured(config, launched=False, **flags) as loaded:
        if port is not None:
            moved = join_address(host_of(loaded.config.index.address), port)
            loaded = loaded.override({"index.address": moved}, "--port")
        run_indexer(loaded.config)


@app.command("rank", hidden=True)
def rank_process() -> None:
    """Run one further rank of the worker that is on standard input."""
    from disagg.worker.follower import follow

    follow()
