"""A small tokenizer of each kind that models use, saved as a checkpoint saves it."""

import json
import shutil
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

CORPUS = ["the cat sat on the mat.", "the cats, the hats", "café été", "漢字 漢語 漢方", "a  b   c"] * 3
SPECIAL = ["<unk>", "<s>", "</s>", "<|eot|>"]
ADDED = ["<think>"]
FAST_KINDS = ["byte_level", "llama2", "gemma", "unigram", "wordpiece", "word_suffix"]
PYTHON_KINDS = {"python": "ByteLevelPieces", "python_bytes": "BytesPieces", "python_opaque": "NumberedPieces"}


def byte_level():
    """As GPT-2's. Merges end within characters."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=285, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def _byte_fallback():
    pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁", "▁"), ("▁", "\ufffd")]
    pieces += [*"▁theacs.é\ufffd", *(left + right for left, right in merges)]
    return Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))


def llama2():
    backend = _byte_fallback()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return backend


def gemma():
    backend = _byte_fallback()
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def unigram():
    pieces = ["<unk>", "▁the", "▁cat", "at", "▁漢", *"▁theacs.é漢字"]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    return backend


def wordpiece():
    pieces = ["<unk>", "the", "cat", *"theacs.,é漢字", *(f"##{letter}" for letter in "theacsé")]
    backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def word_suffix():
    """As the first GPT's, where a token says that a space follows it."""
    pieces = ["<unk>", *"theacs.é漢", *(f"{letter}</w>" for letter in "theacs.é漢")]
    vocabulary = {piece: i for i, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>", end_of_word_suffix="</w>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.decoder = decoders.BPEDecoder()
    return backend


def write_tokenizer(kind, folder, **settings):
    """Returns transformers' tokenizer for the folder."""
    (folder / "config.json").write_text("{}")
    if kind in PYTHON_KINDS:
        shutil.copy(Path(__file__).with_name("python_tokenizers.py"), folder)
        added = {
            256 + 2 + i: {"content": name, "special": name in SPECIAL} for i, name in enumerate([*SPECIAL, *ADDED])
        }
        settings |= {
            "auto_map": {"AutoTokenizer": [f"python_tokenizers.{PYTHON_KINDS[kind]}", None]},
            "tokenizer_class": PYTHON_KINDS[kind],
            "added_tokens_decoder": added,
            "additional_special_tokens": SPECIAL[1:],
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        backend = globals()[kind]()
        backend.add_special_tokens(SPECIAL)
        backend.add_tokens(ADDED)
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **settings).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
