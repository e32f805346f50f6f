"""Which layers count as linear, against the ones that transformers replaces."""

import bitsandbytes as bnb
import pytest
import torch
import transformers as tf
from transformers.integrations import replace_with_bnb_linear
from transformers.quantizers.base import HfQuantizer

from adapterctl.architectures.base import Base
from adapterctl.architectures.language.linear_layers import layers_of

FAMILIES = {
    tf.AutoModelForCausalLM: "opt bloom mixtral qwen2_moe deepseek_v32 llama4_text phimoe gpt_oss mamba",
    tf.AutoModelForImageTextToText: "llava qwen2_5_vl gemma3 blip-2",
    tf.AutoModelForMaskedLM: "albert deberta-v2 distilbert",
}
CLASS_OF = {family: model_class for model_class, names in FAMILIES.items() for family in names.split()}


@pytest.mark.parametrize("family", CLASS_OF)
def test_linear_layers_are_those_that_transformers_quantizes(family):
    config = tf.AutoConfig.for_model(family)
    with torch.device("meta"):
        model = CLASS_OF[family].from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    skipped = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    replace_with_bnb_linear(model, skipped, tf.BitsAndBytesConfig(load_in_4bit=True))
    expected = {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, bnb.nn.Linear4bit)}
    assert expected and set(layers_of(Base(None, config.to_dict(), {}), shapes).linear) == expected
