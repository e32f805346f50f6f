"""A tiny denoiser of each family, as diffusers builds it and as a single file that diffusers converts.

Our rules only suggest the single file's names and shapes. Its values are random, and diffusers' own converter
decides what they mean.
"""

import copy
import functools
import re
from dataclasses import dataclass, field
from unittest import mock

import diffusers
import torch
from diffusers.loaders import lora_conversion_utils, lora_pipeline
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from adapterctl.architectures.diffusion.registry import get_denoiser
from adapterctl.architectures.diffusion.rules import find_owner


@dataclass
class Tiny:
    model: str
    loader: str
    config: dict
    lora_converter: str | None = None
    """For a model that diffusers does not read from a single file."""
    only_native: dict = field(default_factory=dict)
    """Tensors that the converter expects, and drops."""


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 8}
_FLUX = _HEADS | {"num_layers": 2, "num_single_layers": 1, "in_channels": 4, "joint_attention_dim": 12}
_ROPE = {"axes_dims_rope": (2, 2, 4)}
_ROPE_4 = {"axes_dims_rope": (2, 2, 2, 2), "in_channels": 4}
_WAN = _HEADS | {
    "num_layers": 2,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 12,
    "freq_dim": 6,
    "ffn_dim": 20,
}
_LTX = _HEADS | {
    "num_layers": 2,
    "in_channels": 4,
    "out_channels": 4,
    "cross_attention_dim": 16,
    "caption_channels": 12,
}
_COSMOS = _HEADS | {
    "attention_head_dim": 12,
    "num_layers": 2,
    "in_channels": 4,
    "out_channels": 4,
    "text_embed_dim": 12,
    "adaln_lora_dim": 6,
    "max_size": (4, 8, 8),
}
# fmt: off
FAMILIES = {
    "flux": Tiny("FluxTransformer2DModel", "Flux", _FLUX | _ROPE | {
        "pooled_projection_dim": 10, "guidance_embeds": True}),
    "chroma": Tiny("ChromaTransformer2DModel", "Flux", _FLUX | _ROPE | {
        "approximator_num_channels": 8, "approximator_hidden_dim": 10, "approximator_layers": 2}),
    "flux2": Tiny("Flux2Transformer2DModel", "Flux2", _FLUX | _ROPE_4 | {"timestep_guidance_channels": 6}),
    "flux3": Tiny("Flux3Transformer2DModel", "Flux3", _FLUX | _ROPE_4 | {
        "num_layers": 1, "cond_in_channels": 6, "timestep_channels": 6, "flow_map": True}),
    "sd3": Tiny("SD3Transformer2DModel", "SD3", _HEADS | {
        "num_layers": 2, "sample_size": 4, "in_channels": 4, "out_channels": 4, "joint_attention_dim": 12,
        "caption_projection_dim": 16, "pooled_projection_dim": 10, "pos_embed_max_size": 4,
        "dual_attention_layers": (0,), "qk_norm": "rms_norm"}),
    "auraflow": Tiny("AuraFlowTransformer2DModel", "AuraFlow", _HEADS | {
        "num_mmdit_layers": 1, "num_single_dit_layers": 1, "sample_size": 4, "joint_attention_dim": 12,
        "caption_projection_dim": 16, "pos_embed_max_size": 4}),
    "qwen-image": Tiny("QwenImageTransformer2DModel", "QwenImage", _HEADS | _ROPE | {
        "num_layers": 2, "in_channels": 4, "out_channels": 1, "joint_attention_dim": 12}),
    "qwen-image-21": Tiny("QwenImage21Transformer2DModel", "QwenImage", _HEADS | _ROPE | {
        "num_layers": 2, "in_channels": 4, "out_channels": 4, "context_in_dim": 12}),
    "z-image": Tiny("ZImageTransformer2DModel", "ZImage", {
        "dim": 16, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 2, "n_kv_heads": 2, "in_channels": 4,
        "cap_feat_dim": 12, "axes_dims": [2, 2, 4], "axes_lens": [8, 8, 8]}),
    "lumina2": Tiny("Lumina2Transformer2DModel", "Lumina2", {
        "hidden_size": 24, "num_layers": 2, "num_refiner_layers": 1, "num_attention_heads": 3,
        "num_kv_heads": 1, "in_channels": 4, "multiple_of": 4, "cap_feat_dim": 12,
        "axes_dim_rope": (2, 2, 4), "axes_lens": (8, 8, 8)}),
    "ideogram4": Tiny("Ideogram46Transformer2DModel", "Ideogram46", _HEADS | {
        "num_layers": 2, "in_channels": 4, "intermediate_size": 20, "adaln_dim": 6, "llm_features_dim": 12,
        "ref_in_channels": 8, "mrope_section": (2, 1, 1)}),
    "ernie-image": Tiny("ErnieImageTransformer2DModel", "ErnieImage", {
        "hidden_size": 16, "num_attention_heads": 2, "num_layers": 2, "ffn_hidden_size": 20,
        "in_channels": 4, "out_channels": 4, "text_in_dim": 12, "rope_axes_dim": (2, 2, 4)}),
    "krea2": Tiny("Krea2Transformer2DModel", "Krea2", _HEADS | _ROPE | {
        "num_layers": 2, "in_channels": 4, "num_key_value_heads": 1, "intermediate_size": 20,
        "timestep_embed_dim": 6, "text_hidden_dim": 12, "num_text_layers": 3, "text_num_attention_heads": 2,
        "text_num_key_value_heads": 2, "text_intermediate_size": 10, "num_layerwise_text_blocks": 1,
        "num_refiner_text_blocks": 1}),
    "hidream": Tiny("HiDreamImageTransformer2DModel", "HiDreamImage", _HEADS | {
        "num_layers": 1, "num_single_layers": 1, "patch_size": 2, "in_channels": 4, "text_emb_dim": 10,
        "caption_channels": [12, 6], "num_routed_experts": 2, "axes_dims_rope": (4, 2, 2),
        "llama_layers": (0, 1)}),
    "sana": Tiny("SanaTransformer2DModel", "Sana", _HEADS | {
        "num_layers": 2, "in_channels": 4, "out_channels": 4, "num_cross_attention_heads": 2,
        "cross_attention_head_dim": 8, "cross_attention_dim": 16, "caption_channels": 12},
        only_native={"pos_embed": (1,), "y_embedder.y_embedding": (1,)}),
    "wan": Tiny("WanVACETransformer3DModel", "Wan", _WAN | {
        "image_dim": 10, "added_kv_proj_dim": 16, "vace_layers": [0], "vace_in_channels": 6}),
    "helios": Tiny("HeliosTransformer3DModel", "Helios", _WAN | {"rope_dim": (4, 2, 2)}, "wan"),
    "hunyuan-video": Tiny("HunyuanVideoTransformer3DModel", "HunyuanVideo", _HEADS | {
        "num_layers": 2, "num_single_layers": 1, "num_refiner_layers": 1, "in_channels": 4, "out_channels": 4,
        "text_embed_dim": 12, "pooled_projection_dim": 10, "rope_axes_dim": (2, 2, 4)}),
    "ltx": Tiny("LTXVideoTransformer3DModel", "LTXVideo", _LTX),
    "ltx2": Tiny("LTX2VideoTransformer3DModel", "LTX2", _LTX | {
        "num_layers": 1, "audio_in_channels": 6, "audio_out_channels": 6, "audio_num_attention_heads": 2,
        "audio_attention_head_dim": 4, "audio_cross_attention_dim": 8}),
    "mochi": Tiny("MochiTransformer3DModel", "Mochi1", _HEADS | {
        "num_layers": 2, "pooled_projection_dim": 8, "in_channels": 4, "text_embed_dim": 24,
        "time_embed_dim": 6}),
    "cosmos1": Tiny("CosmosTransformer3DModel", "Cosmos", _COSMOS),
    "cosmos2": Tiny("CosmosTransformer3DModel", "Cosmos", _COSMOS | {"extra_pos_embed_type": None}),
    "anima": Tiny("CosmosTransformer3DModel", "Anima", _COSMOS | {"extra_pos_embed_type": None}),
    "minimax-h3": Tiny("MiniMaxH3Transformer3DModel", "MiniMaxH3", _HEADS | {
        "hidden_size": 10, "num_layers": 2, "num_refiner_layers": 1, "ffn_dim": 20, "in_channels": 4,
        "audio_in_channels": 6, "text_dim": 12, "freq_dim": 6, "time_embed_hidden_dim": 10,
        "time_embed_dim": 8, "rope_freq_dim": 1}),
    "ace-step": Tiny("AceStepTransformer1DModel", "AceStep", {
        "hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 2,
        "num_key_value_heads": 1, "head_dim": 8, "in_channels": 6, "audio_acoustic_hidden_dim": 2},
        "ace_step"),
}
# fmt: on


