"""Carries the outcome of a call from a future in a follower's process to one in the leader's."""

from concurrent.futures import Future
from typing import Any

import torch

from disagg.engines.reference.cache.values import as_bytes
from disagg.engines.reference.worker.commands import EncodedTensor, RankReply
from disagg.errors import DisaggError, SettingError
from disagg.net import wire
from disagg.transfer.handoff import Receipt
from disagg.v1.contract_pb2 import Failure


def error_reply(number: int, error: DisaggError) -> RankReply:
    if isinstance(error, SettingError):
        return RankReply(number, setting_error=(error.key, error.problem))
    return RankReply(number, failure=wire.encode_failure(error).SerializeToString())


def reply_for(number: int, finished: Future[Any]) -> RankReply:
    error = finished.exception()
    if isinstance(error, DisaggError):
        return error_reply(number, error)
    result = finished.result()
    match result:
        case str():
            return RankReply(number, text=result)
        case Receipt():
            return RankReply(number, receipt=result)
        case dict():
            return RankReply(number, values={name: _encode_tensor(tensor) for name, tensor in result.items()})
    return RankReply(number)  # logits are not sent, since the leader has the same


def resolve(future: Future[Any], reply: RankReply) -> None:
    if reply.setting_error is not None:
        key, problem = reply.setting_error
        future.set_exception(SettingError(key, problem))
    elif reply.failure is not None:
        future.set_exception(wire.decode_failure(Failure.FromString(reply.failure)))
    elif reply.values is not None:
        future.set_result({name: _decode_tensor(encoded) for name, encoded in reply.values.items()})
    elif reply.receipt is not None:
        future.set_result(reply.receipt)
    else:
        future.set_result(reply.text)


def _encode_tensor(tensor: torch.Tensor) -> EncodedTensor:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return EncodedTensor(dtype, list(tensor.shape), as_bytes(tensor))


def _decode_tensor(encoded: EncodedTensor) -> torch.Tensor:
    dtype = getattr(torch, encoded.dtype)
    if not encoded.data:  # which `frombuffer` refuses
        return torch.empty(encoded.shape, dtype=dtype)
    return torch.frombuffer(bytearray(encoded.data), dtype=dtype).view(encoded.shape)
