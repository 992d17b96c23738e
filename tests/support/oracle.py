"""transformers' own `generate()`, which every served answer is compared with."""

import functools
import random

import pytest
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def prompt_of(length, seed=0):
    return random.Random(f"{length}/{seed}").choices(range(256), k=length)


@functools.cache
def _model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@functools.cache
def _generate(name, prompt, count):
    ids = torch.tensor([prompt])
    output = _model(name).generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(prompt) :]
    return tokens.tolist(), torch.cat(output.logits).log_softmax(-1)


def generate(name, prompt, count):
    """The greedy tokens, and the log-probabilities of the whole vocabulary at each."""
    return _generate(str(name), tuple(prompt), count)


def assert_as_generate(name, prompt, response, count=8):
    """Returns the reply's "disagg" report."""
    assert response.status_code == 200, response.text
    reply = response.json()
    tokens, logprobs = generate(name, prompt, count)
    assert reply["choices"][0]["token_ids"] == tokens
    expected = logprobs[range(count), tokens].tolist()
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    return reply["disagg"]
