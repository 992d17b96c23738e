"""`kda.verify` as one Triton kernel. With TRITON_INTERPRET=1 it runs on host memory.

A program has one head of one row. It keeps that head's state in registers through the replay, the golden token and the
drafts, so the state is read once and written once, however many tokens there are.
"""

import torch
import triton
import triton.language as tl

from disagg.kda.recurrence import History, Tokens


@triton.jit
def _update(state: tl.tensor, key: tl.tensor, value: tl.tensor, decay: tl.tensor, beta: tl.tensor) -> tl.tensor:
    state = state * tl.exp(decay)[:, None]
    error = value - tl.sum(state * key[:, None], 0)
    return state + key[:, None] * (beta * error)[None, :]


@triton.jit
def _columns(
    window: tl.tensor,
    inputs: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Columns of the working window followed by the new tokens: [column, channel]."""
    old = tl.load(window + index * CHANNELS, mask=mask & (index < COLUMNS), other=0)
    new = tl.load(inputs + (index - COLUMNS) * CHANNELS, mask=mask & (index >= COLUMNS), other=0)
    return tl.where(index < COLUMNS, old, new)


@triton.jit
def _convolve(
    window: tl.tensor,
    inputs: tl.tensor,
    conv: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    COLUMNS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    weights = tl.load(conv, mask=mask, other=0).to(tl.float32)
    mixed = tl.sum(_columns(window, inputs, index, mask, COLUMNS, CHANNELS).to(tl.float32) * weights, 0)
    mixed = mixed.to(conv.dtype.element_ty).to(tl.float32)  # rounded where the model's own layer rounds
    return (mixed * tl.sigmoid(mixed)).to(inputs.dtype.element_ty).to(tl.float32)


@triton.jit
def verify_heads(
    inputs: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    conv: tl.tensor,
    pool: tl.tensor,
    kept_window: tl.tensor,
    kept_keys: tl.tensor,
    kept_values: tl.tensor,
    kept_decays: tl.tensor,
    kept_betas: tl.tensor,
    slots: tl.tensor,
    accepted: tl.tensor,
    outputs: tl.tensor,
    COUNT: tl.constexpr,  # tokens in a row
    DRAFTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,  # these three are DIM, WIDTH and COLUMNS + DRAFTS, each rounded up to a power of two
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    SECTION: tl.constexpr = HEADS * DIM
    CHANNELS: tl.constexpr = 3 * SECTION
    row, head, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, LANES)
    live, channel, count = lane < DIM, head * DIM + lane, tl.load(accepted + row)
    square = live[:, None] & live[None, :]
    committed = pool + (tl.load(slots + row) * SECTION + channel[:, None]) * DIM + lane[None, :]
    state = tl.load(committed, mask=square, other=0)
    for draft in tl.static_range(DRAFTS):
        if draft < count:
            at = (row * DRAFTS + draft) * SECTION + channel
            key, value = tl.load(kept_keys + at, live, 0), tl.load(kept_values + at, live, 0)
            beta = tl.load(kept_betas + (row * DRAFTS + draft) * HEADS + head)
            state = _update(state, key, value, tl.load(kept_decays + at, live, 0), beta)
    tl.debug_barrier()  # every thread has read the old drafts before any overwrites them

    home = kept_window + row * (COLUMNS + DRAFTS) * CHANNELS + channel[None, :]
    window, fresh = home + count * CHANNELS, inputs + row * COUNT * CHANNELS + channel[None, :]
    tap = tl.arange(0, TAPS)[:, None]
    taps, mask = conv + channel[None, :] * WIDTH + tap, (tap < WIDTH) & live[None, :]
    for token in tl.static_range(COUNT):
        index = COLUMNS + 1 - WIDTH + token + tap
        query = _convolve(window, fresh, taps, index, mask, COLUMNS, CHANNELS)
        key = _convolve(window + SECTION, fresh + SECTION, taps + SECTION * WIDTH, index, mask, COLUMNS, CHANNELS)
        third = 2 * SECTION
        value = _convolve(window + third, fresh + third, taps + third * WIDTH, index, mask, COLUMNS, CHANNELS)
        query, key = query / tl.sqrt((tl.sum(query * query) + 1e-6) * DIM), key / tl.sqrt(tl.sum(key * key) + 1e-6)
        at = (row * COUNT + token) * SECTION + channel
        decay, beta = tl.load(decays + at, live, 0), tl.load(betas + (row * COUNT + token) * HEADS + head)
        state = _update(state, key, value, decay, beta)
        tl.store(outputs + at, tl.sum(state * query[:, None], 0), live)
        if token == 0:
            tl.store(committed, state, square)
        else:
            at = (row * DRAFTS + token - 1) * SECTION + channel
            tl.store(kept_keys + at, key, live)
            tl.store(kept_values + at, value, live)
            tl.store(kept_decays + at, decay, live)
            tl.store(kept_betas + (row * DRAFTS + token - 1) * HEADS + head, beta)

    column = tl.arange(0, SPAN)[:, None]
    kept = (column < COLUMNS + COUNT - 1) & live[None, :]
    for section in tl.static_range(3):
        shifted = _columns(window + section * SECTION, fresh + section * SECTION, column + 1, kept, COLUMNS, CHANNELS)
        tl.debug_barrier()
        tl.store(home + section * SECTION + column * CHANNELS, shifted, kept)


def verify(
    tokens: Tokens,
    conv: torch.Tensor,
    pool: torch.Tensor,
    history: History,
    slots: torch.Tensor,
    accepted: torch.Tensor,
) -> torch.Tensor:
    """As `kda.verify`. The kernel trusts `slots` and `accepted`, which `ReplayCaches.begin` has checked."""
    if not all(tensor.is_contiguous() for tensor in (pool, *history)):
        raise ValueError("the state pool and the replay caches must be contiguous")
    rows, count, heads, dim = tokens.decays.shape
    drafts, span, width = history.keys.shape[1], history.window.shape[1], conv.shape[1]
    given = (t.contiguous() for t in (tokens.inputs, tokens.decays.float(), tokens.betas.float(), conv))
    outputs = pool.new_empty(rows, count, heads, dim)
    sizes = (count, drafts, span - drafts, width, heads, dim, *map(triton.next_power_of_2, (dim, width, span)))
    verify_heads[rows, heads](*given, pool, *history, slots, accepted, outputs, *sizes, num_warps=8)
    return outputs
