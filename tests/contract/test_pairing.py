import dataclasses

import pytest
from support.pools import attention, layout, recurrent

from disagg import ConfigError, ContractError, Group, Layout, Slice, TensorSpec, Violation
from disagg.contract.manifest import needed_tokens
from disagg.contract.route import Route
from disagg.contract.validation import validate
from disagg.net import wire

BF16 = layout(attention(dtype="bfloat16"))


def with_format(block_format, block_size=8):
    return layout(
        Group("full", [0], [TensorSpec("page", "uint8", {"byte": 64}, block_format=block_format)], 4, block_size)
    )


def with_alignment(alignment):
    return layout(dataclasses.replace(attention(window=40), window_alignment=alignment))


@pytest.mark.parametrize(
    ("source", "destination", "field", "values"),
    [
        (BF16, layout(attention(dtype="float8_e4m3fn")), "full.k.dtype", ("bfloat16", "float8_e4m3fn")),
        (BF16, layout(attention(dtype="float16")), "full.k.dtype", ("bfloat16", "float16")),
        (BF16, dataclasses.replace(BF16, weights="other"), "weights", ("weights", "other")),
        (layout(settings={"rope": "1e4"}), layout(settings={"rope": "1e6"}), "rope", ("1e4", "1e6")),
        (layout(), layout(attention(dim=32)), "full.k.axes", ("16", "32")),
        (layout(), layout(attention(kind="mla")), "full.kind", ("attention", "mla")),
        (layout(), layout(attention(layers=range(3))), "full.layers", ("[0, 1]", "[0, 1, 2]")),
        (layout(), layout(attention(), attention("draft", [2])), "groups", ("['full']", "['draft', 'full']")),
        (with_format("packed"), with_format(""), "full.page.block_format", ("packed", "plain")),
        (with_format("packed"), with_format("packed", 16), "full.block_size", ("8", "16")),
        (layout(tensor_parallel=2), layout(tensor_parallel=3), "tensor_parallel", ("2", "3")),
        (with_alignment(16), with_alignment(32), "full.window_alignment (vLLM's block size)", ("16", "32")),
    ],
)
def test_a_pair_with_no_plan_is_refused_by_field_and_both_values(source, destination, field, values):
    with pytest.raises(ContractError) as raised:
        Route(source, destination)
    assert raised.value.field == field
    assert values[0] in raised.value.found
    assert values[1] in raised.value.expected


@pytest.mark.parametrize(("alignment", "first"), [(1, 56), (16, 48), (32, 32)])
def test_a_window_moves_from_a_multiple_of_the_destinations_alignment(alignment, first):
    source = wire.decode_layout(wire.encode_layout(with_alignment(32)))
    destination = with_alignment(alignment)
    route = Route(source, destination)
    held, wanted = (Slice.of(side, range(100), {"full": range(13)}, cut=100) for side in (source, destination))
    validate(route, 100, held, wanted)
    assert needed_tokens(route, destination.groups[0], wanted) == range(first, 100, 8)


def test_heads_that_do_not_divide_among_the_ranks_are_refused():
    with pytest.raises(ContractError, match="tensor_parallel is 2 but must be a multiple or a divisor of the 3 heads"):
        Route(layout(attention(heads=3)), layout(attention(heads=3), tensor_parallel=2))


@pytest.mark.parametrize("difference", [{"tokens": [1, 2, 4]}, {"salt": "tenant"}, {"lora": "adapter"}])
def test_slices_of_other_tokens_salt_or_lora_do_not_pair(difference):
    same = {"layout": layout(), "tokens": [1, 2, 3], "tables": {"full": [0]}, "cut": 3}
    with pytest.raises(ContractError, match="CONTENT_MISMATCH"):
        validate(Route(layout(), layout()), 3, Slice.of(**same), Slice.of(**same | difference))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TensorSpec("k", "float", {"dim": 4}), "dtype is 'float'"),
        (lambda: TensorSpec("k", "float32", {"head": 4}), "implied"),
        (lambda: TensorSpec("k", "float32", {"dim": 0}), "at least 1"),
        (lambda: attention(block_size=0), "block_size is 0"),
        (lambda: attention(layers=[1, 1]), "layers must be distinct"),
        (lambda: Layout("w", [attention(), attention()]), "group names"),
        (lambda: layout(stages=[1]), "must hold all 2"),
        (lambda: Slice.of(layout(), [1], {"ful": [0]}, cut=1), r"\['ful'\].*\['full'\]"),
        (lambda: Slice.of(layout(), [1], {"full": [0.5]}, cut=1), "integers"),
    ],
)
def test_a_malformed_declaration_says_what_is_wrong(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


def test_a_table_that_stops_short_of_the_cut_is_refused():
    with pytest.raises(ContractError, match="1 long but must be at least 2 long"):
        Slice.of(layout(), range(9), {"full": [5]}, cut=9)


def test_layouts_and_errors_survive_the_wire():
    original = layout(attention(window=9), recurrent(replicated=True), tensor_parallel=2, stages=[1, 3], replica=1)
    assert wire.decode_layout(wire.encode_layout(original)) == original
    error = wire.decode_failure(wire.encode_failure(ContractError(Violation.END_MISMATCH, "cut", 23, 16)))
    assert (error.violation, error.field, error.found, error.expected) == (Violation.END_MISMATCH, "cut", "23", "16")
