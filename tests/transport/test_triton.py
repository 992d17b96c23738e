"""The Triton kernels under Triton's interpreter, against the host's. tests/gpu runs them on a GPU."""

import os
import subprocess
import sys
import textwrap
import threading

import pytest
import torch
from support.kernels import assert_checksums_agree, assert_verify_agrees
from support.pools import Worker, attention, layout, recurrent

from disagg import Ticket
from disagg.transport import fabric
from disagg.transport.triton_kernels import TritonKernels

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, Triton compiles rather than interprets")


@pytest.mark.parametrize("length", [1, 7, 8, 1021, 32768, 70_003])
def test_the_checksum_equals_the_hosts(length):
    assert_checksums_agree("cpu", length)


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        ((8, "layer-major", "triton"), (8, "block-major", None)),
        ((8, "transposed", None), (12, "layer-major", "triton")),
        ((6, "transposed", "triton"), (4, "transposed", "triton")),
    ],
    ids=str,
)
def test_a_handoff_through_the_kernels_is_exact(agent, monkeypatch, source, destination):
    monkeypatch.setattr(fabric, "kernels_for", lambda device, _: TritonKernels(device))
    lock, sides = threading.Lock(), []
    for name in ("copy", "checksum"):  # the interpreter runs one kernel at a time
        monkeypatch.setattr(TritonKernels, name, locked(lock, getattr(TritonKernels, name)))
    for seed, (block_size, order, kernels) in enumerate((source, destination)):
        worker = Worker(layout(attention(block_size=block_size, dim=5), recurrent()), order)
        sides.append((worker, worker.tables(48, seed), agent(worker.pools[0], staging="always" if kernels else "auto")))
    (one, one_tables, sender), (other, tables, receiver), ticket = *sides, Ticket("kernels", 24)
    sender.send(ticket, one.write(one_tables, range(48)).slice(one_tables, 24))
    assert receiver.receive(ticket, other.slice(tables, 24), sender.address).wait(120).messages == 5
    assert other.holds_only(tables, range(24))


def locked(lock, function):
    def call(*arguments, **options):
        with lock:
            return function(*arguments, **options)

    return call


@pytest.mark.parametrize(("dim", "columns", "drafts", "dtype"), [(16, 4, 3, torch.float32), (6, 3, 2, torch.float16)])
def test_the_fused_verify_equals_the_torch_path(dim, columns, drafts, dtype):
    assert_verify_agrees("cpu", dim, columns, drafts, dtype)


def test_the_kernels_compile_for_an_h100(tmp_path):
    """The interpreter accepts much that the compiler does not. Compiling needs no GPU."""
    program = """
        import triton, triton.language as tl
        from triton.backends.compiler import GPUTarget
        from disagg.kda.triton_kernel import verify_heads
        from disagg.transport.triton_kernels import copy_tiles, sum_words

        def build(kernel, types, *constants, **options):
            names = kernel.arg_names
            signature = dict(zip(names, [*types, *["constexpr"] * len(constants)], strict=True))
            source = triton.compiler.ASTSource(kernel, signature, dict(zip(names[len(types):], constants)))
            print(len(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["cubin"]) > 0)

        build(copy_tiles, ["*i64"] * 2 + ["i64"] + ["i32"] * 6, True, tl.uint64, 128, 32, 8)
        build(copy_tiles, ["*i64"] * 2 + ["i64"] * 7, False, tl.uint8, 8, 512, 0)
        build(sum_words, ["*i64", "i64", "i32", "i32"], 4096)
        pointers = ["*bf16", "*fp32", "*fp32", "*bf16", "*fp32", "*bf16", *["*fp32"] * 4, "*i64", "*i64", "*fp32"]
        build(verify_heads, pointers, 3, 2, 4, 4, 12, 128, 128, 4, 8, num_warps=8)
    """
    (tmp_path / "build.py").write_text(textwrap.dedent(program))
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, tmp_path / "build.py"], capture_output=True, text=True, env=environment)
    assert result.stdout.split() == ["True"] * 4, result.stderr
