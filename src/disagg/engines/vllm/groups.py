"""vLLM's cache groups, read the same way in every supported version."""

from dataclasses import dataclass
from typing import Any

from disagg.contract.layout import name_group
from disagg.errors import ConfigError

# By the name of the group's manager (0.35), or of its spec (0.32). Subclasses keep other things, and are not known.
_KINDS = {
    "FullAttentionManager": "full",
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SlidingWindowManager": "window",
    "SlidingWindowSpec": "window",
    "MambaManager": "state",
    "MambaSpec": "state",
}


@dataclass(frozen=True)
class CacheGroup:
    name: str  # as the reference engine would name it
    kind: str  # full, mla, window or state
    layers: list[str]
    spec: Any  # vLLM's, of each layer
    window: int | None
    scratch_slots: int  # that follow the state's slot in the block table, for drafts

    @property
    def is_state(self) -> bool:
        return self.kind == "state"

    @property
    def block_size(self) -> int:
        """Tokens in one of vLLM's blocks, which its kernels may split."""
        return int(self.spec.block_size)


def unknown_format(what: str) -> ConfigError:
    return ConfigError(f"disagg's connector does not know this block format: {what}.")


def read_groups(kv_cache_config: Any) -> list[CacheGroup]:
    groups: list[CacheGroup] = []
    for group in kv_cache_config.kv_cache_groups:
        groups.append(_read_group(group, [earlier.name for earlier in groups]))
    return groups


def _read_group(group: Any, earlier_names: list[str]) -> CacheGroup:
    if hasattr(group, "manager_config"):  # 0.35
        specs = set(group.kv_cache_specs.values())
        policy = group.manager_config.params
        manager = group.manager_cls.__name__
    else:
        specs = {group.kv_cache_spec}
        policy = group.kv_cache_spec
        manager = type(group.kv_cache_spec).__name__
    where = f"the group of {group.layer_names[0]}"
    if manager not in _KINDS or len(specs) > 1:
        raise unknown_format(f"{where} is kept by {manager}, with {len(specs)} kinds of layer")
    if group.host_resident or not group.enable_kv_transfer or getattr(group, "prefix_replay_tokens", 0):
        raise unknown_format(f"{where} is rebuilt or kept on the host")
    spec = specs.pop()
    kind = _KINDS[manager]
    if kind == "full" and type(spec).__name__ == "MLAAttentionSpec":
        kind = "mla"
    return CacheGroup(
        name=name_group(kind, earlier_names),
        kind=kind,
        layers=list(group.layer_names),
        spec=spec,
        window=policy.sliding_window if kind == "window" else None,
        scratch_slots=policy.num_speculative_blocks if kind == "state" else 0,
    )
