"""The blocks that live receives may write, so that no two are given the same."""

from disagg.contract.layout import Layout
from disagg.errors import ContractError, Violation
from disagg.transfer.handoff_state import HandoffState


class ClaimedBlocks:
    def __init__(self, layout: Layout) -> None:
        self.by_receive: dict[HandoffState, dict[str, list[int]]] = {}  # each one's ids, by group
        self._taken: dict[str, set[int]] = {group.name: set() for group in layout.groups}

    def take(self, receive: HandoffState, ids: dict[str, list[int]]) -> None:
        for group, blocks in ids.items():
            shared = self._taken[group].intersection(blocks)
            if shared:
                field = f"the count of handoffs into {group} block {min(shared)}"
                raise ContractError(Violation.DUPLICATE_BLOCK, field, 2, 1)
        for group, blocks in ids.items():
            self._taken[group].update(blocks)
        self.by_receive[receive] = ids

    def release(self, receive: HandoffState) -> None:
        for group, blocks in self.by_receive.pop(receive).items():
            self._taken[group].difference_update(blocks)
