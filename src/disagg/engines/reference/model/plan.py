"""Plans a pool's cache for a model, without its weights: the layout, the sharding and the length limit."""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg.config.schema import ROLES, Config, PoolConfig, Role
from disagg.contract.layout import Group, Layout
from disagg.contract.route import Route
from disagg.engines.checkpoint import Checkpoint
from disagg.engines.reference.cache.sizing import length_limit, size_layout
from disagg.engines.reference.model.kda_layers import kda_layers
from disagg.engines.reference.model.loading import Model, refusing
from disagg.engines.reference.model.parallel import Sharding, plan_sharding
from disagg.engines.reference.model.probe import cache_groups, check_layer_types
from disagg.errors import ContractError, SettingError


@dataclass(frozen=True)
class CachePlan:
    """A pool's cache for one model."""

    layout: Layout
    context: int  # the longest sequence that the model allows
    max_tokens: int  # the longest that the pool can hold, which is no more than that
    block_size: int
    sharding: Sharding
    drafts: int
    replay_group: str | None  # the KDA state, if it is to verify drafts

    def notice(self, role: Role) -> str | None:
        if self.max_tokens == self.context:
            return None
        return f"{role}.cache_size limits a request to {self.max_tokens} tokens; the model allows {self.context}."


def plan_cache(checkpoint: Checkpoint, pool: PoolConfig, role: Role, weights: str = "") -> CachePlan:
    """It reads no weights. `weights` is what names them in the layout."""
    model = Model.without_weights(checkpoint)
    check_layer_types(model)
    with refusing(checkpoint, "has a cache type that is not supported"):
        sharding = plan_sharding(model.module, pool.tensor_parallel, role)
        groups = cache_groups(model, pool.block_size, replicated=sharding.ranks > 1 and not sharding.splits_heads)
    shape = Layout(weights, groups, {**checkpoint.settings, "dtype": checkpoint.dtype}, pool.tensor_parallel)
    layout = size_layout(shape, pool, role)
    return CachePlan(
        layout=layout,
        context=model.context,
        max_tokens=length_limit(layout, pool, model.context),
        block_size=pool.block_size,
        sharding=sharding,
        drafts=pool.drafts,
        replay_group=_replay_group(model, groups) if pool.drafts else None,
    )


def plan_pair(checkpoint: Checkpoint, config: Config, roles: Sequence[Role] = ROLES) -> dict[Role, CachePlan]:
    """Both pools' plans, without weights. Raises SettingError if no handoff between them can be planned."""
    plans = {role: plan_cache(checkpoint, config.pool(role), role) for role in roles}
    if len(plans) < len(ROLES):
        return plans
    try:
        Route(plans["prefill"].layout, plans["decode"].layout)
    except ContractError as error:  # they have one model, so only their ranks can differ
        raise SettingError("prefill.tensor_parallel", f"the pools cannot pair: {error}.") from None
    return plans


def _replay_group(model: Model, groups: list[Group]) -> str | None:
    """The state group, if there is one. To verify drafts it must be the only one, and all of KDA layers."""
    states = [group for group in groups if group.is_state]
    if not states:
        return None
    kda_indices = [layer.layer_idx for layer in kda_layers(model)]
    if len(states) > 1 or list(states[0].layers) != kda_indices:
        problem = f"{model.config.model_type} cannot speculate: its recurrent layers cannot take back a rejected draft."
        raise SettingError("decode.speculative", f"{problem} Only kimi_linear's KDA layers can. Remove this section.")
    return states[0].name
