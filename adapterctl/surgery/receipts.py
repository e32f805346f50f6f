"""What commands ask of receipts: which adapter this is, and whether a model holds it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from adapterctl.adapters.adapter import Adapter
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.errors import InputError
from adapterctl.errors.findings import Finding, log
from adapterctl.execution.threads import parallel_map
from adapterctl.models.model import Model
from adapterctl.plan.receipt import ReceiptMerge, read_folder_receipt, read_receipt
from adapterctl.tensors.ref import TensorRef

_CHUNK_BYTES = 1 << 20
NO_HASH = "sha256:" + "0" * 64
"""As long as a real one, for a dry run that needs only the receipt's size."""


def hash_adapter(adapter: Adapter, jobs: int | None = None) -> str:
    """Of the trained tensors that take effect, without their names, so that a repaired copy is the same.

    Tensors of the base that were saved along stay out: they would cost a second pass over it.
    """
    saved = {one.source for one in adapter.saved.values()}
    originals = set(map(id, adapter.originals.values()))
    tensors = [one.tensor for one in adapter.saved.values() if one.role == "module"]
    tensors += [
        tensor
        for key, tensor in adapter.checkpoint.tensors.items()
        if key not in saved and key not in adapter.skipped and id(tensor) not in originals
    ]
    if not adapter.holds_base:
        for file in {file for tensor in tensors for file in tensor.files()}:
            file.prefetch()
    return "sha256:" + hashlib.sha256(b"".join(sorted(parallel_map(hash_tensor, tensors, jobs)))).hexdigest()


def hash_tensor(tensor: TensorRef) -> bytes:
    digest = hashlib.sha256(f"{tensor.dtype.name} {list(tensor.shape)}".encode())
    for offset in range(0, tensor.nbytes, _CHUNK_BYTES):
        digest.update(tensor.read(offset, min(_CHUNK_BYTES, tensor.nbytes - offset)))
    return digest.digest()


def read_history(model: Model) -> list[ReceiptMerge]:
    """Read a model's receipt. A pipeline has one, beside its components' folders."""
    return read_folder_receipt(model.folder) if model.is_pipeline else read_receipt(model.stored.checkpoint)


def review_receipt(model: Checkpoint) -> list[ReceiptMerge]:
    """Read a receipt for a command that only looks, to which a damaged one is one more finding."""
    try:
        return read_receipt(model)
    except InputError as error:
        log([Finding(error.code, model.label, error.message, hint=error.hint)])
        return []


def find_held_weight(history: Sequence[ReceiptMerge], content_hash: str, module: str | None = None) -> float:
    """How many times the model holds that adapter's update of `module`, or the one that it holds most."""
    entries = [one for merge in history for one in merge.adapters if content_hash in (one.hash, one.part_of)]
    modules = [module] if module else [name for one in entries for name in one.scales] or [""]
    # The hash ignores the alpha, so the first merge's is the measure.
    unit = next((one.scale for one in entries if one.scale), 1.0)
    held = (
        sum(
            one.weight * one.scales.get(name, not one.part_of) * (one.scale or unit) / unit for one in entries
        )
        for name in dict.fromkeys(modules)
    )
    return round(max(held, key=abs), 9)
