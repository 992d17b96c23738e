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
    """The source's or the destination's slice, with the layout that it is checked against."""

    def __init__(self, name: str, layout: Layout, kv_slice: Slice) -> None:
        self.name = name  # "source" or "destination"
        self.layout = layout
        self.kv_slice = kv_slice
        # Plain lists, because numpy costs more than it saves on short ones, and gives up the GIL on long ones.
        self.ids: dict[str, list[int]] = {group: blocks.tolist() for group, blocks in kv_slice.blocks.items()}

    def list_name(self, group: Group) -> str:
        """What errors call this side's blocks of `group`."""
        return f"the {self.name}'s {group.name} list"


@dataclass(frozen=True)
class Seal:
    """What one lane carried, as its sender states it after the last read and while its pin still holds."""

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
    """A source rank has ended. It must have sent the `due` bytes of the receiver's own manifest, and a seal."""
    if size != due or not sealed:
        field = f"what came whole from source rank {rank}"
        found = f"{size} bytes" if sealed else f"{size} bytes and no seal"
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
        found = f"{expected.checksum:016x}"
        wanted = f"{seal.checksum:016x} as sent"
        raise ContractError(Violation.CHECKSUM_MISMATCH, "the checksum of the bytes received", found, wanted)


def manifest_mismatch(source: bytes, destination: bytes) -> ContractError:
    found = f"{source.hex()} on the source"
    wanted = f"{destination.hex()} as on the destination"
    return ContractError(Violation.MANIFEST_MISMATCH, "the manifest's digest", found, wanted)


def _check_content(source: bytes, destination: bytes) -> None:
    if source != destination:
        found = f"{source.hex()[:16]} on the source"
        wanted = f"{destination.hex()[:16]} as on the destination"
        raise ContractError(Violation.CONTENT_MISMATCH, "the hash of the tokens, salt and LoRA", found, wanted)


def _check_seed_position(field: str, position: int, cut: int) -> None:
    if position != cut:
        raise ContractError(Violation.SEED_POSITION, field, position, f"{cut}, the cut")


def _check_groups(cut: int, side: Side) -> None:
    names = {group.name for group in side.layout.groups}
    # A state group that is missing is left to _check_seeds, which has a better error for it.
    paged = {group.name for group in side.layout.groups if not group.is_state}
    if not paged <= set(side.kv_slice.blocks) <= names:
        field = f"the {side.name}'s set of groups"
        raise ContractError(Violation.GEOMETRY_MISMATCH, field, sorted(side.kv_slice.blocks), sorted(names))


def _check_range(cut: int, side: Side) -> None:
    for field, value in (("the ticket's cut", cut), (f"the {side.name}'s cut", side.kv_slice.cut)):
        if value < 1:
            raise ContractError(Violation.BAD_RANGE, field, value, "at least 1")
    if not 0 <= side.kv_slice.skip <= cut:
        raise ContractError(Violation.BAD_RANGE, f"the {side.name}'s skip", side.kv_slice.skip, f"from 0 to {cut}")


def _check_end(cut: int, side: Side) -> None:
    if side.kv_slice.cut != cut:
        raise ContractError(Violation.END_MISMATCH, f"the {side.name}'s cut", side.kv_slice.cut, f"{cut}, the ticket's")


def _check_seeds(cut: int, side: Side) -> None:
    for group in side.layout.groups:
        if not group.is_state:
            continue
        count = len(side.ids.get(group.name, ()))
        if count != 1:
            violation = Violation.LIST_TOO_LONG if count else Violation.SEED_MISSING
            raise ContractError(violation, side.list_name(group), f"{count} slots long", "1 slot long")
        _check_seed_position(f"the {side.name}'s seed position", side.kv_slice.seed_position, cut)


def _check_ids(cut: int, side: Side) -> None:
    for group in side.layout.groups:
        ids = side.ids[group.name]
        if ids and (min(ids) < 0 or max(ids) >= group.blocks):
            outside = next(block for block in ids if not 0 <= block < group.blocks)
            field = f"an id in {side.list_name(group)}"
            raise ContractError(Violation.BAD_BLOCK_ID, field, outside, f"from 0 to {group.blocks - 1}")


def _check_duplicates(cut: int, side: Side) -> None:
    for group in side.layout.groups:
        ids = side.ids[group.name]
        if len(set(ids)) < len(ids):
            block, count = Counter(ids).most_common(1)[0]
            field = f"the count of block {block} in {side.list_name(group)}"
            raise ContractError(Violation.DUPLICATE_BLOCK, field, count, 1)


def _check_lengths(cut: int, side: Side) -> None:
    for group in side.layout.groups:
        if group.is_state:
            continue
        length = len(side.ids[group.name])
        most = group.blocks_for(cut)
        if length > most:
            field = f"the length of {side.list_name(group)}"
            raise ContractError(Violation.LIST_TOO_LONG, field, length, f"at most {most}, for a cut at {cut}")


def _check_starts(cut: int, side: Side) -> None:
    skip = side.kv_slice.skip
    for group in side.layout.groups:
        if group.is_state:
            continue
        start = side.kv_slice.span(group).start
        expected = group.first_ordinal(cut, skip) * group.block_size
        if start != expected:
            wanted = f"{expected}, given skip {skip}"
            if group.window:
                wanted += f" and window {group.window}"
            raise ContractError(Violation.START_MISMATCH, f"the first token of {side.list_name(group)}", start, wanted)


def _check_write_from(cut: int, side: Side) -> None:
    token = side.kv_slice.write_from
    for group in side.layout.groups:
        if group.is_state:
            continue
        end = group.blocks_for(cut) * group.block_size
        if token % group.block_size or not 0 <= token <= end:
            wanted = f"a multiple of {group.block_size} from 0 to {end}"
            raise ContractError(Violation.BAD_DST_START, f"the {side.name}'s write_from", token, wanted)


def _check_coverage(route: Route, group: Group, source: Slice, destination: Slice) -> None:
    needed = needed_tokens(route, group, destination)
    held = source.span(route.source.group(group.name))
    if needed and needed.start not in held.overlap(destination.span(group)):
        found = f"[{held.start}, {source.cut})"
        wanted = f"at least [{needed.start}, {needed.stop}), as the destination needs"
        raise ContractError(Violation.COVERAGE_GAP, f"the source's token range for {group.name}", found, wanted)


# In the order of docs/contract.md. Each may rely on those before it.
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
