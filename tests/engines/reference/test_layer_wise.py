"""The runner says which layers are in the pool, and it is right when it says so."""

import pytest
from support.local import LocalCluster
from support.oracle import assert_as_generate, prompt_of

from disagg.transfer.send import Send

ARCHITECTURES = ["llama", "gemma3_text", "kimi_linear", "nemotron_h"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_layer_but_the_last_is_sent_before_the_step_ends_with_its_final_bytes(
    random_model, monkeypatch, architecture
):
    model = random_model(architecture)
    prompt = prompt_of(21)
    with LocalCluster(model) as cluster:
        engine = cluster.engines["prefill-0"]
        declared = []
        advance = Send.advance

        def note_pool(send, computed, *, layers=None, **options):
            declared.append((layers, layer_bytes(engine)))
            advance(send, computed, layers=layers, **options)

        monkeypatch.setattr(Send, "advance", note_pool)
        assert assert_as_generate(model, prompt, cluster.complete(prompt))["recomputed_tokens"] == 1
    last_chunk = declared[-sum(engine.layout.stages) :]
    *early, (_, final) = last_chunk
    assert [layers for layers, _ in last_chunk] == [*range(1, len(last_chunk)), None]
    for layers, held in early:
        assert all(held[layer] == final[layer] for layer in final if layer < layers)
        assert held[max(final)] != final[max(final)]


def layer_bytes(engine):
    held = {}
    for group in engine.layout.groups:
        pools = engine.ranks.own.storage.tensors[group.name].values()
        for index, layer in enumerate(group.layers):
            held[layer] = b"".join(pool[index].contiguous().numpy().tobytes() for pool in pools)
    return held
