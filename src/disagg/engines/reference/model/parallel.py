"""Tensor parallelism, by the model's own plan in transformers. That shards KV heads, and replicates other caches."""

import datetime
import os
from dataclasses import dataclass
from typing import Any

import torch

from disagg.config.schema import Role
from disagg.config.values import gpu_index
from disagg.errors import SettingError

_TIMEOUT = datetime.timedelta(minutes=30)  # for one collective, which includes waiting for the slowest rank to load


@dataclass(frozen=True)
class Sharding:
    """How a model is divided among a worker's ranks."""

    ranks: int = 1
    plan: dict[str, str] | None = None  # transformers' `tp_plan`
    splits_heads: bool = False  # otherwise every rank has every KV head
    copies: int = 1  # ranks that hold each KV head, when there are more ranks than heads

    def pick_heads(self, module: Any, rank: int) -> None:
        """transformers cannot give one head to several ranks. So each gathers them all, and keeps its own."""
        if self.copies == 1:
            return
        kv_heads = self.ranks // self.copies
        own_head = rank // self.copies

        def keep_own_head(_layer: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
            return output.chunk(kv_heads, -1)[own_head].contiguous()

        for layer in module.modules():
            if hasattr(layer, "k_proj") and hasattr(layer, "num_key_value_groups"):
                layer.num_key_value_groups //= self.copies
                layer.k_proj.register_forward_hook(keep_own_head)
                layer.v_proj.register_forward_hook(keep_own_head)


WHOLE = Sharding()


def plan_sharding(module: Any, ranks: int, role: Role) -> Sharding:
    """Raises SettingError if `module`, which needs no weights, cannot be divided among `ranks`."""
    if ranks == 1:
        return WHOLE
    key = f"{role}.tensor_parallel"
    config = module.config.get_text_config()
    plan = dict(module.tp_plan or {})
    if not plan:
        raise SettingError(key, f"transformers has no tensor-parallel plan for {config.model_type}. Set it to 1.")

    split = {name.rpartition(".")[2] for name, style in plan.items() if style == "colwise"}
    splits_kv_heads = "k_proj" in split
    # Heads that the plan does not split put no limit on the ranks, so they count as one for each.
    heads = config.num_attention_heads if split & {"q_proj", "q_b_proj"} else ranks
    kv_heads = ranks
    if splits_kv_heads:
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
    choices = [count for count in range(1, heads + 1) if _can_share(count, heads, kv_heads)]
    if ranks not in choices:
        problem = f"{ranks} ranks cannot share this model's {config.num_attention_heads} attention heads"
        if splits_kv_heads:
            problem += f" and {kv_heads} KV heads"
        raise SettingError(key, f"{problem}. Choose from {', '.join(map(str, choices))}.")

    if config.vocab_size % ranks:  # transformers 5.19, the newest that vLLM 0.32 allows, cannot split it unevenly
        plan = {name: style for name, style in plan.items() if not name.endswith(("lm_head", "embed_tokens"))}
    if ranks > kv_heads:
        plan |= {name: "colwise_gather_output" for name in plan if name.endswith((".k_proj", ".v_proj"))}
    return Sharding(ranks, plan, splits_heads=splits_kv_heads, copies=max(1, ranks // kv_heads))


def _can_share(ranks: int, heads: int, kv_heads: int) -> bool:
    """Attention heads must divide evenly. KV heads may instead be repeated evenly."""
    return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)


def join_group(rendezvous_file: str, rank: int, ranks: int, device: str) -> None:
    """All ranks are on one machine, so they meet through a file and talk over loopback."""
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    os.environ["LOCAL_RANK"] = str(gpu_index(device) or 0)  # from which transformers takes the GPU
    backend = "gloo" if device == "cpu" else "nccl"
    store = torch.distributed.FileStore(rendezvous_file, ranks)  # type: ignore[attr-defined]
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=_TIMEOUT)


def leave_group() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
