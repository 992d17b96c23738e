"""Turns a manifest into the region of one rank's memory that one lane reads or writes."""

import numpy as np

from disagg.contract.manifest import Manifest
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Slice
from disagg.transfer.memory import Memory, Orders
from disagg.transport.channel import Region


class Lowering:
    """Works out the runs once for a link, which leaves each handoff a few array operations over its blocks."""

    def __init__(self, memory: Memory, route: Route, lane: Lane, orders: Orders) -> None:
        self._groups = [memory.layout.group(group.name) for group in route.destination.groups]
        tables = [
            memory.runs(group, [box for box in lane.boxes if box.group == group.name], route.unit(group.name), orders)
            for group in self._groups
        ]
        self._runs = np.concatenate(tables).astype(np.uint64)
        self._counts = np.array([len(table) for table in tables])
        self._firsts = np.cumsum(self._counts) - self._counts

    def region(self, manifest: Manifest, piece: Slice) -> Region:
        """`piece` is this side's slice, and must have been validated: its ids become addresses."""
        block, offset = manifest.locate(self._groups, piece)
        units = np.column_stack([self._firsts[manifest.group], self._counts[manifest.group], block, offset])
        return Region(self._runs, units.astype(np.uint64))
