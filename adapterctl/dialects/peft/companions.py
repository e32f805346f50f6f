"""Weight files that travel beside an adapter: ms-swift's tower, and LLaVA's projector."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter, Fault, SavedTensor
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sources import open_in
from adapterctl.dialects.peft.keys import Key, parse_key
from adapterctl.errors import Code
from adapterctl.errors.findings import note
from adapterctl.tensors.ref import TensorRef, has_same_bytes

VIT_NAME = "vit.safetensors"
LLAVA_NAME = "non_lora_trainables.bin"
COMPANIONS = (VIT_NAME, LLAVA_NAME)

# Both loaders write into the base's own tensors, so a head that is tied to one of these follows it.
_TABLES = ("embed_tokens.weight", "wte.weight", "lm_head.weight")


def open_companions(checkpoint: Checkpoint) -> dict[str, Checkpoint]:
    """The companion files beside `checkpoint`, by name."""
    folder = checkpoint.folder
    if folder is None or not checkpoint.owns_folder:
        return {}
    return {
        name: open_in(folder, name)
        for name in COMPANIONS
        if folder.has(name) and name not in checkpoint.shards
    }


def attach_companions(adapter: Adapter, selection: Selection) -> None:
    """Make each tensor of each companion file a saved tensor of `adapter`, a skipped one, or a fault."""
    companions = open_companions(adapter.checkpoint)
    for file_name, companion in companions.items():
        for source, tensor in companion.tensors.items():
            if selection and not selection.keeps(source):
                adapter.skipped[source] = "left out on request"
            else:
                _attach(adapter, file_name, source, tensor)
    if not companions and _lacks_projector(adapter):
        note(
            Code.TRAINED_TENSORS_LOST,
            f"{adapter.label} comes from a LLaVA run and has no {LLAVA_NAME}, so its trained projector is "
            "missing; `adapterctl extract` recovers it from this step's ZeRO shards",
        )


def _attach(adapter: Adapter, file_name: str, source: str, tensor: TensorRef) -> None:
    # Given a whole state dict, ms-swift saves all that lies under the tower, peft's own layers included.
    key = parse_key(source)
    held = _held(adapter, key)
    if key.part == "original":
        adapter.skipped[source] = "the frozen original of a saved module"
    elif key.adapter and adapter.name and key.adapter != adapter.name:
        adapter.skipped[source] = f"belongs to the adapter {key.adapter}"
    # Shards hold the same step's values, before they were rounded for the companion.
    elif held is not None and (adapter.checkpoint.is_sharded or has_same_bytes(held, tensor)):
        adapter.skipped[f"{file_name}: {source}"] = "the checkpoint holds it too"
        if key.part == "plain" and adapter.saved[key.name].role == "base":  # Not frozen, then.
            adapter.saved[key.name] = _saved(key, adapter.saved[key.name].source, held, file_name)
    elif held is not None:
        adapter.faults.append(Fault(Code.COLLISION, source, f"in {file_name} differs from the adapter's own"))
    elif key.part == "update":
        adapter.faults.append(
            Fault(Code.UNKNOWN_TENSOR, source, f"is in {file_name}, which holds whole tensors")
        )
    else:
        adapter.add_saved(key.name, _saved(key, source, tensor, file_name))


def _saved(key: Key, source: str, tensor: TensorRef, file_name: str) -> SavedTensor:
    is_table = key.part == "plain" and key.name.endswith(_TABLES)
    return SavedTensor(tensor, source, "base" if is_table else "module", file_name)


def _held(adapter: Adapter, key: Key) -> TensorRef | None:
    if key.part != "update":
        return adapter.saved[key.name].tensor if key.name in adapter.saved else None
    tensors = adapter.updates[key.name].tensors() if key.name in adapter.updates else {}
    return tensors.get(key.role) or tensors.get(f"{key.role}.weight")


def _lacks_projector(adapter: Adapter) -> bool:
    """Whether this is a step of a LLaVA run, which saves its projector only at the end of the run."""
    folder = adapter.checkpoint.folder
    if folder is None or not adapter.checkpoint.owns_folder:
        return False
    above = folder.parent if folder.name.startswith("checkpoint-") else None
    is_step = above is not None and above.has(LLAVA_NAME)
    return is_step and not any("mm_projector" in name for name in adapter.saved)
