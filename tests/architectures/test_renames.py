"""The tables of names, against the installed transformers' models on the meta device."""

import peft
import pytest
import torch
import transformers as tf
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from adapterctl.architectures.base import Base
from adapterctl.architectures.language.renames import RULES, renamer
from adapterctl.binding.loaded_names import BACKBONE_OF, LoadedNames
from adapterctl.binding.lookup import Lookup
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.tensors import views
from adapterctl.tensors.dtypes import F32
from tests.support.files import read_json, read_tensors
from tests.support.multimodal import tiny_multimodal

_CLASSES = {
    "clip_text_model": "CLIPTextModel",
    "siglip_text_model": "SiglipTextModel",
    **modeling_auto.MODEL_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "vit_msn": "ViTMSNModel",
    "video_llava": "VideoLlavaForConditionalGeneration",
}


def model_class(model_type):
    name = _CLASSES[model_type]
    return getattr(tf, name if isinstance(name, str) else name[0])


def base_with(names, **config):
    tensors = {name: views.zeros(F32, (1, 1)) for name in names}
    return Base(Checkpoint("base", "safetensors", tensors), config, tensors)


def meta_model(cls):
    config = cls.config_class()
    if config.model_type == "aya_vision":  # Its default does not divide the width.
        config.vision_config.num_attention_heads = 16
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part.model_type not in ("swin", "gemma3n_text"):
            for field in vars(part).keys() & {"num_hidden_layers", "depth"}:
                setattr(part, field, 2)
    with torch.device("meta"):
        return cls(config)


def loaded_names(model, stored):
    base = base_with(stored, model_type=model.config.model_type, architectures=[type(model).__name__])
    lookup = Lookup(base)
    names = LoadedNames(lookup)
    return {names.tensor(lookup.memory_name(name)) for name in stored}


@pytest.mark.parametrize("model_type", RULES)
def test_names_in_files_lead_to_the_names_in_memory_and_those_stay(model_type):
    model = meta_model(model_class(model_type))
    in_memory = {name: p for name, p in model.named_parameters() if ".experts." not in name}
    stored = revert_weight_conversion(model, dict(in_memory))
    assert loaded_names(model, stored) == in_memory.keys() == loaded_names(model, in_memory)


def test_clip_with_a_projection_keeps_its_level():
    model = meta_model(tf.CLIPTextModelWithProjection)
    assert loaded_names(model, model.state_dict()) == model.state_dict().keys()


def test_each_backbone_prefix_is_transformers_own():
    assert {name: model_class(name).base_model_prefix for name in BACKBONE_OF} == BACKBONE_OF


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ((4, 51), "vision_tower.vision_model.encoder.layers.0.mlp.fc1"),
        ((5, 5), "model.vision_tower.vision_model.encoder.layers.0.mlp.fc1"),
        ((5, 6), "model.vision_tower.encoder.layers.0.mlp.fc1"),
    ],
)
def test_an_older_release_gets_its_own_names(version, expected):
    rename = renamer(base_with([], model_type="llava"), version)
    assert rename("vision_tower.vision_model.encoder.layers.0.mlp.fc1") == expected


@pytest.mark.parametrize("model_type", ["llava", "qwen2_vl"])
def test_peft_finds_the_modules_of_a_saved_model_under_the_names_that_we_give(model_type, tmp_path):
    """These families' files differ from their names in memory, by rules that depend on the release."""
    model = tiny_multimodal(model_type)
    model.save_pretrained(tmp_path)
    stored = read_tensors(tmp_path)
    lookup = Lookup(base_with(stored, **read_json(tmp_path / "config.json")))
    names = LoadedNames(lookup)
    queries = {names.tensor(lookup.memory_name(name)): name for name in stored if "q_proj.weight" in name}
    assert queries and queries.keys().isdisjoint(stored)
    peft.get_peft_model(model, peft.LoraConfig(target_modules=[n.removesuffix(".weight") for n in queries]))
    for name, stored_name in queries.items():
        assert model.get_submodule(name.removesuffix(".weight")).base_layer.weight.equal(stored[stored_name])
