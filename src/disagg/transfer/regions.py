"""Turns a manifest into the region of one rank's memory that one lane reads or writes."""

import numpy as np

from disagg.contract.manifest import Manifest
from disagg.contract.route import Lane, Route
from disagg.contract.slices import Slice
from disagg.transfer.memory import Memory, Orders
from disagg.transport.channel import Region


class RegionBuilder:
    """Works out the runs once for a link, which leaves each handoff a few array operations over its blocks."""

    def __init__(self, memory: Memory, route: Route, lane: Lane, orders: Orders) -> None:
        self._groups = [memory.layout.group(group.name) for group in route.destination.groups]
        tables = [
            memory.runs(group, [box for box in lane.boxes if box.group == group.name], route.unit(group.name), orders)
            for group in self._groups
        ]
        self._runs = np.concatenate(tables).astype(np.uint64)
        counts = [len(table) for table in tables]
        self._first_runs = np.array([[sum(counts[:index]), count] for index, count in enumerate(counts)], np.uint64)

    def region(self, manifest: Manifest, kv_slice: Slice) -> Region:
        """`kv_slice` is this side's slice, and must have been validated: its ids become addresses."""
        rows = manifest.locate(self._groups, kv_slice)
        units = np.empty((len(rows), 4), np.uint64)
        firsts = self._first_runs[0] if len(self._groups) == 1 else self._first_runs[rows[:, 0]].T
        for column, values in enumerate((*firsts, rows[:, 1], rows[:, 2])):  # numpy keeps the GIL for short columns
            units[:, column] = values
        return Region(self._runs, units)