@functools.cache
def _build(name, **settings):
    torch.manual_seed(0)
    return getattr(diffusers, FAMILIES[name].model)(**FAMILIES[name].config | settings).eval()


@functools.cache
def single_file(name, **settings):
    """Random tensors under the makers' names."""
    family, state, tensors = get_denoiser(name), _build(name, **settings).state_dict(), {}
    generator = torch.Generator().manual_seed(1)
    for key, tensor in state.items():
        module = find_owner(key)
        leaf, rules = key[len(module) :], family.list_rules_for_module(module)
        rule = next((rule for rule in rules if rule.native.endswith(".scale")), rules[0])
        if name == "hunyuan-video":
            rule = rules[0]
        rows = sum(len(state[part + leaf]) for part in rule.modules)
        shape = (tensor.numel(),) if rule.native.endswith(".mod.lin") else (rows, *tensor.shape[1:])
        native = rule.native if rule.native.endswith(".scale") else rule.native + leaf
        tensors[native] = torch.randn(shape, generator=generator)
    return tensors | {key: torch.zeros(shape) for key, shape in FAMILIES[name].only_native.items()}


def convert(name, tensors):
    """diffusers' tensors for `tensors`. Where it converts only LoRAs, those of the blocks' layers."""
    tiny = FAMILIES[name]
    if tiny.lora_converter:
        return _convert_as_lora(name, tensors)
    root = "net." if tiny.model.startswith("Cosmos") else ""
    tensors = {root + key: tensor.clone() for key, tensor in tensors.items()}
    function = SINGLE_FILE_LOADABLE_CLASSES[tiny.model]["checkpoint_mapping_fn"]
    if name == "mochi":  # The converter counts on 48 blocks, of which only the last differs.
        first = {key: tensor for key, tensor in tensors.items() if key.startswith("blocks.0.")}
        tensors = {re.sub(r"^blocks\.1\.", "blocks.47.", key): tensor for key, tensor in tensors.items()}
        tensors |= {key.replace("0", str(n), 1): t for key, t in first.items() for n in range(1, 47)}
    if name == "cosmos1":  # The converter looks for this generation's names after it has taken them all out.
        tensors = _Kept(tensors)
    with real_widths():
        state = function(checkpoint=tensors, config=tiny.config)
    if name == "mochi":
        state = {k.replace(".47.", ".1."): t for k, t in state.items() if not re.match(r"\w+\.(?!0|47)\d", k)}
    return state


