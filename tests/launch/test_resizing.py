import contextlib

import grpc
import pytest
from support.channels import open_channel
from support.waiting import eventually

from disagg.config.schema import Config
from disagg.launch.resizing import Resizer, workers_to_add, workers_to_remove
from disagg.v1.coordinator_pb2 import Sizes
from disagg.v1.coordinator_pb2_grpc import LauncherStub


def test_workers_that_are_not_ready_leave_first_and_their_numbers_are_used_again():
    names = {"gateway", "prefill-0", "decode-0", "decode-2", "decode-10"}
    assert workers_to_remove("decode", 2, names, names) == ["decode-10"]
    assert workers_to_remove("decode", 1, names, {"decode-10"}) == ["decode-0", "decode-2"]
    assert workers_to_add("decode", 2, names) == ["decode-1", "decode-3"]


def test_a_caller_that_hangs_up_ends_its_resize_and_the_next_is_served():
    with contextlib.closing(Resizer(Config())) as resizer, open_channel(resizer.address) as channel:
        first, seen = LauncherStub(channel).Resize.future(Sizes(decode=9)), []

        def never_ready(sizes, is_abandoned):
            first.cancel()
            eventually(is_abandoned)
            seen.append(sizes)

        eventually(lambda: resizer.serve(never_ready) or seen)
        with pytest.raises(grpc.FutureCancelledError):
            first.result()
        second = LauncherStub(channel).Resize.future(Sizes(decode=2))
        eventually(lambda: resizer.serve(lambda sizes, _: {"prefill": 1, **sizes}) or second.done())
        assert (seen, second.result()) == ([{"decode": 9}], Sizes(prefill=1, decode=2))
