"""vLLM's cache groups, read the same way in every supported version."""

from dataclasses import dataclass
from typing import Any

from disagg.contract.layout import name_group
from disagg.errors import ConfigError

# By the name of the group's manager (0.35), or of its spec (0.32). Subclasses keep other things, and are not known.
_KINDS = {
    **dict.fromkeys(("FullAttentionManager", "FullAttentionSpec", "MLAAttentionSpec"), "full"),
    **dict.fromkeys(("SlidingWindowManager", "SlidingWindowSpec"), "window"),
    **dict.fromkeys(("MambaManager", "MambaSpec"), "state"),
}


@dataclass(frozen=True)
class CacheGroup:
    name: str  # as the reference engine would name it
    layers: list[str]
    spec: Any  # vLLM's, of each layer
    block_size: int  # tokens in one of vLLM's blocks, which its kernels may split
    window: int | None
    is_state: bool
    scratch_slots: int  # that follow the state's slot in the block table, for drafts


def unknown_format(what: str) -> ConfigError:
    return ConfigError(f"disagg's connector does not know this block format: {what}.")


def read_groups(kv_cache_config: Any) -> list[CacheGroup]:
    groups: list[CacheGroup] = []
    for group in kv_cache_config.kv_cache_groups:
        if hasattr(group, "manager_config"):
            specs, policy, owner = set(group.kv_cache_specs.values()), group.manager_config.params, group.manager_cls
        else:
            specs, policy, owner = {group.kv_cache_spec}, group.kv_cache_spec, type(group.kv_cache_spec)
        where = f"the group of {group.layer_names[0]}"
        if owner.__name__ not in _KINDS or len(specs) > 1:
            raise unknown_format(f"{where} is kept by {owner.__name__}, with {len(specs)} kinds of layer")
        if group.host_resident or not group.enable_kv_transfer or getattr(group, "prefix_replay_tokens", 0):
            raise unknown_format(f"{where} is rebuilt or kept on the host")
        kind, (spec,) = _KINDS[owner.__name__], specs
        name = "mla" if kind == "full" and type(spec).__name__ == "MLAAttentionSpec" else kind
        name = name_group(name, [other.name for other in groups])
        window = policy.sliding_window if kind == "window" else None
        scratch = policy.num_speculative_blocks if kind == "state" else 0
        layers = list(group.layer_names)
        groups.append(CacheGroup(name, layers, spec, spec.block_size, window, kind == "state", scratch))
    return groups
