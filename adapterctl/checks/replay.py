"""A model that adapterctl merged, held against the very bytes and files of that merge's plan."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from adapterctl.checks.audit import MERGE_AGAIN, describe_group
from adapterctl.checks.contents import describe_loss
from adapterctl.compute.measure import Measure, total
from adapterctl.compute.worker import Worker
from adapterctl.containers.sidecars import LICENCE_FILE, is_library_file
from adapterctl.errors.codes import Code
from adapterctl.errors.findings import Finding
from adapterctl.models.model import Model
from adapterctl.plan.layouts import GGUF_FILE
from adapterctl.plan.model_card import MODEL_CARD
from adapterctl.plan.plan import Plan, Step, TensorFile
from adapterctl.storage.files import InputFile
from adapterctl.storage.names import MODEL_CONFIG, RECEIPT
from adapterctl.tensors import floats
from adapterctl.tensors.arrays import np
from adapterctl.tensors.dtypes import DType
from adapterctl.tensors.ref import MemoryTensor
from adapterctl.text import counted

_CHUNK_BYTES = 1 << 22
# Another processor adds in another order, which moves a few values to the next level.
_MOVED_CODES = 1e-3


class Replayed(NamedTuple):
    name: str
    match: Literal["same", "close", "different", "unknown"]
    """It is `unknown` for a tensor that is gone or of another type."""
    measure: Measure | None = None


class Replay:
    """Computes the steps of `plan` again. `compare` may run on several threads."""

    def __init__(self, plan: Plan, merged: Model) -> None:
        self._plan, self._merged = plan, merged
        self._stored = {
            part.folder + name: tensor
            for part in merged.parts
            for name, tensor in (
                part.checkpoint.header.stored if part.checkpoint.header else part.checkpoint.tensors
            ).items()
        }
        files = {path: file.steps for path, file in plan.files.items() if isinstance(file, TensorFile)}
        self._folders = {id(step): path[: path.rfind("/") + 1] for path in files for step in files[path]}
        self.steps = list(plan.steps())

    def compare(self, step: Step) -> Replayed:
        folder = self._folders[id(step)]
        found = [self._stored.get(folder + slot.name) for slot in step.slots]
        stored = [
            tensor
            for tensor, slot in zip(found, step.slots, strict=True)
            if tensor and (tensor.dtype, tensor.shape) == (slot.dtype, slot.shape)
        ]
        if len(stored) < len(found):
            return Replayed(step.name, "unknown")
        worker, is_same = Worker(), True
        for slot, offset, data in worker.compute_pieces(step):
            planned = bytes(data)
            if planned != (held := bytes(stored[slot].read(offset, len(planned)))):
                is_same = False
                if not (
                    step.merge and _is_close(planned, held, stored[slot].dtype, bool(step.merge.placements))
                ):
                    return Replayed(step.name, "different")
        return Replayed(step.name, "same" if is_same else "close", worker.measures.get(step.name))

    def list_added(self) -> list[str]:
        """List the tensors that the plan would not write into the parts that it writes."""
        planned = {self._folders[id(step)] + slot.name for step in self.steps for slot in step.slots}
        folders = tuple(set(self._folders.values()))
        return [name for name in self._stored if name.startswith(folders) and name not in planned]

    def explain(self, results: Sequence[Replayed]) -> Iterator[Finding]:
        """Name the changes that are too small for an audit of another tool's merge to object to."""
        if changed := [one.name for one in results if one.match == "different"]:
            yield describe_group(self._merged.label, "edited", dict.fromkeys(changed))
        elif is_as_written(results):
            gone = [one.name for one in results if one.match == "unknown"]
            for verdict, names in (("gone", gone), ("added", self.list_added())):
                if names:
                    yield describe_group(self._merged.label, verdict, dict.fromkeys(names))

    def check_files(self) -> Iterator[Finding]:
        """Compare all that a loader reads besides the tensors and the configs of the merged parts."""
        plan, merged = self._plan, self._merged
        lost, changed = [], list(self._compare_entries())
        if merged.folder and not plan.single_file:
            configs = {folder + MODEL_CONFIG for folder in self._folders.values()}
            for name, file in plan.files.items():
                if isinstance(file, TensorFile) or name in configs or not _is_loaded(name):
                    continue
                if not merged.folder.has(name):
                    lost.append(name)
                elif not _has_content(merged.folder.file(name), file):
                    changed.append(name)
            added = (
                name for name in merged.folder.files() if name not in plan.files and is_library_file(name)
            )
            changed += [f"{name} was added" for name in added if _is_loaded(name)]
        if lost:
            message = f"it lacks {counted(len(lost), 'file')} that the merge wrote"
            yield Finding(Code.SIDE_FILE_LOST, merged.label, message, lost, MERGE_AGAIN)
        if changed:
            message = "some of its settings or files are not those that the merge wrote"
            yield Finding(Code.SIDE_FILE_CHANGED, merged.label, message, changed, MERGE_AGAIN)

    def _compare_entries(self) -> Iterator[str]:
        header, file = self._merged.parts[0].checkpoint.header, self._plan.files.get(GGUF_FILE)
        if header and isinstance(file, TensorFile):
            for key in {**file.metadata, **header.entries}:
                is_read = key.startswith((f"{header.architecture}.", "tokenizer."))
                if is_read and file.metadata.get(key) != header.entries.get(key):
                    yield key


def is_as_written(results: Sequence[Replayed]) -> bool:
    """False for a model that was converted or saved again, with the receipt still beside it."""
    return bool(results) and sum(one.match == "unknown" for one in results) <= 1


def judge_replayed(label: str, results: Sequence[Replayed]) -> Iterator[Finding]:
    """Say what rounding lost in a model whose bytes are all as planned."""
    measures = {one.name: one.measure for one in results if one.measure and one.measure.update}
    if lost := [share for share in total(measures.values()).shares.values() if share.is_lost]:
        survived = min(share.survived for share in lost)
        message = f"rounding {describe_loss(survived)} the update"
        details = [f"{name} ({one.survived:.3g} times)" for name, one in measures.items() if is_lost(one)]
        yield Finding(Code.UPDATE_LOST, label, message, details, MERGE_AGAIN)


def is_lost(measure: Measure) -> bool:
    return any(share.is_lost for share in measure.shares.values())


def _is_close(planned: bytes, held: bytes, dtype: DType, is_sum: bool) -> bool:
    if not dtype.is_float:
        moved = np.count_nonzero(np.frombuffer(planned, np.uint8) != np.frombuffer(held, np.uint8))
        return is_sum and bool(moved <= _MOVED_CODES * len(planned))
    shape = (len(planned) * 8 // dtype.bits,)
    right, found = (floats.read_floats(MemoryTensor(dtype, shape, data)) for data in (planned, held))
    return bool(np.allclose(found, right, 2**-7 if dtype.bits == 16 else 1e-5, 1e-5 * np.abs(right).max()))


def _is_loaded(name: str) -> bool:
    return name not in (MODEL_CARD, RECEIPT) and ".index." not in name and not LICENCE_FILE.fullmatch(name)


def _has_content(file: InputFile, content: bytes | InputFile) -> bool:
    if isinstance(content, bytes):
        return file.size == len(content) and file.read(0, file.size) == content
    chunks = ((start, min(_CHUNK_BYTES, file.size - start)) for start in range(0, file.size, _CHUNK_BYTES))
    return file.size == content.size and all(file.read(*chunk) == content.read(*chunk) for chunk in chunks)
