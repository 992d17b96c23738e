"""Hashes that say which tokens a block or a slice holds.

They are cryptographic because a client chooses the tokens, and a collision would decode from another client's blocks.
"""

import functools
import hashlib
import struct
from collections.abc import Sequence

import numpy as np

_HELD_BYTES = 2040  # for more, hashlib gives up the GIL, and getting it back from a busy thread takes 5 ms


@functools.lru_cache(maxsize=256)
def root_hash(salt: str = "", lora: str = "") -> bytes:
    """The hash of no tokens. Chains with another salt or LoRA adapter never meet this one."""
    parts = (hashlib.sha256(part.encode(errors="surrogatepass")).digest() for part in (salt, lora))
    return hashlib.sha256(b"".join(parts)).digest()


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The hash of `tokens`, following those that `parent` stands for."""
    is_list = isinstance(tokens, list)  # which struct packs in half the time
    packed = struct.pack(f"<{len(tokens)}I", *tokens) if is_list else np.asarray(tokens, "<u4").tobytes()
    digest = hashlib.sha256(parent)
    for start in range(0, len(packed), _HELD_BYTES):
        digest.update(packed[start : start + _HELD_BYTES])
    return digest.digest()


def block_hashes(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """One chained hash for each block of `tokens`, a partly filled last block included."""
    hashes = []
    for start in range(0, len(tokens), block_size):
        parent = chain_hash(parent, tokens[start : start + block_size])
        hashes.append(parent)
    return hashes
