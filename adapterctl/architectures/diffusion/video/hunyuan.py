"""HunyuanVideo. Its native names are Tencent's, which ComfyUI turns into Flux's as it loads a model."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.image import flux
from adapterctl.architectures.diffusion.rules import TIMESTEP_MLP, alias, fuse, keep, nest, rename

_REFINER = ("txt_in.individual_token_refiner.blocks.*", "context_embedder.token_refiner.refiner_blocks.*")
_DOUBLE = ("double_blocks.*", "transformer_blocks.*")
_SINGLE = ("single_blocks.*", "single_transformer_blocks.*")
_TIMESTEPS = {
    "time_in": "time_text_embed.timestep_embedder",
    "guidance_in": "time_text_embed.guidance_embedder",
    "txt_in.t_embedder": "context_embedder.time_text_embed.timestep_embedder",
}
_TEXT = ("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder")
_MLP = (rename("fc1", "net.0.proj"), rename("fc2", "net.2"))

_TENCENT_DOUBLE = (
    fuse("img_attn_qkv", *flux.QKV),
    fuse("txt_attn_qkv", *flux.ADDED_QKV),
    rename("img_attn_proj", "attn.to_out.0"),
    rename("txt_attn_proj", "attn.to_add_out"),
    *nest("img_mlp", "ff", _MLP),
    *nest("txt_mlp", "ff_context", _MLP),
    rename("img_mod.linear", "norm1.linear"),
    rename("txt_mod.linear", "norm1_context.linear"),
)
_TENCENT_REFINER = (
    fuse("self_attn_qkv", *flux.QKV),
    rename("self_attn_proj", "attn.to_out.0"),
    *nest("mlp", "ff", _MLP),
)
_TENCENT_IN_COMFY = (
    *nest(*_DOUBLE, _TENCENT_DOUBLE),
    *nest(*_SINGLE, [rename("modulation.linear", "norm.linear")]),
    *nest(*_REFINER, _TENCENT_REFINER),
)
_TENCENT_ONLY = (
    *nest(*_DOUBLE, (rename(f"img_attn_{part}_norm", f"attn.norm_{part}") for part in "qk")),
    *nest(*_DOUBLE, (rename(f"txt_attn_{part}_norm", f"attn.norm_added_{part}") for part in "qk")),
    *nest(*_SINGLE, (rename(f"{part}_norm", f"attn.norm_{part}") for part in "qk")),
    *(rule for native, name in _TIMESTEPS.items() for rule in nest(native, name, TIMESTEP_MLP)),
    *nest(*_TEXT, keep("linear_1", "linear_2")),
)
_COMFY_REFINER = (
    fuse("self_attn.qkv", *flux.QKV),
    rename("self_attn.proj", "attn.to_out.0"),
    rename("mlp.0", "ff.net.0.proj"),
    rename("mlp.2", "ff.net.2"),
    rename("adaLN_modulation.1", "norm_out.linear"),
    *keep("norm1", "norm2"),
)

HUNYUAN_VIDEO = Denoiser(
    "HunyuanVideo",
    (
        *alias(_TENCENT_IN_COMFY, "dotted"),
        *alias(_TENCENT_ONLY),
        *nest(*_DOUBLE, (*flux.DOUBLE_BLOCK, *flux.DOUBLE_MODULATION)),
        *nest(*_SINGLE, (*flux.SINGLE_BLOCK, flux.SINGLE_MODULATION)),
        *nest(*_REFINER, _COMFY_REFINER),
        *(rule for native, name in _TIMESTEPS.items() for rule in nest(native, name, flux.EMBEDDER)),
        *nest(*_TEXT, flux.EMBEDDER),
        *nest("vector_in", "time_text_embed.text_embedder", flux.EMBEDDER),
        rename("txt_in.input_embedder", "context_embedder.proj_in"),
        rename("img_in.proj", "x_embedder.proj"),
        rename("final_layer.linear", "proj_out"),
        flux.LAST_MODULATION,
    ),
    name="hunyuan-video",
    classes="HunyuanVideo(Framepack)?Transformer",
    in_header=r"hunyuanvideo(?!15)",
    stacks=flux.STACKS,
    releases={3072: (20, 40)},
    encoders={"text_encoder": "llm", "text_encoder_2": "clip_l"},
    comfy_reads_natives=("transformer.",),
    diffusers_reads=(
        Reads(
            r"(diffusion_model\.|transformer\.)?"
            r"(double_blocks\.\d+\.\w+(_qkv|_proj|\.fc\d|\.linear)"
            r"|single_blocks\.\d+\.(linear\d|modulation\.linear))$",
            PEFT_ENDING,
            per_block=3,
        ),
    ),
)
