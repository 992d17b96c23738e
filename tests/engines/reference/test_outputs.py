"""An answer's text, bytes and offsets, against each kind of tokenizer's own decoding of the whole."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tokenizer_kinds import ADDED, FAST_KINDS, PYTHON_KINDS, SPECIAL, write_tokenizer

from disagg.engines.reference.api.outputs import OutputProcessor, Stops
from disagg.engines.reference.api.tokens import Logprob, Token
from disagg.engines.reference.api.vocabulary import Detokenizer

KINDS = [*FAST_KINDS, *PYTHON_KINDS]
BYTE_KINDS = ["byte_level", "llama2", "gemma", "python", "python_bytes"]
WORDS = ["the", "cat", "s", " ", "  ", "\n", ".", "é", "漢", "字", "🙂", *ADDED, *SPECIAL]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=10).map("".join)
NO_STOPS = Stops()
few = settings(max_examples=25)


def run(tokenizer, prompt, tokens, stops=NO_STOPS, *, top=(), reason="length", skip_special=True):
    answer = OutputProcessor(0, Detokenizer(tokenizer.vocabulary, prompt, skip_special=skip_special), stops)
    deltas = []
    for count, token in enumerate(tokens, 1):
        others = [Logprob(other, 0.0) for other in top]
        deltas += answer.add(Token(id=token, top=others, finish_reason=reason if count == len(tokens) else None))
        if answer.finished:
            break
    return deltas


def text_of(deltas):
    return "".join(delta.text for delta in deltas)


def bytes_of(deltas):
    return b"".join(delta.spelling.data for delta in deltas)


def encode(own, text):
    return own.encode(text, add_special_tokens=False)


def continuation(own, prompt, tokens, skip_special=True):
    before = own.decode(prompt, skip_special_tokens=skip_special)
    whole = own.decode(prompt + tokens, skip_special_tokens=skip_special)
    assert whole.startswith(before)
    return whole.removeprefix(before)


@pytest.mark.parametrize("kind", KINDS)
@few
@given(prompt=TEXTS, text=TEXTS, skip_special=st.booleans())
def test_text_and_bytes_continue_the_prompt(tokenizer_of, kind, prompt, text, skip_special):
    own, tokenizer = tokenizer_of(kind)
    prompt, tokens = encode(own, "<s>" + prompt), encode(own, text)
    expected = continuation(own, prompt, tokens, skip_special)
    deltas = run(tokenizer, prompt, tokens, skip_special=skip_special)
    assert [delta.token.id for delta in deltas] == tokens
    assert text_of(deltas) == expected
    assert bytes_of(deltas) == expected.encode()
    before = b""
    for delta in deltas:
        assert delta.offset == len(before.decode(errors="ignore"))
        before += delta.spelling.data


@pytest.mark.parametrize("kind", KINDS)
@few
@given(
    text=TEXTS, strings=st.lists(st.text("the 漢字🙂\n", min_size=1, max_size=3), max_size=3), included=st.booleans()
)
def test_text_and_bytes_end_at_the_first_stop_string(tokenizer_of, kind, text, strings, included):
    own, tokenizer = tokenizer_of(kind)
    prompt, tokens = encode(own, "the"), encode(own, text + " cat")
    expected, reason = continuation(own, prompt, tokens), "length"
    for end in range(len(expected) + 1):
        found = [stop for stop in strings if expected[:end].endswith(stop)]
        if found:
            expected = expected[:end].removesuffix("" if included else max(found, key=len))
            reason = "stop"
            break
    deltas = run(tokenizer, prompt, tokens, Stops(strings, included=included))
    assert (text_of(deltas), bytes_of(deltas)) == (expected, expected.encode())
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + [reason]
    assert max(delta.offset for delta in deltas) <= len(expected)


@pytest.mark.parametrize("kind", [*FAST_KINDS, "python", "python_bytes"])
@few
@given(data=st.data())
def test_any_tokens_give_the_text_of_their_bytes_and_alternatives_read_as_if_chosen(tokenizer_of, kind, data):
    own, tokenizer = tokenizer_of(kind)
    any_tokens = st.lists(st.integers(0, len(own) + 2), min_size=1, max_size=8)  # models have ids to spare
    prompt, tokens, top = data.draw(any_tokens), data.draw(any_tokens), data.draw(any_tokens)
    deltas = run(tokenizer, prompt, tokens, top=top)
    assert text_of(deltas) == bytes_of(deltas).decode(errors="replace") == text_of(run(tokenizer, prompt, tokens))
    assert deltas[-1].top == [run(tokenizer, prompt, [*tokens[:-1], other])[-1].spelling for other in top]
    for delta in deltas:
        if delta.spelling.data == delta.spelling.name.encode():
            assert text_of(deltas)[delta.offset :].startswith(delta.spelling.name)


@pytest.mark.parametrize("kind", BYTE_KINDS)
def test_each_part_of_a_character_has_its_own_bytes_and_name(tokenizer_of, kind):
    own, tokenizer = tokenizer_of(kind)
    deltas = run(tokenizer, encode(own, "the"), encode(own, "🙂")[-4:])
    assert [delta.spelling.data for delta in deltas] == [b"\xf0", b"\x9f", b"\x99", b"\x82"]
    assert deltas[0].spelling.name == "bytes:\\xf0"
    assert [delta.text for delta in deltas] == ["", "", "", "🙂"]


@pytest.mark.parametrize("kind", BYTE_KINDS)
def test_a_broken_character_spoils_nothing_beside_it(tokenizer_of, kind):
    own, tokenizer = tokenizer_of(kind)
    newline, half, word = encode(own, "\n")[-1:], encode(own, "🙂")[-4:-2], encode(own, "s the")[-1:]
    assert text_of(run(tokenizer, word, newline + half + word + half)) == "\n\ufffd the\ufffd"
    assert text_of(run(tokenizer, word + half, word)) == " the"


@pytest.mark.parametrize("kind", BYTE_KINDS)
def test_a_real_replacement_character_is_text_like_any_other(tokenizer_of, kind):
    own, tokenizer = tokenizer_of(kind)
    prompt = encode(own, "the \ufffd")
    tokens = encode(own, "the \ufffd the \ufffd")[len(prompt) :]
    assert bytes_of(run(tokenizer, prompt, tokens)) == " the \ufffd".encode()


@pytest.mark.parametrize("kind", ["llama2", "unigram", "wordpiece"])
def test_a_word_keeps_its_space_after_many_special_tokens(tokenizer_of, kind):
    own, tokenizer = tokenizer_of(kind)
    word, special = encode(own, "the"), encode(own, "</s>")
    deltas = run(tokenizer, word + special * 9, word + special + word)
    assert [(delta.spelling.name, delta.text) for delta in deltas] == [(" the", " the"), ("</s>", ""), (" the", " the")]


def test_an_added_token_with_an_accent_is_not_read_as_bytes(tmp_path, load_tokenizer):
    own = write_tokenizer("byte_level", tmp_path)
    own.add_tokens(["<résumé>"])
    own.save_pretrained(tmp_path)
    assert text_of(run(load_tokenizer(tmp_path), encode(own, "a"), encode(own, "<résumé>"))) == "<résumé>"


def test_the_token_at_which_an_engine_stops_is_not_text_even_if_it_is_not_special(tokenizer_of):
    own, tokenizer = tokenizer_of("byte_level")
    deltas = run(tokenizer, encode(own, "a"), encode(own, "cat<think>"), reason="stop")
    assert (text_of(deltas), bytes_of(deltas), deltas[-1].spelling.name) == ("cat", b"cat", "<think>")
