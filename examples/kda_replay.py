"""Speculative decoding over KDA state that arrives in a handoff: python examples/kda_replay.py

The model is two KDA layers, whose projections are looked up by token. Every output is compared with the plain
recurrence, run over the request's tokens from the start.
"""

import torch
from torch.nn.functional import silu

from disagg import Agent, Group, Layout, Pool, Slice, TensorSpec, Ticket
from disagg.kda import PADDING_SLOT, ReplayCaches

LAYERS = 2
SLOTS = 4
HEADS = 2
DIM = 16
CHANNELS = 3 * HEADS * DIM  # q, k and v
WIDTH = 4  # of the convolution
MAX_DRAFTS = 3
VOCABULARY = 100

torch.manual_seed(0)
QKV = torch.randn(LAYERS, VOCABULARY, CHANNELS)
LOG_DECAY = -torch.rand(LAYERS, VOCABULARY, HEADS, DIM)
BETA = torch.rand(LAYERS, VOCABULARY, HEADS)
CONV_WEIGHT = torch.randn(LAYERS, CHANNELS, WIDTH)

SPECS = [
    TensorSpec("state", "float32", {"v": DIM, "k": DIM}, heads=HEADS),
    TensorSpec("conv", "float32", {"channel": CHANNELS, "column": WIDTH - 1}),
]
LAYOUT = Layout("my-model@v1", [Group("kda", range(LAYERS), SPECS, SLOTS, kind="state")])


def plain_recurrence(layer, tokens):
    """One token at a time. Returns each token's output, then the final state and conv window."""
    state = torch.zeros(HEADS, DIM, DIM)  # [head, v, k]
    window = torch.zeros(CHANNELS, WIDTH - 1)
    outputs = []
    for token in tokens:
        columns = torch.cat([window, QKV[layer, token, :, None]], dim=1)
        window = columns[:, 1:]
        q, k, v = silu((columns * CONV_WEIGHT[layer]).sum(dim=1)).view(3, HEADS, DIM, 1)
        q = q / (q.mT @ q + 1e-6).sqrt() / DIM**0.5
        k = k / (k.mT @ k + 1e-6).sqrt()
        state = state * LOG_DECAY[layer, token, :, None, :].exp()
        state = state + BETA[layer, token, :, None, None] * (v - state @ k) @ k.mT
        outputs.append((state @ q).squeeze(-1))
    return torch.stack(outputs), state, window


class Worker:
    """An engine's own memory, with a tensor for each layer, and the agent that hands it off."""

    def __init__(self):
        self.states = [torch.zeros(SLOTS, HEADS, DIM, DIM) for _ in range(LAYERS)]
        self.windows = [torch.zeros(SLOTS, CHANNELS, WIDTH - 1) for _ in range(LAYERS)]
        with_head_axis = [window.unsqueeze(1) for window in self.windows]
        self.agent = Agent(Pool(LAYOUT, {"kda": {"state": self.states, "conv": with_head_axis}}))


class Request:
    def __init__(self, name, tokens, slot):
        self.name = name
        self.tokens = tokens  # all but the last have been computed; the last is the next round's golden token
        self.slot = slot

    @property
    def position(self):
        return len(self.tokens) - 1


def prefill_and_hand_off(prefill, decode, replay, request):
    computed = request.tokens[:-1]
    for layer in range(LAYERS):
        _, state, window = plain_recurrence(layer, computed)
        prefill.states[layer][0] = state
        prefill.windows[layer][0] = window

    ticket = Ticket(request.name, cut=len(computed))
    source = Slice.of(LAYOUT, computed, {"kda": [0]}, cut=ticket.cut)
    destination = Slice.of(LAYOUT, computed, {"kda": [request.slot]}, cut=ticket.cut)
    send = prefill.agent.send(ticket, source)
    receipt = decode.agent.receive(ticket, destination, prefill.agent.address).wait()
    send.wait()
    replay.seed(request.slot, ticket.cut)
    print(f"{request.name}: seeded slot {request.slot} from a handoff of {receipt.state_bytes} bytes")


def decode_round(replay, requests, drafts, accepted):
    """Verify each request's drafts, and accept some. The batch ends in a padding row, as an engine's may."""
    batch = torch.zeros(len(requests) + 1, 1 + MAX_DRAFTS, dtype=torch.long)
    for row, request in enumerate(requests):
        batch[row, : 1 + len(drafts[row])] = torch.tensor([request.tokens[-1], *drafts[row]])

    replay.begin(
        slots=[request.slot for request in requests] + [PADDING_SLOT],
        positions=[request.position for request in requests] + [0],
        drafts=[len(tokens) for tokens in drafts] + [0],
    )
    for layer in range(LAYERS):
        outputs = replay.verify(
            layer,
            qkv=QKV[layer, batch],
            log_decay=LOG_DECAY[layer, batch],
            beta=BETA[layer, batch],
            conv_weight=CONV_WEIGHT[layer],
        )
        for row, request in enumerate(requests):
            expected, _, _ = plain_recurrence(layer, request.tokens + drafts[row])
            torch.testing.assert_close(outputs[row, : 1 + len(drafts[row])], expected[request.position :])

    # A sampler would decide this. The caches learn of it from the next round's positions.
    for row, request in enumerate(requests):
        sampled = int(torch.randint(VOCABULARY, ()))
        request.tokens += [*drafts[row][: accepted[row]], sampled]
        print(f"{request.name}: accepted {accepted[row]} of {len(drafts[row])} drafts in slot {request.slot}")


def main():
    prefill = Worker()
    decode = Worker()
    replay = ReplayCaches(decode.states, decode.windows, state_order="vk", max_requests=2, max_drafts=MAX_DRAFTS)
    with prefill.agent, decode.agent:
        first = Request("first", list(range(10, 20)), slot=3)
        second = Request("second", list(range(40, 47)), slot=1)
        prefill_and_hand_off(prefill, decode, replay, first)
        prefill_and_hand_off(prefill, decode, replay, second)
        decode_round(replay, [first, second], drafts=[[1, 2, 3], [4, 5]], accepted=[2, 0])
        decode_round(replay, [second, first], drafts=[[6, 7, 8], []], accepted=[3, 0])

        # The first request ends, and the second moves to its slot, with three accepted drafts yet to be applied.
        replay.reset(first.slot)
        replay.relocate({second.slot: first.slot})
        third = Request("third", list(range(70, 75)), slot=second.slot)
        second.slot = first.slot
        prefill_and_hand_off(prefill, decode, replay, third)
        decode_round(replay, [second, third], drafts=[[9, 10], [11]], accepted=[1, 1])

        # Bring the engine's own tensors up to date, as another handoff or a prefix cache would need.
        replay.flush(second.slot, second.position)
        for layer in range(LAYERS):
            _, state, window = plain_recurrence(layer, second.tokens[:-1])
            torch.testing.assert_close(decode.states[layer][second.slot], state)
            torch.testing.assert_close(decode.windows[layer][second.slot], window)
    print("every output, and the flushed state, equals the plain recurrence")


if __name__ == "__main__":
    main()
