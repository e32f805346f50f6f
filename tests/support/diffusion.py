"""Tiny random diffusers pipelines, LoRAs trained onto them with peft, and what they compute."""

import copy
import functools
import re

import diffusers
import peft
import torch
import transformers as tf

from tests.support.models import disturb

diffusers.utils.logging.disable_progress_bar()
tf.utils.logging.disable_progress_bar()

MODELS = ("unet", "transformer", "text_encoder", "text_encoder_2")
# peft's time grows with the square of the layers. This leaves each block, and each kind of layer somewhere.
_LEFT_OUT = re.compile(
    r"(down|up)_blocks.*(attn2|ff\.|to_[kv]|to_out|proj_out|conv2|time_emb_proj|transformer_blocks\.1)|text_projection"
)
_PATTERNS = {
    "rank_pattern": {"to_k": 3, "k_proj": 3, "conv2": 1},
    "alpha_pattern": {"to_v": 1, "v_proj": 1, "proj_mlp": 3, "conv1": 3},
}
_UNETS = {
    "sd": {
        "block_out_channels": (8, 12),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "cross_attention_dim": 16,
    },
    "sdxl": {
        "block_out_channels": (8, 12),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "cross_attention_dim": 40,
        "transformer_layers_per_block": (1, 2),
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 4,
        "projection_class_embeddings_input_dim": 6 * 4 + 10,
    },
}


def pipeline(family, **settings):
    """A fresh copy of the `sd`, `sdxl` or `flux` pipeline. `settings` go to its denoiser."""
    return copy.deepcopy(_built(family, **settings))


@functools.cache
def _built(family, **settings):
    torch.manual_seed(0)
    absent = {"vae": None, "tokenizer": None}
    clip = _clip(tf.CLIPTextModel, 16)
    if family == "flux":
        sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
        inputs = {"in_channels": 4, "joint_attention_dim": 12, "pooled_projection_dim": 16}
        transformer = diffusers.FluxTransformer2DModel(
            num_layers=2, num_single_layers=2, guidance_embeds=True, **sizes, **inputs, **settings
        )
        t5 = tf.T5EncoderModel(
            tf.T5Config(vocab_size=20, d_model=12, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
        )
        made = diffusers.FluxPipeline(
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
            transformer=transformer,
            text_encoder=clip,
            text_encoder_2=t5,
            tokenizer_2=None,
            **absent,
        )
    else:
        shared = {"sample_size": 8, "norm_num_groups": 4, "attention_head_dim": 2}
        unet = diffusers.UNet2DConditionModel(**shared | _UNETS[family] | settings)
        parts = {
            "unet": unet,
            "text_encoder": clip,
            "scheduler": diffusers.EulerDiscreteScheduler(steps_offset=1),
        }
        if family == "sd":
            checker = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
            made = diffusers.StableDiffusionPipeline(**parts, **absent, **checker)
        else:
            second = _clip(tf.CLIPTextModelWithProjection, 24)
            made = diffusers.StableDiffusionXLPipeline(
                **parts, **absent, text_encoder_2=second, tokenizer_2=None
            )
    for model in models(made).values():
        disturb(model.eval().parameters(), 0.02)
    made.set_progress_bar_config(disable=True)
    return made


def _clip(model_class, width):
    sizes = {"hidden_size": width, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": 20, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 2}
    return model_class(tf.CLIPTextConfig(**sizes, **tokens, projection_dim=10))


def models(pipe):
    return {name: model for name in MODELS if (model := getattr(pipe, name, None)) is not None}


def layers(model):
    kinds = (torch.nn.Linear, torch.nn.Conv2d)
    return [name for name, module in model.named_modules() if isinstance(module, kinds)]


def train(pipe, keep=lambda name: True, **settings):
    """Puts a LoRA with mixed ranks and alphas on the layers that `keep` accepts. Returns the configs."""
    torch.manual_seed(1)
    configs = {}
    for component, model in models(pipe).items():
        targets = [
            name for name in layers(model) if keep(f"{component}.{name}") and not _LEFT_OUT.search(name)
        ]
        if targets and not isinstance(model, tf.T5EncoderModel):
            present = {name.rpartition(".")[2] for name in targets}
            mixed = {
                field: {name: value for name, value in pattern.items() if name in present}
                for field, pattern in _PATTERNS.items()
            }
            config = peft.LoraConfig(r=2, lora_alpha=5, target_modules="|".join(targets), **mixed | settings)
            peft.inject_adapter_in_model(config, model)
            disturb((p for name, p in model.named_parameters() if "lora_" in name), 0.04)
            configs[component] = config
    return configs


def save_lora(pipe, configs, folder):
    """As diffusers' training scripts do."""
    arguments = {}
    for component, config in configs.items():
        arguments[f"{component}_lora_layers"] = peft.get_peft_model_state_dict(getattr(pipe, component))
        arguments[f"{component}_lora_adapter_metadata"] = config.to_dict()
    type(pipe).save_lora_weights(folder, **arguments)
    return folder


def with_lora(family, path, **settings):
    """A fresh pipeline, with the file or the one file in the folder loaded by diffusers."""
    file = path if path.is_file() else next(path.glob("*.safetensors"))
    pipe = pipeline(family, **settings)
    pipe.load_lora_weights(file.parent, weight_name=file.name)
    return pipe


def load_pipeline(family, folder):
    absent = {name: None for name, part in _built(family).components.items() if part is None}
    pipe = type(_built(family)).from_pretrained(folder, **absent)
    pipe.set_progress_bar_config(disable=True)
    return pipe


@torch.no_grad()
def output(pipe):
    """The latents after one step, from a prompt that has been through every text encoder."""
    tokens = torch.tensor([[0, 5, 7, 9, 2]])
    arguments = {"num_inference_steps": 1, "output_type": "latent", "generator": torch.manual_seed(3)}
    first = pipe.text_encoder(tokens)
    second = pipe.text_encoder_2(tokens) if hasattr(pipe, "text_encoder_2") else None
    if isinstance(pipe, diffusers.FluxPipeline):
        prompt = {"prompt_embeds": second.last_hidden_state, "pooled_prompt_embeds": first.pooler_output}
    elif second is None:
        prompt = {"prompt_embeds": first.last_hidden_state, "guidance_scale": 1}
    else:
        states = torch.cat([first.last_hidden_state, second.last_hidden_state], -1)
        prompt = {"prompt_embeds": states, "pooled_prompt_embeds": second.text_embeds, "guidance_scale": 1}
    return pipe(height=64, width=64, **prompt, **arguments).images


def assert_same_output(pipe, expected):
    wanted = output(expected)
    assert (output(pipe) - wanted).abs().max() < 2e-5 * wanted.abs().max()


def deltas(pipe):
    """Each non-zero update that peft's layers hold."""
    found = {
        f"{component}.{name}": layer.get_delta_weight(layer.active_adapters[0])
        for component, model in models(pipe).items()
        for name, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }
    return {name: delta for name, delta in found.items() if delta.any()}
