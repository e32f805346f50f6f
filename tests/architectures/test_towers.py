import pytest
import torch
import transformers as tf

from adapterctl.architectures.language.towers import PREFIXES, find_towers

# The families that transformers can build from a default config.
NATIVE = (
    "qwen2_vl qwen2_5_vl qwen3_vl qwen3_5 glm4v qwen2_5_omni_thinker qwen3_omni_moe_thinker llava llava_next "
    "paligemma gemma3 mistral3 internvl mllama llama4 idefics3 smolvlm deepseek_vl"
)


@pytest.mark.parametrize("model_type", NATIVE.split())
def test_the_table_agrees_with_transformers(model_type):
    config = tf.AutoConfig.for_model(model_type)
    for part in (getattr(config, name) for name in config.sub_configs):
        for field in ("num_hidden_layers", "depth", "encoder_layers"):
            if isinstance(vars(part).get(field), int):
                setattr(part, field, 1)
    with torch.device("meta"):
        model = getattr(tf, type(config).__name__.removesuffix("Config") + "ForConditionalGeneration")(config)
    names = [name for name, _ in model.named_parameters()]
    towers = find_towers(names, model_type)

    assert towers.source == "model_type" and towers.towers and towers.aligners
    language = {
        id(p) for module in (model.get_decoder(), model.get_output_embeddings()) for p in module.parameters()
    }
    others = {name for name, p in model.named_parameters() if id(p) not in language} - {"model.image_newline"}
    assert set(filter(towers.holds, names)) == others
    assert set(filter(find_towers(names).holds, names)) == others


@pytest.mark.parametrize("model_type", PREFIXES)
@pytest.mark.parametrize("level", ["", "model.", "module.base_model.model.model."])
def test_each_family_splits_in_any_generation_and_wrapper(model_type, level):
    parts = {f"{level}layers.0.visual_gate.weight": "language"}
    for part, prefixes in zip(("tower", "aligner"), PREFIXES[model_type], strict=True):
        parts |= {f"{level}{prefix}.0.weight": part for prefix in prefixes}
    towers = find_towers(parts, model_type.upper())
    assert {name: towers.part_of(name) for name in parts} == parts


def test_an_adapters_name_is_no_tower():
    names = ["lm_head.lora_A.vision.weight", "model.layers.0.visual.weight", "model.image_encoder.0.weight"]
    assert find_towers(names).towers == ("model.image_encoder",)
