"""Tiny vision-language models, trained as ms-swift's `lora_llm` trains: LoRA and a whole tower."""

import copy
import re

import peft
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.support.models import disturb, lora

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKEN = 40
TOWERS = {
    "llava": ("model.vision_tower", "model.multi_modal_projector"),
    "qwen2_vl": ("model.visual",),
    "idefics3": ("model.vision_model", "model.connector"),
}
LANGUAGE_LAYERS = r".*(language|text)_model\..*\.(q_proj|v_proj|up_proj)"
# The tower is as wide as the language model, so that shapes cannot tell their layers apart.
_TEXT = {
    "vocab_size": 48,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_multimodal(family):
    torch.manual_seed(0)
    if family == "llava":
        sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = tf.LlavaConfig(
            vision_config=tf.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
            text_config=tf.LlamaConfig(**_TEXT),
            image_token_index=IMAGE_TOKEN,
            vision_feature_layer=-1,
        )
        model = tf.LlavaForConditionalGeneration(config)
    else:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
        config = tf.Qwen2VLConfig(
            vision_config={"depth": 2, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2},
            text_config={**_TEXT, "rope_parameters": rope},
            image_token_id=IMAGE_TOKEN,
            video_token_id=41,
            vision_start_token_id=42,
            vision_end_token_id=43,
        )
        model = tf.Qwen2VLForConditionalGeneration(config)
    disturb(model.parameters(), 0.05)
    return model.eval()


def smolvlm():
    """The real model in float32, and its inputs for one small image."""
    processor = tf.AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)
    processor.image_processor.max_image_size, processor.image_seq_len = {"longest_edge": 128}, 4
    image = Image.radial_gradient("L").resize((64, 64)).convert("RGB")
    inputs = processor(text="<image>What is this?", images=[image], return_tensors="pt")
    return tf.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32), inputs


def image_inputs(family):
    generator = torch.Generator().manual_seed(3)
    tokens = torch.tensor([[5, 42, *[IMAGE_TOKEN] * 4, 43, 7, 8]])
    if family == "llava":
        return {"input_ids": tokens, "pixel_values": torch.randn(1, 3, 8, 8, generator=generator)}
    return {
        "input_ids": tokens,
        "pixel_values": torch.randn(16, 24, generator=generator),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (tokens == IMAGE_TOKEN).int(),
    }


def image_logits(model, inputs=None):
    with torch.no_grad():
        return model(**(inputs or image_inputs(model.config.model_type))).logits.float()


def assert_sees_alike(model, live):
    torch.testing.assert_close(image_logits(model), image_logits(live), atol=1e-4, rtol=1e-4)


def tuned(model, size=0.1, in_place=False, **settings):
    """LoRA on the language model, unless `settings` say otherwise, and a changed tower and aligner."""
    torch.manual_seed(1)
    config = lora(**{"target_modules": LANGUAGE_LAYERS, **settings})
    live = peft.get_peft_model(model if in_place else copy.deepcopy(model), config)
    if not config.modules_to_save:
        for name in TOWERS[model.config.model_type]:
            live.get_base_model().get_submodule(name).requires_grad_(True)
    disturb((parameter for parameter in live.parameters() if parameter.requires_grad), size)
    return live.eval()


def save_whole(live, folder):
    """The wrapped model's state dict, as a trainer that knows nothing of peft saves it."""
    live.peft_config["default"].save_pretrained(folder)
    save_file({name: t.clone() for name, t in live.state_dict().items()}, folder / "model.safetensors")
    return folder


def save_with_tower(live, folder):
    """An adapter, and every trained tensor under the tower in `vit.safetensors`."""
    live.save_pretrained(folder)
    prefixes = [f".{prefix}." for prefix in TOWERS[live.config.model_type]]
    tower = {n: p.detach() for n, p in live.named_parameters() if any(prefix in n for prefix in prefixes)}
    save_file(tower, folder / "vit.safetensors", {"format": "pt"})
    return folder


def load_with_tower(model, folder):
    """What ms-swift's loader does, but failing on a name that it would skip."""
    loaded = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)
    assert not loaded.load_state_dict(load_file(folder / "vit.safetensors"), strict=False).unexpected_keys
    return loaded.eval()


def respell(file, *rules):
    """Renames the tensors of a file by regular expressions."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for old, new in rules:
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    save_file(tensors, file, {"format": "pt"})
