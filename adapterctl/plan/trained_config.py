"""The config.json that was saved with a checkpoint, as a difference from that of its base."""

import copy
import json
import re
from collections.abc import Iterable

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.configs import Config, compare_configs, text_configs
from adapterctl.architectures.language.family import fill_in_config
from adapterctl.architectures.part import Part
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sidecars import RUN_FIELD
from adapterctl.containers.sources import list_homes
from adapterctl.dialects.peft.companions import LLAVA_NAME
from adapterctl.errors import Code
from adapterctl.errors.findings import doubt, note
from adapterctl.models.model import find_own_base
from adapterctl.storage.files import Folder
from adapterctl.storage.names import MODEL_CONFIG
from adapterctl.storage.text import read_leniently
from adapterctl.text import last_name

# These follow from the tensors or the tokenizer, or matter only in training, or say who saved the config.
_SETTLED_ELSEWHERE = re.compile(
    r"_\w+|\w*(_version|dtype|dropout\w*|pdrop|layerdrop|vocab_size|_name_or_path|name_or_path)|unsloth\w*"
    r"|(quantization|compression)_config|quantization|architectures|auto_map|id2label|label2id|num_labels"
    r"|problem_type|finetuning_task|use_cache|gradient_checkpointing|pretraining_tp|(pad|bos|eos)_token_id"
    r"|tie_word_embeddings|initializer_range|attn_implementation|output_\w+|return_dict|router_aux_loss_coef"
    r"|keys_to_ignore_at_inference|model_name|" + RUN_FIELD.pattern
)
_POSITIONS = re.compile(r"rope_(scaling|parameters|theta)|(original_)?max_position_embeddings")


def follow_trained_config(adapter: Adapter, base: Part) -> Config:
    """The base's config with the positions that training used. Any other difference stops the writer."""
    if any(saved.companion == LLAVA_NAME for saved in adapter.saved.values()):
        return _take_llava_config(adapter, base)
    trained = _read_config(home for home in list_homes(adapter.checkpoint) if not home.has(LLAVA_NAME))
    if "model_type" not in base.config and "type" in trained and trained["type"] == base.config.get("type"):
        # A LeRobot policy's config describes the robot and the data that it was trained for.
        return trained | ({"use_peft": False} if "use_peft" in trained else {})
    if "model_type" not in trained or "model_type" not in base.config:
        return base.config
    own = _read_config([find_own_base(adapter.checkpoint)])
    if base.checkpoint.header:
        changes = _list_changes(trained, own) if own else _list_lost_scaling(trained, base)
        _doubt_changes(adapter.checkpoint, changes, "Merge into the safetensors model, and convert that.")
        return base.config
    return _take_positions(adapter, trained, own, base)


def _take_llava_config(adapter: Adapter, base: Part) -> Config:
    """Take the whole config of training, because it adds the projector."""
    if trained := adapter.checkpoint.read_side_json(MODEL_CONFIG):
        trained.pop("quantization_config", None)
        return trained | {key: value for key, value in base.config.items() if key == "quantization_config"}
    if not any("mm_projector" in name for name in base.tensors):
        lack = f"{adapter.label} has no config.json beside {LLAVA_NAME}"
        message = f"{lack}, so the output keeps the base's, which may not build the projector"
        doubt(Code.NO_CONFIG, message, "Copy the config.json of the run beside the adapter.")
    return base.config


def _read_config(folders: Iterable[Folder | None]) -> Config:
    """The first sound config in `folders`, or an empty one."""
    found = (read_leniently(folder, MODEL_CONFIG) for folder in folders if folder)
    return next((one for one in found if isinstance(one, dict)), {})


def _list_lost_scaling(trained: Config, base: Part) -> list[str]:
    header = base.checkpoint.header
    found = re.search(r'type": "(yarn|linear|dynamic)"', json.dumps(trained))
    is_lost = header and f"{header.architecture}.rope.scaling.type" not in header.entries
    return [f"its RoPE scaling is {found[1]}"] if found and is_lost else []


def _take_positions(adapter: Adapter, trained: Config, own: Config, base: Part) -> Config:
    config = copy.deepcopy(base.config)
    # The language model of a multimodal base may have been trained by itself.
    alike = next((c for c in text_configs(config) if c.get("model_type") == trained["model_type"]), config)
    if not _list_changes(trained, alike) or (own and not _list_changes(trained, own)):
        return base.config
    # On another base than its own, a difference may be one between two models, and not of training's making.
    is_named = last_name(adapter.base_model or base.label) == last_name(base.label)
    if not _list_changes(own, base.config) if own else is_named:
        for part, source in zip(text_configs(alike), text_configs(trained), strict=False):
            for key in list(filter(_POSITIONS.fullmatch, part)):
                del part[key]
            part |= {key: value for key, value in source.items() if _POSITIONS.fullmatch(key)}
    hint = f"If training used this {MODEL_CONFIG}, put it into a copy of the base, and merge into that."
    _doubt_changes(adapter.checkpoint, _list_changes(trained, alike), hint)
    if config != base.config:
        note(Code.CONFIG_UPDATED, f"the RoPE settings and the context length are those of {adapter.label}")
    return config


def doubt_tuned_config(tuned: Checkpoint, base: Part) -> None:
    """An adapter cannot carry a config, so the model that it stands for must have the base's."""
    trained = _read_config([tuned.folder] if tuned.owns_folder else [])
    if trained.get("model_type") == base.config.get("model_type", ""):
        hint = f"No adapter holds a config. Put this {MODEL_CONFIG} into a copy of the base, and name that."
        _doubt_changes(tuned, _list_changes(trained, base.config), hint)


def _doubt_changes(checkpoint: Checkpoint, changes: list[str], hint: str) -> None:
    if changes:
        message = f"the {MODEL_CONFIG} of {checkpoint.label} is not the base's"
        doubt(Code.CONFIG_DIFFERS, message, hint, changes)


def _list_changes(new: Config, old: Config) -> list[str]:
    """The fields that differ and may bear on what a model computes, however each release spells them."""
    if not any(compare_configs(new, old, _SETTLED_ELSEWHERE)):
        return []
    # transformers keeps the fields that it does not know, and only a model's own code can read them.
    defaults = fill_in_config({"model_type": new.get("model_type")})
    known = None if "auto_map" in new or len(defaults) == 1 else defaults
    found = compare_configs(fill_in_config(new), fill_in_config(old), _SETTLED_ELSEWHERE, known)
    return [f"{field} is {value}, and {before} in the base" for field, value, before in found]
