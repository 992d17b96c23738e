"""The checks that stand between two slices and a commit. Each raises ContractError for the first violation.

All are stateless and linear in blocks, so the coordinator and both workers can afford to run them on every handoff.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from disagg.contract.layout import Group, Layout
from disagg.contract.manifest import needed_tokens
from disagg.contract.route import Route
from disagg.contract.slices import Slice
from disagg.errors import ContractError, Violation


class Side:
    def __init__(self, name: str, layout: Layout, piece: Slice) -> None:
        self.name, self.layout, self.piece = name, layout, piece  # the name is "source" or "destination"
        self.lists = [(f"the {name}'s {group.name} list", group) for group in layout.groups]  # as errors name them
        # Plain lists, because numpy costs more than it saves on short ones, and gives up the GIL on long ones.
        self.ids: dict[str, list[int]] = {group: blocks.tolist() for group, blocks in piece.blocks.items()}


@dataclass(frozen=True)
class Seal:
    """A sender's word, given after its last read and while its pin still held, for what one lane carried."""

    content: bytes
    seed_position: int
    manifest: bytes
    size: int
    checksum: int


def validate(route: Route, cut: int, source: Slice, destination: Slice) -> None:
    """Check a whole handoff of tokens [0, cut)."""
    check_sides(cut, Side("source", route.source, source), Side("destination", route.destination, destination))
    for group in route.destination.groups:
        if not group.is_state:
            _check_coverage(route, group, source, destination)
    _check_content(source.content, destination.content)


def check_sides(cut: int, *sides: Side) -> None:
    """Check what can be checked of a slice without the other."""
    for check in _SIDE_CHECKS:
        for side in sides:
            check(cut, side)


def check_landed(rank: int, size: int, due: int, *, sealed: bool) -> None:
    """A source rank has said its last word. It must have covered all that the receiver's own manifest gives it."""
    if size != due or not sealed:
        field, found = f"what came whole from source rank {rank}", f"{size} bytes" + ("" if sealed else " and no seal")
        raise ContractError(Violation.SHORT_TRANSFER, field, found, f"{due} bytes and a seal")


def check_seal(seal: Seal, expected: Seal) -> None:
    """Compare a sender's seal with the one that the receiver derived from its own manifest and what landed."""
    if seal.manifest != expected.manifest:
        raise manifest_mismatch(seal.manifest, expected.manifest)
    _check_content(seal.content, expected.content)
    _check_seed_position("the seed's position", seal.seed_position, expected.seed_position)
    if seal.size != expected.size:
        raise ContractError(Violation.SHORT_TRANSFER, "the number of bytes sealed", seal.size, expected.size)
    if seal.checksum != expected.checksum:
        found, wanted = f"{expected.checksum:016x}", f"{seal.checksum:016x} as sent"
        raise ContractError(Violation.CHECKSUM_MISMATCH, "the checksum of the bytes received", found, wanted)


def manifest_mismatch(source: bytes, destination: bytes) -> ContractError:
    found, wanted = f"{source.hex()} on the source", f"{destination.hex()} as on the destination"
    return ContractError(Violation.MANIFEST_MISMATCH, "the manifest's digest", found, wanted)


def _check_content(source: bytes, destination: bytes) -> None:
    if source != destination:
        found, wanted = f"{source.hex()[:16]} on the source", f"{destination.hex()[:16]} as on the destination"
        raise ContractError(Violation.CONTENT_MISMATCH, "the hash of the tokens, salt and LoRA", found, wanted)


def _check_seed_position(field: str, position: int, cut: int) -> None:
    if position != cut:
        raise ContractError(Violation.SEED_POSITION, field, position, f"{cut}, the cut")


def _check_groups(cut: int, side: Side) -> None:
    names = {group.name for group in side.layout.groups}
    absent = {group.name for group in side.layout.groups if group.is_state}  # _check_seeds names these better
    if not names - absent <= set(side.piece.blocks) <= names:
        field = f"the {side.name}'s set of groups"
        raise ContractError(Violation.GEOMETRY_MISMATCH, field, sorted(side.piece.blocks), sorted(names))


