"""`recurrence.verify` as one Triton kernel. With TRITON_INTERPRET=1 it runs on host memory.

A program has one head of one row. It keeps that head's state in registers through the replay, the golden token and the
drafts, so the state is read once and written once, however many tokens there are.
"""

import torch
import triton
import triton.language as tl

from disagg.kda.recurrence import History, Projections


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
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    lane = tl.arange(0, LANES)
    live = lane < DIM
    channel = head * DIM + lane
    count = tl.load(accepted + row)

    # Load the committed state, and apply the drafts that were accepted.
    square = live[:, None] & live[None, :]
    committed = pool + (tl.load(slots + row) * SECTION + channel[:, None]) * DIM + lane[None, :]
    state = tl.load(committed, mask=square, other=0)
    for draft in tl.static_range(DRAFTS):
        if draft < count:
            at = (row * DRAFTS + draft) * SECTION + channel
            key = tl.load(kept_keys + at, live, 0)
            value = tl.load(kept_values + at, live, 0)
            beta = tl.load(kept_betas + (row * DRAFTS + draft) * HEADS + head)
            state = _update(state, key, value, tl.load(kept_decays + at, live, 0), beta)
    tl.debug_barrier()  # every thread has read the old drafts before any overwrites them

    # Run the new tokens. The first is committed, and the others are kept as drafts.
    home = kept_window + row * (COLUMNS + DRAFTS) * CHANNELS + channel[None, :]
    window = home + count * CHANNELS
    fresh = inputs + row * COUNT * CHANNELS + channel[None, :]
    tap = tl.arange(0, TAPS)[:, None]
    taps = conv + channel[None, :] * WIDTH + tap
    mask = (tap < WIDTH) & live[None, :]
    for token in tl.static_range(COUNT):
        index = COLUMNS + 1 - WIDTH + token + tap
        query = _convolve(window, fresh, taps, index, mask, COLUMNS, CHANNELS)
        key = _convolve(window + SECTION, fresh + SECTION, taps + SECTION * WIDTH, index, mask, COLUMNS, CHANNELS)
        third = 2 * SECTION
        value = _convolve(window + third, fresh + third, taps + third * WIDTH, index, mask, COLUMNS, CHANNELS)
        query = query / tl.sqrt((tl.sum(query * query) + 1e-6) * DIM)
        key = key / tl.sqrt(tl.sum(key * key) + 1e-6)
        at = (row * COUNT + token) * SECTION + channel
        decay = tl.load(decays + at, live, 0)
        beta = tl.load(betas + (row * COUNT + token) * HEADS + head)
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

    # Keep the window after the golden token, followed by the drafts' inputs.
    column = tl.arange(0, SPAN)[:, None]
    kept = (column < COLUMNS + COUNT - 1) & live[None, :]
    for section in tl.static_range(3):
        shifted = _columns(window + section * SECTION, fresh + section * SECTION, column + 1, kept, COLUMNS, CHANNELS)
        tl.debug_barrier()
        tl.store(home + section * SECTION + column * CHANNELS, shifted, kept)


def verify(
    tokens: Projections,
    conv_weight: torch.Tensor,
    pool: torch.Tensor,
    history: History,
    slots: torch.Tensor,
    accepted: torch.Tensor,
) -> torch.Tensor:
    """As `recurrence.verify`. `history` must be contiguous. The kernel trusts all that `ReplayCaches` has checked."""
    if pool.is_contiguous():
        return _launch(tokens, conv_weight, pool, history, slots, accepted)
    # The kernel has no strides, so it works on a copy of these rows' state.
    gathered = pool[slots].contiguous()
    outputs = _launch(tokens, conv_weight, gathered, history, torch.arange(len(slots), device=slots.device), accepted)
    pool[slots] = gathered
    return outputs


def _launch(
    tokens: Projections,
    conv_weight: torch.Tensor,
    pool: torch.Tensor,
    history: History,
    slots: torch.Tensor,
    accepted: torch.Tensor,
) -> torch.Tensor:
    rows, count, heads, dim = tokens.decays.shape
    drafts = history.keys.shape[1]
    span = history.window.shape[1]
    width = conv_weight.shape[1]
    outputs = pool.new_empty(rows, count, heads, dim)
    verify_heads[rows, heads](
        inputs=tokens.inputs.contiguous(),
        decays=tokens.decays.float().contiguous(),
        betas=tokens.betas.float().contiguous(),
        conv=conv_weight.contiguous(),
        pool=pool,
        kept_window=history.window,
        kept_keys=history.keys,
        kept_values=history.values,
        kept_decays=history.decays,
        kept_betas=history.betas,
        slots=slots,
        accepted=accepted,
        outputs=outputs,
        COUNT=count,
        DRAFTS=drafts,
        COLUMNS=span - drafts,
        WIDTH=width,
        HEADS=heads,
        DIM=dim,
        LANES=triton.next_power_of_2(dim),
        TAPS=triton.next_power_of_2(width),
        SPAN=triton.next_power_of_2(span),
        num_warps=8,
    )
    return outputs
