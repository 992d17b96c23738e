"""Hashes that say which tokens a block or a slice holds.

They are cryptographic because a client chooses the tokens, and a collision would decode from another client's blocks.
"""

import functools
import hashlib
import struct
from collections.abc import Sequence

import numpy as np

# For a larger update hashlib gives up the GIL, and getting it back from a busy thread takes 5 ms.
_UPDATE_BYTES = 2040


@functools.lru_cache(maxsize=256)
def root_hash(salt: str = "", lora: str = "") -> bytes:
    """The hash of no tokens. Chains with another salt or LoRA adapter never meet this one."""
    parts = (hashlib.sha256(part.encode(errors="surrogatepass")).digest() for part in (salt, lora))
    return hashlib.sha256(b"".join(parts)).digest()


def chain_hash(parent: bytes, tokens: Sequence[int]) -> bytes:
    """The hash of `tokens`, following those that `parent` stands for."""
    if isinstance(tokens, list):  # struct packs a list in half the time that numpy takes
        packed = struct.pack(f"<{len(tokens)}I", *tokens)
    else:
        packed = np.asarray(tokens, "<u4").tobytes()
    digest = hashlib.sha256(parent)
    for start in range(0, len(packed), _UPDATE_BYTES):
        digest.update(packed[start : start + _UPDATE_BYTES])
    return digest.digest()


def block_hashes(parent: bytes, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """One chained hash for each block of `tokens`, a partly filled last block included."""
    hashes = []
    for start in range(0, len(tokens), block_size):
        parent = chain_hash(parent, tokens[start : start + block_size])
        hashes.append(parent)
    return hashes
