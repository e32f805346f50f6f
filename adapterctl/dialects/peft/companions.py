"""Weight files that travel beside an adapter: ms-swift's tower, and LLaVA's projector."""

import math
import re
from collections import Counter, defaultdict

from adapterctl.adapters.adapter import Adapter, SavedTensor
from adapterctl.adapters.selection import Selection
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.registry import list_standard_names
from adapterctl.containers.sidecars import has_model_name, list_adapter_sidecars, list_tensor_files
from adapterctl.containers.sources import SHARD_NUMBER, read_weights
from adapterctl.dialects.peft.keys import Key, has_role, parse_key
from adapterctl.errors import AdapterctlError, Code
from adapterctl.storage.files import Folder
from adapterctl.storage.names import MODEL_CONFIG, RECEIPT
from adapterctl.tensors import TensorRef, has_same_bytes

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
        name: read_weights(folder, [name], folder.file(name).label)
        for name in (*COMPANIONS, *checkpoint.companions)
        if folder.has(name) and name not in checkpoint.shards
    }


def attach_companions(adapter: Adapter, selection: Selection) -> None:
    """Make each tensor of each companion file a saved tensor of `adapter`, a skipped one, or a fault."""
    for file_name, companion in open_companions(adapter.checkpoint).items():
        for source, tensor in companion.tensors.items():
            if selection and not selection.keeps(source):
                adapter.skipped[source] = "left out on request"
            else:
                _attach(adapter, file_name, source, tensor)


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
        adapter.add_fault(Code.COLLISION, source, f"in {file_name} differs from the adapter's own")
    elif key.part == "update":
        adapter.add_fault(Code.UNKNOWN_TENSOR, source, f"is in {file_name}, which holds whole tensors")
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


def find_unread_weights(adapter: Adapter) -> dict[str, dict[str, TensorRef]]:
    """The files of tensors in and below an adapter's folder that are neither read, carried nor copies.

    Each path comes with its tensors, or with none if they cannot be read.
    """
    checkpoint, folder = adapter.checkpoint, adapter.checkpoint.folder
    if folder is None or not checkpoint.owns_folder or checkpoint.is_sharded:
        return {}
    read = {*checkpoint.shards, *list_standard_names(("adapter_model",)), *COMPANIONS, *checkpoint.companions}
    # Beside its adapter, litgpt saves the merged model under the same name without `.lora`.
    paths = [path for path in list_tensor_files(folder) if read.isdisjoint((path, f"{path}.lora"))]
    carried = list_adapter_sidecars(checkpoint).files if paths else {}
    found: dict[str, dict[str, TensorRef]] = {}
    for path in (path for path in paths if path not in carried):
        try:
            if tensors := read_weights(folder, [path], path).tensors:
                found[path] = tensors
        except AdapterctlError as error:
            if error.code != Code.BAD_FORMAT or not path.endswith((".bin", ".pth")):  # Data has these too.
                found[path] = {}
    # A model's shards are judged together.
    sets: dict[str, dict[str, TensorRef]] = defaultdict(dict)
    for path, tensors in found.items():
        sets[SHARD_NUMBER.sub("", path)] |= tensors
    copies = {path for path, tensors in sets.items() if _is_copy(adapter, folder, path, tensors)}
    return {path: tensors for path, tensors in found.items() if SHARD_NUMBER.sub("", path) not in copies}


def _is_copy(adapter: Adapter, folder: Folder, path: str, tensors: dict[str, TensorRef]) -> bool:
    """Whether it is this adapter from another step or in another dialect, or a whole model that it fits."""
    place, slash, name = path.rpartition("/")
    if has_model_name(name) or re.match(r"model_\d+\.", name):  # accelerate numbers the further ones.
        if any(map(has_role, tensors)) or folder.has(place + slash + RECEIPT):
            return True
        sizes = {(*key.split(".")[-4:], t.numel if t.dtype.is_float else 0) for key, t in tensors.items()}
        held = [
            any((*f"{module}.weight".split(".")[-4:], size) in sizes for size in (math.prod(update.shape), 0))
            for module, update in adapter.updates.items()
        ]
        if folder.has(place + slash + MODEL_CONFIG) and 2 * sum(held) >= len(held):
            return True
    own, other = (
        Counter(tensor.shape for tensor in one.values() if tensor.shape)
        for one in (adapter.checkpoint.tensors, tensors)
    )
    return own == other
