"""`disagg check`."""

from disagg.cli.output import console, print_json, print_table
from disagg.config.loading import Loaded
from disagg.config.schema import ROLES
from disagg.config.values import format_size
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.vllm.command import check_installed
from disagg.errors import SettingError
from disagg.launch.ports import SECTIONS, addresses, check_ports
from disagg.net import rpc
from disagg.net.addresses import bind
from disagg.store.settings import check_store


def run_check(loaded: Loaded, as_json: bool) -> None:
    config, notices = loaded.config, console(progress=True)
    check_ports(config, SECTIONS)
    check_store(config)
    checkpoint = Checkpoint(config.model, weights=False)

    from disagg.engines.reference.model.parallel import check_devices
    from disagg.engines.reference.model.probe import plan_pair
    from disagg.transport.fabric import Fabric, check_nics

    for role in ROLES:
        pool = config.pool(role)
        if pool.engine == "vllm":
            check_installed(pool, role)
            notices.print(f"Note: vLLM sizes the {role} pool when it starts.")
        check_devices(pool, role, pool.workers)
        for name in pool.nics:
            check_nics(name, f"{role}.nics")
    may_leave_loopback = rpc.Network.of(config).may_leave_loopback  # without it, every address here is loopback
    for device, nic in {config.pool(role).placement(0) for role in ROLES}:
        Fabric(config.transfer, loopback=True, device=device, nic=nic, may_leave_loopback=may_leave_loopback).close()

    plans = plan_pair(checkpoint, config, [role for role in ROLES if config.pool(role).engine == "reference"])
    for role, plan in plans.items():
        if notice := plan.notice(role):
            notices.print(f"Note: {notice}")
    for _, address, key in addresses(config):
        try:
            bind(address, key).close()
        except SettingError as error:  # no fault of the file: its cluster may be running, or meant for another host
            notices.print(f"Note: {loaded.describe(error)}")

    if as_json:
        print_json(loaded.without_secrets())
        return
    print_table(
        ("pool", "workers", "ranks", "group", "layers", "blocks or slots", "each", "longest request"),
        (
            (
                role,
                config.pool(role).workers,
                plan.layout.ranks,
                group.name,
                len(group.layers),
                group.blocks,
                format_size(plan.layout.block_bytes(group)),
                f"{plan.max_tokens} tokens",
            )
            for role, plan in plans.items()
            for group in plan.layout.groups
        ),
    )
    print(f"\n{loaded.file or 'The default config'} is good.")
