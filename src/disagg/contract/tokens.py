"""Hashes that say which tokens a block or a slice holds.

They are cryptographic because a client chooses the tokens, and a collision would decode from another client's blocks.
"""

import hashlib
from collections.abc import Sequence

import numpy as np


def root_hash(salt: str = "", lora: str = "") -> bytes:
    """The hash of no tokens. Chains with another salt or LoRA adapter never meet this one."""
    parts = (hashlib.sha256(part.encode(errors="surrogatepass")).digest() for part in (salt, lora))
    return hashlib.sha256(b"".join(parts)).digest()


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The hash of `tokens`, following those that `parent` stands for."""
    return hashlib.sha256(parent + np.asarray(tokens, "<u4").tobytes()).digest()


def block_hashes(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """One chained hash for each block of `tokens`, a partly filled last block included."""
    hashes = []
    for start in range(0, len(tokens), block_size):
        parent = chain_hash(parent, tokens[start : start + block_size])
        hashes.append(parent)
    return hashes
