import mmap
import os
import subprocess

from disagg.verify.chaos import process_stats


def test_segments_of_one_name_count_apart_and_are_not_private_memory():
    size = 64 * 2**20
    pid = os.getpid()
    segments, private = process_stats.segments(pid), process_stats.private_bytes(pid)
    files = [os.memfd_create("same") for _ in range(2)]
    for file in files:
        os.ftruncate(file, size)
    with mmap.mmap(files[0], size) as first, mmap.mmap(files[0], size), mmap.mmap(files[1], size):
        first[::4096] = b"x" * (size // 4096)
        assert process_stats.segments(pid) == segments + 2
        assert process_stats.private_bytes(pid) < private + size // 2
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as own:
        own[::4096] = b"x" * (size // 4096)
        assert process_stats.private_bytes(pid) > private + size // 2
    for file in files:
        os.close(file)


def test_a_process_that_has_exited_holds_nothing():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        assert process.pid in process_stats.process_tree(os.getpid())
        assert process_stats.descriptors(process.pid) >= 3
    assert process_stats.process_tree(process.pid) == [process.pid]
    measures = (process_stats.descriptors, process_stats.segments, process_stats.private_bytes)
    assert [measure(process.pid) for measure in measures] == [0, 0, 0]
