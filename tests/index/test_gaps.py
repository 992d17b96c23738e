"""Lost batches, restarts and discovery, over real sockets."""

import contextlib
import json
import socket
import threading
import time

import msgspec
import pytest
import zmq
from support.engines import B, Indexer, blocks, dumped, free_ports, removed, stored
from support.waiting import eventually

from disagg.config.schema import IndexConfig
from disagg.index import sockets

NOTHING = {"TooNew": {"requested_start": 0, "requested_end": None, "newest_available": 0}}


def only_for_gaps(answer):
    """An indexer also asks when it connects, and then names no end."""
    return lambda query: answer(query) if "end" in query else NOTHING


def lose_a_batch(indexer, engine):
    engine.publish(stored([1]), stored([9]))
    eventually(lambda: indexer.hit(9))
    engine.publish(stored([2], parent=1), removed(9), lost=True)
    engine.publish(stored([3], parent=2))


def test_the_defaults_are_the_documented_ones():
    config = IndexConfig()
    assert (config.recovery_timeout, config.connect_timeout, config.downloads, config.tries, config.retry_wait) == (
        120,
        5,
        8,
        3,
        2,
    )


@pytest.mark.parametrize("frames", ["old", "new"])
def test_a_dropped_batch_is_replayed(frames):
    with Indexer() as indexer:
        lose_a_batch(indexer, indexer.follow(replay=frames))
        eventually(lambda: indexer.hit(1, 2, 3) == 3)
        assert (indexer.hit(9), indexer.settled()) == (0, {1: "active"})


@pytest.mark.parametrize("noise", [None, [b"junk"], [b"", b"garbage!", b"junk"]], ids=str)
def test_a_warm_rank_is_active_only_once_its_blocks_are_known(noise):
    go_on, answer = threading.Event(), {"TreeDump": {"events": [dumped([1, 2])], "last_event_id": 4}}
    with Indexer() as indexer:
        engine = indexer.follow(recover=lambda _: go_on.wait() and answer)
        eventually(lambda: engine.asked)
        if noise:
            engine.send(*noise)
            eventually(lambda: indexer.count("malformed"))
        assert (indexer.statuses(), indexer.hit(1, 2)) == ({1: "recovering"}, 0)
        go_on.set()
        assert (indexer.settled(), indexer.hit(1, 2)) == ({1: "active"}, 2)


def test_events_from_kv_recover_may_run_ahead_of_the_live_batch():
    removal = {"event": {"data": {"removed": {"block_hashes": [9, 3]}}}}
    answer = {"Events": {"events": [dumped([2], 1), dumped([3], 2), removal], "last_event_id": 3}}
    with Indexer() as indexer:
        lose_a_batch(indexer, engine := indexer.follow(recover=only_for_gaps(lambda _: answer)))
        engine.publish(removed(9, 3))
        indexer.settle(engine)
        assert (indexer.hit(1, 2, 3), indexer.hit(9), indexer.count("repeated")) == (2, 0, 2)
        assert {"start": "1", "end": "2"} in engine.asked


@pytest.mark.parametrize("has_dump", [True, False])
def test_an_overrun_replay_buffer_means_a_dump_or_else_a_degraded_rank(has_dump):
    recover = only_for_gaps(lambda _: {"TreeDump": {"events": [dumped([1, 2])], "last_event_id": 1}})
    with Indexer() as indexer:
        engine = indexer.follow(replay="new", recover=recover if has_dump else None)
        engine.publish(stored([1]), stored([9]))
        eventually(lambda: indexer.hit(9))
        engine.publish(stored([2], parent=1), removed(9), lost=True)
        engine.buffer.clear()
        engine.publish(stored([3], parent=2), stored([4]))
        eventually(lambda: indexer.hit(4))
        assert (indexer.hit(9), indexer.hit(1, 2, 3)) == (0, 3 * has_dump)
        assert indexer.settled() == {1: "active" if has_dump else "degraded"}
        engine.publish({"type": "AllBlocksCleared"})
        eventually(lambda: indexer.statuses() == {1: "active"})


