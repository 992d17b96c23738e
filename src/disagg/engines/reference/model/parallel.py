"""Tensor parallelism, by the model's own plan in transformers. That shards KV heads, and replicates other caches."""

import datetime
import functools
import os
from dataclasses import dataclass
from typing import Any

import torch

from disagg.config.schema import PoolConfig, Role
from disagg.config.values import gpu_index
from disagg.errors import SettingError

_TIMEOUT = datetime.timedelta(minutes=30)  # for one collective, which includes waiting for the slowest rank to load


@dataclass(frozen=True)
class Sharding:
    ranks: int = 1
    plan: dict[str, str] | None = None
    splits_heads: bool = False  # otherwise every rank has every KV head
    copies: int = 1  # ranks that hold each KV head, when there are more ranks than heads

    def pick_heads(self, module: Any, rank: int) -> None:
        """transformers cannot give one head to several ranks. So each gathers them all, and keeps its own."""
        if self.copies == 1:
            return
        keep = functools.partial(_keep_head, self.ranks // self.copies, rank // self.copies)
        for attention in (m for m in module.modules() if hasattr(m, "k_proj") and hasattr(m, "num_key_value_groups")):
            attention.num_key_value_groups //= self.copies
            attention.k_proj.register_forward_hook(keep)
            attention.v_proj.register_forward_hook(keep)


WHOLE = Sharding()


def _keep_head(heads: int, head: int, layer: object, inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output.chunk(heads, -1)[head].contiguous()


def plan_sharding(module: Any, ranks: int, role: Role) -> Sharding:
    """Raises SettingError if `module`, which needs no weights, cannot be divided among `ranks`."""
    if ranks == 1:
        return WHOLE
    config, plan, key = module.config.get_text_config(), dict(module.tp_plan or {}), f"{role}.tensor_parallel"
    if not plan:
        raise SettingError(key, f"transformers has no tensor-parallel plan for {config.model_type}. Set it to 1.")
    split = {name.rpartition(".")[2] for name, style in plan.items() if style == "colwise"}
    heads = config.num_attention_heads if split & {"q_proj", "q_b_proj"} else ranks
    kv_heads = (getattr(config, "num_key_value_heads", None) or heads) if "k_proj" in split else ranks
    fits = [n for n in range(1, heads + 1) if not heads % n and not (kv_heads % n and n % kv_heads)]
    if ranks not in fits:
        problem = f"{ranks} ranks cannot share this model's {config.num_attention_heads} attention heads"
        problem += f" and {kv_heads} KV heads" * ("k_proj" in split)
        raise SettingError(key, f"{problem}. Choose from {', '.join(map(str, fits))}.")
    if config.vocab_size % ranks:  # older versions of transformers refuse to split it unevenly
        plan = {name: style for name, style in plan.items() if not name.endswith(("lm_head", "embed_tokens"))}
    if ranks > kv_heads:
        plan |= {name: "colwise_gather_output" for name in plan if name.endswith((".k_proj", ".v_proj"))}
    return Sharding(ranks, plan, "k_proj" in split, max(1, ranks // kv_heads))


def check_devices(pool: PoolConfig, role: Role, workers: int = 1) -> None:
    """Raise SettingError unless this machine has the devices of that many workers."""
    count, ranks, key = torch.cuda.device_count(), pool.tensor_parallel, f"{role}.devices"
    for worker in range(workers):
        devices = [pool.placement(worker * ranks + rank)[0] for rank in range(ranks)]
        for device in (d for d in devices if gpu_index(d) not in (None, *range(count))):
            built = "" if torch.version.cuda else f", as torch {torch.__version__} is built without CUDA"
            raise SettingError(key, f"there is no {device}: {count} GPUs are visible{built}.")
        if set(devices) != {"cpu"} and ("cpu" in devices or len(set(devices)) < ranks):
            raise SettingError(key, f"a worker's ranks would be on {', '.join(devices)}, but each needs its own GPU.")


def use_device(device: str) -> None:
    """For the calling thread."""
    if device != "cpu":
        torch.cuda.set_device(device)


def join_group(meeting_file: str, rank: int, ranks: int, device: str) -> None:
    """All ranks are on one machine, so they meet through a file and talk over loopback."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    os.environ["LOCAL_RANK"] = str(gpu_index(device) or 0)  # from which transformers takes the GPU
    backend = "gloo" if device == "cpu" else "nccl"
    store = torch.distributed.FileStore(meeting_file, ranks)  # type: ignore[attr-defined]
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)


def leave_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
