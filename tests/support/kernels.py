"""Comparisons that the Triton kernels must pass, whether interpreted or on a GPU."""

import torch

from disagg.kda import recurrence as kda
from disagg.kda import triton_kernel as kda_triton
from disagg.transport import library
from disagg.transport.kernels import HostKernels
from disagg.transport.triton_kernels import TritonKernels


def assert_checksums_agree(device, length):
    data = torch.randint(0, 256, (length + 9,), dtype=torch.uint8, generator=torch.Generator().manual_seed(length))
    there, kernels = data.to(device), TritonKernels(device)
    for start in (0, 2**35 + 8):
        result = kernels.checksum(there.data_ptr(), start, length)
        kernels.finish()
        assert result() == HostKernels(library.loop()).checksum(data.data_ptr(), start, length)()


def assert_verify_agrees(device, dim, columns, drafts, dtype):
    torch.manual_seed(dim)
    rows, heads, channels = drafts + 1, 2, 6 * dim
    conv, slots = torch.randn(channels, 4).to(dtype), torch.randperm(rows + 2)[:rows]
    kept = (rows, drafts, heads, dim)
    history = [torch.randn(rows, columns + drafts, channels).to(dtype), torch.randn(kept) / dim, torch.randn(kept)]
    memory = [torch.randn(rows + 2, heads, dim, dim), *history, -torch.rand(kept), torch.rand(kept[:3])]
    copies = [tensor.to(device, copy=True) for tensor in memory]
    for count in (drafts + 1, 2, 1):
        if count == 2:  # the later rounds have the state as vLLM keeps it: [v, k], in pages that hold more
            pages = torch.zeros(rows + 2, heads + 1, dim, dim, device=device)
            copies[0] = pages[:, 1:].mT.copy_(copies[0])
        shape, accepted = (rows, count, heads, dim), torch.randperm(rows)
        tokens = [torch.randn(rows, count, channels).to(dtype), -torch.rand(shape), torch.rand(shape[:3])]
        expected = kda.verify(kda.Projections(*tokens), conv, memory[0], kda.History(*memory[1:]), slots, accepted)
        given, indices = kda.Projections(*(t.to(device) for t in tokens)), (slots.to(device), accepted.to(device))
        found = kda_triton.verify(given, conv.to(device), copies[0], kda.History(*copies[1:]), *indices)
        for one, other in zip([found, *copies], [expected, *memory], strict=True):
            limit = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps  # a sum may round the other way
            torch.testing.assert_close(one.cpu(), other, atol=limit, rtol=limit)