@pytest.mark.parametrize("failure", [None, {"Error": "no"}, {"Events": {"events": 1}}, "slow"], ids=str)
def test_a_range_that_stays_lost_degrades_its_rank_until_it_is_resynchronised(failure, caplog):
    mended, times = threading.Event(), []

    def recover(query):
        if not query and mended.is_set():
            return {"TreeDump": {"events": [dumped([1, 2, 3])], "last_event_id": 2}}
        if query == {"start": "0"}:  # on connecting
            return NOTHING
        times.extend([time.monotonic()] * ("end" in query))
        return mended.wait() if failure == "slow" and "end" in query else failure

    timeout = "500ms" if failure == "slow" else "60s"
    with Indexer(recovery_timeout=timeout, retry_wait="50ms", resync_interval="50ms") as indexer:
        lose_a_batch(indexer, indexer.follow(recover=recover))
        eventually(lambda: indexer.statuses() == {1: "degraded"})
        assert "batches 1 to 1 are lost" in indexer.http.get("/workers").json()[0]["listeners"]["0"]["last_error"]
        assert (indexer.hit(9), "batches 1 to 1 are lost" in caplog.text) == (0, True)
        assert failure == "slow" or (len(times), times[1] - times[0] >= 0.05, times[2] - times[1] >= 0.1) == (
            3,
            True,
            True,
        )
        mended.set()
        eventually(lambda: (indexer.statuses(), indexer.hit(1, 2, 3)) == ({1: "active"}, 3))


def test_an_unanswered_replay_holds_up_neither_live_batches_nor_its_rank_for_ever():
    with Indexer(connect_timeout="100ms") as indexer, socket.create_server(("127.0.0.1", 0)) as deaf:
        engine, replay = indexer.engine(), f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        indexer.post("/register", instance_id=1, replay_endpoint=replay, **engine.endpoints)
        lose_a_batch(indexer, engine.await_subscriber())
        engine.publish(stored([4]))
        eventually(lambda: indexer.hit(4))
        assert indexer.statuses() == {1: "degraded"}


def test_the_socket_is_drained_during_a_download():
    go_on = threading.Event()
    answer = {"Events": {"events": [dumped([2], 1)], "last_event_id": 1}}
    with Indexer() as indexer:
        lose_a_batch(indexer, engine := indexer.follow(recover=only_for_gaps(lambda _: go_on.wait() and answer)))
        eventually(lambda: indexer.count("gap"))
        assert indexer.statuses() == {1: "recovering"}
        for block in range(100, 5100):  # far more than the publisher would queue, and too large for the kernel to
            engine.publish(stored([block], padding=bytes(4096)))
            if not block % 200:
                time.sleep(0.02)
        go_on.set()
        eventually(lambda: indexer.hit(5099))
        assert (indexer.count("gap"), indexer.hit(1, 2, 3), indexer.settled()) == (1, 3, {1: "active"})


@pytest.mark.parametrize("new_batches", [0, 1, 5])
def test_a_restarted_publishers_old_blocks_are_dropped_however_far_it_has_got(new_batches):
    with Indexer() as indexer:
        engine = indexer.follow(replay="new")
        for block in (1, 2, 3):
            engine.publish(stored([block]))
        eventually(lambda: indexer.hit(3))
        engine.restart()
        for block in range(new_batches):
            engine.publish(stored([10 + block]), lost=block < new_batches - 1)
        eventually(lambda: not indexer.hit(1) and all(indexer.hit(10 + block) for block in range(new_batches)))
        assert indexer.settled() == {1: "active"}


