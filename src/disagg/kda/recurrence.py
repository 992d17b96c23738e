"""The KDA recurrence over a golden token and its drafts, in torch. kda/replay.py has the theory."""

from typing import NamedTuple

import torch
from torch.nn.functional import silu


class History(NamedTuple):
    """What it takes to apply drafts later. These shapes follow the leading axes: [layer, row], or one of the two."""

    window: torch.Tensor  # [column, channel]: the committed conv window, then the drafts' raw q, k and v
    keys: torch.Tensor  # [draft, head, dim], convolved and normalised
    values: torch.Tensor  # [draft, head, dim], convolved
    decays: torch.Tensor  # [draft, head, dim], as logarithms
    betas: torch.Tensor  # [draft, head]

    def select(self, *index: int | slice) -> "History":
        return History._make(tensor[index] for tensor in self)


class Projections(NamedTuple):
    """One layer's projections of each row's golden token and drafts."""

    inputs: torch.Tensor  # [row, token, channel]: q, k and v before the convolution
    decays: torch.Tensor  # [row, token, head, dim], as logarithms
    betas: torch.Tensor  # [row, token, head], after the sigmoid


def replay(state: torch.Tensor, history: History, accepted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply each row's `accepted` drafts to `state`, [row, head, k, v].

    Returns the new state, and the conv window that goes with it, [row, column, channel].
    """
    for draft in range(int(accepted.max())):
        applied = _update(
            state, history.keys[:, draft], history.values[:, draft], history.decays[:, draft], history.betas[:, draft]
        )
        # A row that accepted fewer may hold anything here, NaN included, so select rather than multiply.
        state = torch.where((accepted > draft)[:, None, None, None], applied, state)
    rows = torch.arange(len(accepted), device=accepted.device)
    columns = torch.arange(history.window.shape[1] - history.keys.shape[1], device=accepted.device)
    return state, history.window[rows[:, None], accepted[:, None] + columns]


def verify(
    tokens: Projections,
    conv_weight: torch.Tensor,
    pool: torch.Tensor,
    history: History,
    slots: torch.Tensor,
    accepted: torch.Tensor,
) -> torch.Tensor:
    """Every token's output, [row, token, head, v]. Only the golden one is committed to `pool`, [slot, head, k, v].

    `history` has a row for each of `slots`, and is overwritten with the new drafts. `conv_weight` is [channel, width].
    """
    _, count, heads, dim = tokens.decays.shape
    state, window = replay(pool[slots], history, accepted)
    columns = torch.cat([window, tokens.inputs], 1)
    queries, keys, values = _convolve(columns, conv_weight, count).unflatten(-1, (3, heads, dim)).unbind(2)
    queries = _normalise(queries) * dim**-0.5
    keys = _normalise(keys)
    decays = tokens.decays.float()
    betas = tokens.betas.float()

    outputs = []
    for token in range(count):
        state = _update(state, keys[:, token], values[:, token], decays[:, token], betas[:, token])
        outputs.append((state * queries[:, token, :, :, None]).sum(-2))
        if token == 0:
            pool[slots] = state

    drafts = count - 1
    history.window[:, : window.shape[1] + drafts] = columns[:, 1:]
    history.keys[:, :drafts] = keys[:, 1:]
    history.values[:, :drafts] = values[:, 1:]
    history.decays[:, :drafts] = decays[:, 1:]
    history.betas[:, :drafts] = betas[:, 1:]
    return torch.stack(outputs, 1)


def _convolve(columns: torch.Tensor, weight: torch.Tensor, count: int) -> torch.Tensor:
    """The causal convolution and SiLU at the last `count` of `columns`, [row, column, channel]."""
    width = weight.shape[1]
    needed = count + width - 1
    convolved = (columns[:, -needed:].float().unfold(1, width, 1) * weight.float()).sum(-1)
    return silu(convolved.to(weight.dtype)).to(columns.dtype).float()  # rounded where the model's own layer rounds


def _normalise(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _update(
    state: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor
) -> torch.Tensor:
    """One step of the gated delta rule."""
    state = state * decay.exp()[..., None]
    error = value - (state * key[..., None]).sum(-2)
    return state + key[..., None] * (beta[..., None] * error)[..., None, :]