def _check_range(cut: int, side: Side) -> None:
    for field, value in (("the ticket's cut", cut), (f"the {side.name}'s cut", side.piece.cut)):
        if value < 1:
            raise ContractError(Violation.BAD_RANGE, field, value, "at least 1")
    if not 0 <= side.piece.skip <= cut:
        raise ContractError(Violation.BAD_RANGE, f"the {side.name}'s skip", side.piece.skip, f"from 0 to {cut}")


def _check_end(cut: int, side: Side) -> None:
    if side.piece.cut != cut:
        raise ContractError(Violation.END_MISMATCH, f"the {side.name}'s cut", side.piece.cut, f"{cut}, the ticket's")


def _check_seeds(cut: int, side: Side) -> None:
    for field, group in side.lists:
        if group.is_state:
            if (count := len(side.piece.blocks.get(group.name, ()))) != 1:
                violation = Violation.LIST_TOO_LONG if count else Violation.SEED_MISSING
                raise ContractError(violation, field, f"{count} slots long", "1 slot long")
            _check_seed_position(f"the {side.name}'s seed position", side.piece.seed_position, cut)


def _check_ids(cut: int, side: Side) -> None:
    for field, group in side.lists:
        if (ids := side.ids[group.name]) and not 0 <= min(ids) <= max(ids) < group.blocks:
            outside = next(block for block in ids if not 0 <= block < group.blocks)
            raise ContractError(Violation.BAD_BLOCK_ID, f"an id in {field}", outside, f"from 0 to {group.blocks - 1}")


def _check_duplicates(cut: int, side: Side) -> None:
    for field, group in side.lists:
        if len(set(ids := side.ids[group.name])) < len(ids):
            block, count = Counter(ids).most_common(1)[0]
            raise ContractError(Violation.DUPLICATE_BLOCK, f"the count of block {block} in {field}", count, 1)


def _check_lengths(cut: int, side: Side) -> None:
    for field, group in side.lists:
        if not group.is_state and (length := len(side.piece.blocks[group.name])) > group.blocks_for(cut):
            wanted = f"at most {group.blocks_for(cut)}, for a cut at {cut}"
            raise ContractError(Violation.LIST_TOO_LONG, f"the length of {field}", length, wanted)


def _check_starts(cut: int, side: Side) -> None:
    for field, group in side.lists:
        if not group.is_state:
            start, skip = side.piece.span(group).start, side.piece.skip
            if start != (expected := group.first_ordinal(cut, skip) * group.block_size):
                wanted = f"{expected}, given skip {skip}" + (f" and window {group.window}" if group.window else "")
                raise ContractError(Violation.START_MISMATCH, f"the first token of {field}", start, wanted)


def _check_write_from(cut: int, side: Side) -> None:
    token = side.piece.write_from
    for group in side.layout.groups:
        if not group.is_state:
            end = group.blocks_for(cut) * group.block_size
            if token % group.block_size or not 0 <= token <= end:
                wanted = f"a multiple of {group.block_size} from 0 to {end}"
                raise ContractError(Violation.BAD_DST_START, f"the {side.name}'s write_from", token, wanted)


def _check_coverage(route: Route, group: Group, source: Slice, destination: Slice) -> None:
    needed, held = needed_tokens(route, group, destination), source.span(route.source.group(group.name))
    if needed and needed.start not in held.overlap(destination.span(group)):
        found, wanted = (
            f"[{held.start}, {source.cut})",
            f"at least [{needed.start}, {needed.stop}), as the destination needs",
        )
        raise ContractError(Violation.COVERAGE_GAP, f"the source's token range for {group.name}", found, wanted)


_SIDE_CHECKS: tuple[Callable[[int, Side], None], ...] = (
    _check_groups,
    _check_range,
    _check_end,
    _check_seeds,
    _check_ids,
    _check_duplicates,
    _check_lengths,
    _check_starts,
    _check_write_from,
)
