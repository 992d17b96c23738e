"""The KDA recurrence over a golden token and its drafts, in torch. kda/replay.py has the theory."""

from typing import NamedTuple

import torch
from torch.nn.functional import silu


class History(NamedTuple):
    """What it takes to apply drafts later. Each has a leading axis of replay slots, after one of layers if whole."""

    window: torch.Tensor  # [column, 3 * head * dim]: the committed conv window, then the drafts' raw q, k and v
    keys: torch.Tensor  # [draft, head, dim], convolved and normalised
    values: torch.Tensor  # [draft, head, dim], convolved
    decays: torch.Tensor  # [draft, head, dim], as logarithms
    betas: torch.Tensor  # [draft, head]

    def select(self, *index: int | slice) -> "History":
        return History(*(tensor[index] for tensor in self))


class Tokens(NamedTuple):
    """One layer's projections of each row's golden token and drafts."""

    inputs: torch.Tensor  # [row, token, 3 * head * dim]: q, k and v before the convolution
    decays: torch.Tensor  # [row, token, head, dim], as logarithms
    betas: torch.Tensor  # [row, token, head], after the sigmoid


def replay(state: torch.Tensor, history: History, accepted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Apply each row's `accepted` drafts to `state`, [row, head, k, v]. Returns that and its conv window."""
    for draft in range(int(accepted.max())):
        applied = _update(state, *(tensor[:, draft] for tensor in history[1:]))
        state = applied.where((accepted > draft)[:, None, None, None], state)  # the others' rows may hold anything
    rows = torch.arange(len(accepted), device=accepted.device)[:, None]
    columns = torch.arange(history.window.shape[1] - history.keys.shape[1], device=accepted.device)
    return state, history.window[rows, accepted[:, None] + columns]


def verify(
    tokens: Tokens,
    conv: torch.Tensor,
    pool: torch.Tensor,
    history: History,
    slots: torch.Tensor,
    accepted: torch.Tensor,
) -> torch.Tensor:
    """Every token's output, [row, token, head, v]. Only the golden one is committed to `pool`, [slot, head, k, v].

    `history` has the rows' replay slots in order. `conv` is the convolution's weight, [3 * head * dim, width].
    """
    count, width, (heads, dim) = tokens.inputs.shape[1], conv.shape[1], pool.shape[1:3]
    state, window = replay(pool[slots], history, accepted)
    columns = torch.cat([window, tokens.inputs], 1)
    convolved = (columns[:, 1 - width - count :].float().unfold(1, width, 1) * conv.float()).sum(-1)
    mixed = silu(convolved.to(conv.dtype)).to(columns.dtype).float()  # rounded where the model's own layer rounds
    queries, keys, values = mixed.unflatten(-1, (3, heads, dim)).unbind(2)
    queries, steps = _normalise(queries) * dim**-0.5, (_normalise(keys), values, tokens.decays, tokens.betas.float())

    outputs = []
    for token in range(count):
        state = _update(state, *(tensor[:, token] for tensor in steps))
        outputs.append((state * queries[:, token, :, :, None]).sum(-2))
        if token == 0:
            pool[slots] = state
    for kept, new in zip(history, (columns, *steps), strict=True):
        kept[:, : new.shape[1] - 1] = new[:, 1:]
    return torch.stack(outputs, 1)


def _normalise(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _update(
    state: torch.Tensor, key: torch.Tensor, value: torch.Tensor, decay: torch.Tensor, beta: torch.Tensor
) -> torch.Tensor:
    state = state * decay.exp()[..., None]
    error = value - (state * key[..., None]).sum(-2)
    return state + key[..., None] * (beta[..., None] * error)[..., None, :]