def test_without_recovery_a_restart_shows_in_the_sequence_and_a_repeat_is_not_one():
    with Indexer() as indexer:
        engine = indexer.follow()
        engine.publish(stored([1]))
        engine.publish(stored([2]))
        engine.send(b"", *engine.buffer[0])
        eventually(lambda: indexer.count("repeated"))
        assert indexer.hit(2)
        for restart in (engine.restart, lambda: setattr(engine, "sequence", 0)):  # the second as behind a proxy
            restart()
            engine.publish(stored([block := 10 + int(indexer.count("restart"))]))
            eventually(lambda: indexer.hit(block))
            assert (indexer.hit(2), indexer.hit(block - 1), indexer.settled()) == (0, 0, {1: "active"})


def test_39_engines_of_2_ranks_all_recover_at_once_and_8_at_a_time(tmp_path):
    first, lock, active, most = free_ports(39 * 4), threading.Lock(), [], []

    def recover(block):
        with lock:
            active.append(block)
            most.append(len(active))
        time.sleep(0.05)
        active.remove(block)
        return {"TreeDump": {"events": [dumped([1, block])], "last_event_id": 6}}

    listed = [
        {"host": f"127.0.0.1:{first + 4 * n}", "recover_port": first + 4 * n + 2, "instance_id": n} for n in range(39)
    ]
    (path := tmp_path / "engines.json").write_text("[]")
    with Indexer(engines=str(path), dp_size=2, discovery_interval="20ms") as indexer:
        ports = {(n, rank): first + 4 * n + rank for n in range(39) for rank in (0, 1)}
        engines = {
            key: indexer.engine(port=port, recover_port=port + 2, recover=only_for_gaps(lambda _, p=port: recover(p)))
            for key, port in ports.items()
        }
        path.write_text(json.dumps(listed))
        for engine in engines.values():
            engine.await_subscriber().sequence = 7
        for key, engine in engines.items():
            engine.publish(stored([2], parent=ports[key]), rank=key[1])
        eventually(lambda: indexer.count("batch") == 78)
        for (n, rank), port in ports.items():
            assert indexer.scores(blocks(1, port, 2))[str(n)] == {str(rank): 3 * B, str(1 - rank): B}
        assert (set(indexer.settled().values()), len(most)) == ({"active"}, 78)
        assert 1 < max(most) <= 8

        path.write_text("- host: [\n")  # a bad edit loses nothing
        time.sleep(0.1)
        assert len(indexer.statuses()) == 39
        path.write_text(json.dumps(listed[:1]))
        eventually(lambda: list(indexer.scores(blocks(1))) == ["0"])


def test_a_dns_name_gives_every_rank_of_every_address():
    with Indexer(dns="localhost", events_port=(first := free_ports(2)), dp_size=2) as indexer:
        for rank in (0, 1):
            indexer.engine(port=first + rank).await_subscriber().publish(stored([1]))
        eventually(lambda: list(indexer.scores(blocks(1)).values()) == [{"0": B, "1": B}])


def test_a_registration_that_fails_part_way_is_undone(tmp_path, caplog):
    (path := tmp_path / "engines.yaml").write_text("[]")
    with Indexer(engines=str(path), dp_size=2, discovery_interval="20ms") as indexer:
        indexer.follow(5, rank=1)
        path.write_text(f"- {{host: '127.0.0.1:{free_ports(2)}', instance_id: 5}}\n- 127.0.0.1:65535\n")
        eventually(lambda: "instance 5 dp_rank 1 already registered" in caplog.text and "65536" in caplog.text)
        assert [list(worker["listeners"]) for worker in indexer.http.get("/workers").json()] == [["1"]]
        indexer.post("/unregister", instance_id=5)
        eventually(
            lambda: [list(worker["listeners"]) for worker in indexer.http.get("/workers").json()] == [["0", "1"]]
        )