class _Kept(dict):
    pop = dict.get


def real_widths():
    """Several converters cut fused weights at the sizes of the real model."""
    split = torch.split

    def split_in_proportion(tensor, sizes, dim=0):
        shares = (1, 1, 1, 4) if len(sizes) == 4 else sizes
        return split(tensor, [len(tensor) * share // sum(shares) for share in shares])

    return mock.patch("torch.split", split_in_proportion)


def _convert_as_lora(name, tensors):
    function = getattr(
        lora_conversion_utils, f"_convert_non_diffusers_{FAMILIES[name].lora_converter}_lora_to_diffusers"
    )
    lora = {}
    for key, tensor in tensors.items():
        if tensor.ndim == 2 and re.search(r"(blocks|layers)\.\d.*\.weight", key):
            stem = key.removesuffix(".weight")
            stem = stem.removeprefix("decoder.") if name == "ace-step" else f"diffusion_model.{stem}"
            lora |= {f"{stem}.lora_A.weight": torch.ones(1, 1), f"{stem}.lora_B.weight": tensor}
    converted = function(lora).items()
    return {k.removeprefix("transformer.").replace(".lora_B", ""): t for k, t in converted if ".lora_B" in k}


@functools.cache
def _build_from_single_file(name):
    model = copy.deepcopy(_build(name))
    result = model.load_state_dict(convert(name, single_file(name)), strict=not FAMILIES[name].lora_converter)
    assert not result.unexpected_keys
    return model


def pipeline(name):
    """A pipeline of the family's LoRA loader and a fresh copy of its denoiser."""
    loader = getattr(lora_pipeline, f"{FAMILIES[name].loader}LoraLoaderMixin")

    class Pipeline(diffusers.DiffusionPipeline, loader):
        text_encoder = text_encoder_2 = transformer_2 = connectors = text_conditioner = transformer_ref = None

        def __init__(self, transformer):
            self.register_modules(transformer=transformer)

    return Pipeline(copy.deepcopy(_build_from_single_file(name)))


def fuse_with_diffusers(name, file):
    """The denoiser's tensors after `load_lora_weights` and `fuse_lora`."""
    pipe = pipeline(name)
    with real_widths():
        pipe.load_lora_weights(file.parent, weight_name=file.name)
    pipe.fuse_lora(components=["transformer"])
    pipe.unload_lora_weights()
    return pipe.transformer.state_dict()
