"""What `disagg verify --chaos` finds. The fields' names and order are those of its JSON."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class ResourceUse:
    """What a process that was never killed held, with its descendants. Each pair is an earlier and a later figure."""

    descriptors: tuple[int, int]  # at rest, before and after the faults
    segments: tuple[int, int]  # of shared memory, likewise
    memory: tuple[int, int]  # private bytes, at the start and the end of the run's second half


@dataclass(frozen=True)
class ChaosChecks:
    no_wrong_token: bool
    no_broken_request: bool
    none_past_its_deadline: bool
    every_process_came_back: bool
    no_block_or_slot_leaked: bool
    no_descriptor_leaked: bool
    no_segment_leaked: bool
    memory_is_flat: bool


@dataclass(frozen=True)
class ChaosReport:
    seconds: float
    in_use: int  # blocks and slots, once the cluster was idle
    processes: dict[str, ResourceUse]
    model: str
    requests: int
    outcomes: dict[str, int]
    events: dict[str, int]
    errors: dict[str, int]  # the most common messages
    slowest_seconds: float
    faults: dict[str, int]
    logprob_error: float
    segments_left: int  # after every process had exited
    checks: ChaosChecks

    @property
    def passed(self) -> bool:
        return all(dataclasses.astuple(self.checks))
