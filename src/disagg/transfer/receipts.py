"""From the receipts of a worker's ranks to its part of a request's report."""

from collections.abc import Sequence

from disagg.transfer.handoff import Receipt
from disagg.v1.worker_pb2 import Report


def sum_receipts(receipts: Sequence[Receipt]) -> Receipt:
    """One receipt for all ranks. They work side by side, so the times are those of the slowest."""
    paths: set[str] = set()
    for receipt in receipts:
        paths.update(receipt.transport.split("+"))
    return Receipt(
        transport="+".join(sorted(paths)),
        kv_bytes=sum(receipt.kv_bytes for receipt in receipts),
        state_bytes=sum(receipt.state_bytes for receipt in receipts),
        messages=sum(receipt.messages for receipt in receipts),
        waited=max(receipt.waited for receipt in receipts),
        elapsed=max(receipt.elapsed for receipt in receipts),
        mapped=all(receipt.mapped for receipt in receipts),
    )


def transfer_report(receipt: Receipt) -> Report:
    return Report(
        transport=receipt.transport,
        kv_bytes=receipt.kv_bytes,
        state_bytes=receipt.state_bytes,
        messages=receipt.messages,
        transfer_ms=round(receipt.elapsed * 1e3, 3),
    )
