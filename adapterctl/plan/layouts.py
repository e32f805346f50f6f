"""The only ways to write a model: as safetensors with their side files, or as one GGUF file."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from adapterctl.architectures.configs import nested_configs
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.gguf_header import SPLIT_ENTRIES, Entry
from adapterctl.errors import UsageError
from adapterctl.plan.plan import Content, Plan, Step, TensorFile, copy_step
from adapterctl.plan.side_files import carry_into_model, carry_model, leave_out_adapter
from adapterctl.storage.files import Folder, InputFile
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import encode_json
from adapterctl.tensors import F32, DType, TensorRef

GGUF_FILE = "model.gguf"
_OTHER_STEMS = ("diffusion_pytorch_model", "consolidated")


def choose_dtype(stored: TensorRef | None, usual: DType, asked: DType | None) -> DType:
    """Choose a tensor's type in the output. `usual` is the type of most of the model."""
    if stored is None or not stored.dtype.is_float:
        return asked or usual
    # A float32 tensor in a 16-bit model, such as a router's bias, was kept wide on purpose.
    kept_wide = stored.dtype == F32 and usual.bits == 16
    return stored.dtype if asked is None or kept_wide else asked


def copy_model(
    plan: Plan, source: Checkpoint, tensors: Mapping[str, TensorRef], config: dict[str, Any], folder: str = ""
) -> None:
    """Add `source` to `plan` again, with these tensors and this config."""
    write_model(plan, source, [copy_step(n, t, plan.dtype) for n, t in tensors.items()], config, folder)


def write_model(
    plan: Plan,
    source: Checkpoint,
    steps: Sequence[Step],
    config: dict[str, Any],
    folder: str = "",
    trained: Sequence[Checkpoint] = (),
    tokenizer: Folder | None = None,
) -> None:
    """Add a model to `plan`, with the shards, the header entries and the side files of `source`.

    The files of the `trained` adapters and then those of `tokenizer` go on top, and `config` is edited to
    agree with them and the plan's type. `folder` is its place in the output: empty, or ending in `/`.
    """
    if source.header:
        raise UsageError(
            f"{source.label} is a GGUF model, which this command cannot write as safetensors",
            hint="Use the safetensors model that it was made from.",
        )
    _add_shards(plan, steps, None if plan.single_file else source, folder)
    carry_model(plan, source, folder)
    if folder:
        for adapter in trained:
            leave_out_adapter(plan, adapter, "a pipeline has no place for it")
    else:
        carry_into_model(plan, source, trained, config, tokenizer)
    if plan.dtype:
        set_dtype(config, plan.dtype)
    if config and not plan.single_file and not _holds_config(plan.files.get(folder + MODEL_CONFIG), config):
        plan.files[folder + MODEL_CONFIG] = encode_json(config)


def write_gguf(plan: Plan, steps: Sequence[Step], entries: Mapping[str, Entry]) -> None:
    """Add a model to `plan` as one GGUF file, whether or not the input was split."""
    kept = {key: entry for key, entry in entries.items() if key not in SPLIT_ENTRIES}
    plan.left_out_header |= {key: "the output is one file" for key in entries if key not in kept}
    plan.files[GGUF_FILE] = TensorFile(list(steps), kept)


def _add_shards(plan: Plan, steps: Sequence[Step], like: Checkpoint | None, folder: str) -> None:
    """`like` gives the files' stem and, without a limit on their size, their division."""
    first = next(iter(like.shards), "") if like else ""
    stem = next(filter(first.startswith, _OTHER_STEMS), "model")
    shards = _shard_by_size(steps, plan.max_shard_size) if plan.max_shard_size else _shard_like(steps, like)
    # MLX's loaders would convert the layout of the tensors again without their own mark.
    header = {"format": "mlx" if like and like.metadata.get("format") == "mlx" else "pt"}
    if len(shards) == 1:
        plan.files[f"{folder}{stem}.safetensors"] = TensorFile(shards[0], dict(header))
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors"
        plan.files[folder + name] = TensorFile(shard, dict(header))
        weight_map |= {slot.name: name for step in shard for slot in step.slots}
    size = sum(step.nbytes for step in steps)
    index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(weight_map.items()))}
    plan.files[f"{folder}{stem}.safetensors.index.json"] = encode_json(index)


def _shard_by_size(steps: Sequence[Step], limit: int) -> list[list[Step]]:
    shards: list[list[Step]] = [[]]
    size = 0
    for step in steps:
        if shards[-1] and size + step.nbytes > limit:
            shards.append([])
            size = 0
        shards[-1].append(step)
        size += step.nbytes
    return shards


def _shard_like(steps: Sequence[Step], like: Checkpoint | None) -> list[list[Step]]:
    """A tensor that `like` lacks goes with the one before it."""
    shard_of = {name: shard for shard, names in (like.shards if like else {}).items() for name in names}
    shards: dict[str, list[Step]] = {}
    shard = next(iter(shard_of.values()), "")
    for step in steps:
        # Names may have gained a prefix.
        shard = shard_of.get(step.name) or shard_of.get(step.name.partition(".")[2], shard)
        shards.setdefault(shard, []).append(step)
    return list(shards.values()) or [[]]


def _holds_config(file: Content | None, config: dict[str, Any]) -> bool:
    """Whether a copy of `file` would do. Loaders read only plain UTF-8."""
    try:
        return isinstance(file, InputFile) and json.loads(file.read(0, file.size).decode()) == config
    except ValueError:
        return False


def set_dtype(config: dict[str, Any], dtype: DType) -> None:
    for part in nested_configs(config):
        stated = [key for key in ("dtype", "torch_dtype") if key in part]
        is_transformers_root = part is config and "model_type" in config  # diffusers warns of unknown keys.
        part.update(dict.fromkeys(stated or ["dtype"] * is_transformers_root, dtype.name))
