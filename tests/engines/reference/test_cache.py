import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.pools import attention, layout

from disagg import ConfigError, ContractError, Group, Slice, TensorSpec, Violation
from disagg.config.schema import PoolConfig
from disagg.engines.reference.cache.block_table import BlockTable
from disagg.engines.reference.cache.paged import PagedCache
from disagg.engines.reference.cache.pin import BlockPin
from disagg.engines.reference.cache.sizing import length_limit, size_layout
from disagg.engines.reference.cache.storage import Storage

STATE = Group("state", [2], [TensorSpec("state", "float32", {"k": 4})], 2, kind="state")
HYBRID = layout(attention(blocks=6, dtype="float32"), STATE)
TOKENS = list(range(40))


def pinned(cut=20):
    cache, table = PagedCache(HYBRID, 8, Storage(HYBRID), prefixes=False), BlockTable()
    assert cache.claim(table, 0, 24)
    return cache, table, BlockPin(cache, Slice.of(HYBRID, TOKENS, table.blocks, cut=cut), table.root, TOKENS)


def violation_of(pin):
    try:
        return pin.verify()
    except ContractError as error:
        return error.violation


def test_a_pin_holds_only_once_everything_up_to_the_cut_is_computed():
    cache, table, pin = pinned()
    assert violation_of(pin) is Violation.PIN_REVOKED
    cache.advance(table, TOKENS, 19)
    assert violation_of(pin) is Violation.PIN_REVOKED
    cache.advance(table, TOKENS, 20)
    assert violation_of(pin) is None


def test_a_pin_is_revoked_by_a_free_even_if_the_same_tokens_return_to_the_same_blocks():
    cache, table, pin = pinned()
    before = dict(table.blocks)
    cache.release(table)
    cache.claim(table, 0, 24)
    cache.advance(table, TOKENS, 20)
    assert table.blocks == before
    assert violation_of(pin) is Violation.PIN_REVOKED


def test_a_pin_notices_other_tokens():
    cache, table, pin = pinned()
    cache.advance(table, [*TOKENS[:3], 99, *TOKENS[4:]], 20)
    assert violation_of(pin) is Violation.PIN_REVOKED


def test_a_pin_notices_state_that_has_moved_past_the_cut():
    cache, table, pin = pinned(cut=16)
    cache.advance(table, TOKENS, 17)
    assert violation_of(pin) is Violation.SEED_POSITION


def test_a_claim_takes_everything_or_nothing():
    cache, tables = PagedCache(HYBRID, 8, Storage(HYBRID)), [BlockTable() for _ in range(3)]
    assert [cache.claim(table, 0, stop) for table, stop in zip(tables, (32, 24, 8), strict=True)] == [True, False, True]
    assert not cache.claim(tables[1], 0, 8), "a block is free, but no slot"
    assert [len(table.held("full")) for table in tables] == [4, 0, 1]
    cache.audit(tables)
    with pytest.raises(RuntimeError, match="leaked"):
        cache.audit(tables[1:])


@given(st.integers(6160, 2**21), st.integers(1, 100))
def test_a_pool_fits_its_size_and_holds_a_sequence_of_its_limit(size, chunk):
    pool = PoolConfig(cache_size=size, block_size=8, chunk_tokens=chunk, max_requests=2)
    sized = size_layout(layout(attention(), attention("window", [3], window=20), STATE), pool, "prefill")
    assert sum(group.blocks * sized.block_bytes(group) for group in sized.groups) <= size
    cache, table, cut = PagedCache(sized, 8, Storage(sized)), BlockTable(), length_limit(sized, pool, 300)
    assert cache.claim(table, cut, cut)
    for start in range(0, cut, chunk):
        assert cache.claim(table, start, min(cut, start + chunk))
        cache.advance(table, range(cut), min(cut, start + chunk))


def test_a_pool_too_small_for_one_block_says_how_much_it_needs():
    with pytest.raises(ConfigError, match=r"decode\.cache_size: 4 KiB is too small .* at least 4112 bytes"):
        size_layout(HYBRID, PoolConfig(cache_size="4KiB", block_size=8), "decode")
