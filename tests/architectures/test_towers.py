import peft
import pytest
import torch
import transformers as tf
from transformers.core_model_loading import revert_weight_conversion

from adapterctl.architectures.language.towers import find_towers

# The families that transformers can build from a default config.
NATIVE = (
    "qwen2_vl qwen2_5_vl qwen3_vl qwen3_5 glm4v qwen2_5_omni_thinker qwen3_omni_moe_thinker llava llava_next "
    "paligemma gemma3 mistral3 internvl mllama llama4 idefics3 smolvlm deepseek_vl "
    "qwen3_vl_moe qwen3_5_moe glm4v_moe llava_next_video llava_onevision vipllava idefics2"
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
    parameters = dict(model.named_parameters())
    names = list(parameters)
    towers = find_towers(names, model_type)

    assert towers.source == "model_type" and towers.towers and towers.aligners
    language = {
        id(p) for module in (model.get_decoder(), model.get_output_embeddings()) for p in module.parameters()
    }
    others = {name for name, p in model.named_parameters() if id(p) not in language} - {"model.image_newline"}
    assert set(filter(towers.holds, names)) == others
    assert set(filter(find_towers(names).holds, names)) == others

    # transformers saves most families under the names of an earlier generation.
    saved = revert_weight_conversion(model, {name: model.get_parameter(name) for name in others})
    saved_language = revert_weight_conversion(
        model, {n: p for n, p in parameters.items() if id(p) in language}
    )
    assert set(
        filter(find_towers([*saved, *saved_language], model_type).holds, {**saved, **saved_language})
    ) == set(saved)

    wrapped = torch.nn.DataParallel(
        peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "qkv"]))
    )
    now = {name: id(p) for name, p in wrapped.named_parameters() if "lora_" not in name}
    held = filter(find_towers(now, model_type.upper()).holds, now)
    assert {now[name] for name in held} == {id(parameters[name]) for name in others}


def test_an_adapters_name_is_no_tower():
    names = ["lm_head.lora_A.vision.weight", "model.layers.0.visual.weight", "model.image_encoder.0.weight"]
    assert find_towers(names).towers == ("model.image_encoder",)
