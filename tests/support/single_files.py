"""A tiny pipeline as one file under its original names. diffusers' converters read it back."""

from unittest import mock

import torch
from diffusers.loaders import single_file_utils as converters

from adapterctl.architectures.diffusion.denoisers.flux import FLUX
from adapterctl.architectures.diffusion.denoisers.stable_diffusion import UNET
from adapterctl.architectures.diffusion.registry import CLIP
from tests.support import diffusion as tiny

_DENOISER = "model.diffusion_model."
_CLIP = {"sd": "cond_stage_model.transformer.", "sdxl": "conditioner.embedders.0.transformer."}
_OPEN_CLIP = "conditioner.embedders.1.model."


def single_file(pipe):
    if hasattr(pipe, "transformer"):
        tensors = _through(FLUX, pipe.transformer.state_dict())
        return {name.replace("_norm.weight", "_norm.scale"): tensor for name, tensor in tensors.items()}
    state = pipe.unet.state_dict()
    layout = UNET.fit_to_model([name.rpartition(".")[0] for name in state])
    tensors = {}
    for name, tensor in state.items():
        module, _, leaf = name.rpartition(".")
        tensors[f"{_DENOISER}{layout.list_rules_for_module(module)[0].native}.{leaf}"] = tensor
    root = _CLIP["sd" if layout.has_one_text_encoder else "sdxl"]
    for name, tensor in pipe.text_encoder.state_dict().items():
        tensors[f"{root}text_model.{name.removeprefix('text_model.')}"] = tensor
    if not layout.has_one_text_encoder:
        for name, tensor in _through(CLIP, pipe.text_encoder_2.state_dict()).items():
            tensors[
                _OPEN_CLIP
                + name.replace(".attn.weight", ".attn.in_proj_weight").replace(
                    ".attn.bias", ".attn.in_proj_bias"
                )
            ] = tensor
    return tensors


def from_single_file(family, tensors):
    pipe = tiny.pipeline(family)
    if family == "flux":
        split = torch.split  # The converter has the real model's width built in.
        with mock.patch(
            "torch.split", lambda t, sizes, dim: split(t, [len(t) * s // sum(sizes) for s in sizes])
        ):
            state = converters.convert_flux_transformer_checkpoint_to_diffusers(tensors)
        pipe.transformer.load_state_dict(state)
        return pipe
    pipe.unet.load_state_dict(converters.convert_ldm_unet_checkpoint(tensors, pipe.unet.config))
    clip = converters.convert_ldm_clip_checkpoint(tensors)
    level = "" if hasattr(pipe.text_encoder, "text_model") else "text_model."
    pipe.text_encoder.load_state_dict({name.removeprefix(level): tensor for name, tensor in clip.items()})
    if family == "sdxl":
        state = converters.convert_open_clip_checkpoint(pipe.text_encoder_2, tensors, _OPEN_CLIP)
        assert not pipe.text_encoder_2.load_state_dict(state, strict=False).unexpected_keys
    return pipe


def _through(table, state):
    tensors = {}
    for name in state:
        module, _, leaf = name.rpartition(".")
        for layer in table.list_rules_for_module(module)[:1]:
            joined = torch.cat([state[f"{part}.{leaf}"] for part in layer.modules])
            is_swapped = layer.motion and len(layer.modules) == 1
            tensors[f"{layer.native}.{leaf}"] = joined.roll(len(joined) // 2, 0) if is_swapped else joined
    return tensors