def test_a_restart_is_noticed_though_the_sequence_runs_on_or_its_dump_fails_at_first():
    answers = []
    with Indexer() as indexer:
        engine = indexer.follow(recover=lambda query: NOTHING if query else answers.pop(0))
        engine.publish(stored([1]), rank=5)
        eventually(lambda: indexer.hit(1))
        half_sound = {"events": [dumped([7]), {"event": {"data": {"stored": {"blocks": [{"block_hash": 1}]}}}}]}
        answers += [None, {"TreeDump": half_sound | {"last_event_id": 0}}]
        answers += [{"TreeDump": {"events": [dumped([2])], "last_event_id": 0}}] * 3
        engine.restart()
        engine.sequence = 1
        engine.publish(stored([3], parent=2), rank=5)
        eventually(lambda: indexer.hit(2, 3) == 2)
        assert (indexer.hit(1), indexer.hit(7), indexer.settled()) == (0, 0, {1: "active"})


def test_after_a_dump_a_removal_finds_a_main_group_of_any_number_and_noise_moves_nothing():
    with Indexer() as indexer:
        engine = indexer.follow(recover=lambda _: {"TreeDump": {"events": [dumped([1, 2])], "last_event_id": 4}})
        eventually(lambda: indexer.hit(1, 2) == 2)
        engine.sequence = 5
        engine.send(b"", b"garbage!", b"junk")
        engine.publish(removed(2, group_idx=3))
        eventually(lambda: indexer.hit(1, 2) == 1)
        assert (indexer.count("malformed"), indexer.settled()) == (1, {1: "active"})


def test_a_dump_whose_event_stays_unreadable_gives_all_the_others():
    events = [
        dumped([1]),
        {"event": 7},
        {"event": {"data": {"stored": {"blocks": [{"block_hash": 5}]}}}},
        dumped([2], 1),
    ]
    with Indexer() as indexer:
        indexer.follow(recover=lambda _: {"TreeDump": {"events": events, "last_event_id": 4}})
        assert (indexer.settled(), indexer.hit(1, 2), indexer.count("malformed")) == ({1: "active"}, 2, 2)


@contextlib.contextmanager
def replaying(batches, fits):
    """A ROUTER with ZMQ's default high-water mark, that sends all at once as vLLM's does. It also lists the starts.

    What ZMQ drops depends on timing. `fits` drops more, by a message's place in its answer and that answer's length.
    """
    starts = []
    is_closed = threading.Event()

    def serve():
        while not is_closed.is_set():
            if router.poll(20):
                caller, _, start = router.recv_multipart()
                starts.append(int.from_bytes(start))
                answer = [*(batch for batch in batches if batch[0] >= start), [b"\xff" * 8, b""]]
                for place, frames in enumerate(answer):
                    if fits(place, len(answer)):
                        router.send_multipart([caller, b"", b"", *frames])

    with sockets.make(zmq.ROUTER, "", None) as router:
        assert router.sndhwm == 1000
        router.sndbuf = 4096  # so that the link is slower than the sender, as a network is
        router.bind("tcp://127.0.0.1:0")
        endpoint = router.last_endpoint.decode()
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield endpoint, starts
        finally:
            is_closed.set()
            thread.join()


@pytest.mark.parametrize(
    "fits",
    [
        pytest.param(lambda place, length: True, id="what ZMQ drops"),
        pytest.param(lambda place, length: place < 4000, id="the tail and the marker", marks=pytest.mark.soak),
        pytest.param(lambda place, length: place < 4000 or place == length - 1, id="the tail alone"),
        pytest.param(lambda place, length: not 4000 <= place < 4500, id="the middle", marks=pytest.mark.soak),
    ],
)
def test_a_replay_of_10000_batches_finishes_though_the_publisher_drops_some(fits):
    def batch(block):
        events = [stored([block], parent=block - 1 or None, padding=bytes(2000))]
        return [(block - 1).to_bytes(8), msgspec.msgpack.encode([1.0, events])]

    prompt = range(1, 10_001)
    with Indexer(tries=1) as indexer, replaying(list(map(batch, prompt)), fits) as (endpoint, starts):
        indexer.post("/register", instance_id=1, replay_endpoint=endpoint, **indexer.engine().endpoints)
        assert (indexer.settled(), indexer.hit(*prompt), indexer.count("batch")) == ({1: "active"}, 10_000, 10_000)
    assert starts == sorted(set(starts)), "nothing is asked for twice"
