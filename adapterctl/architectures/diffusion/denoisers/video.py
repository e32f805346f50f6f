"""The families of video and audio models."""

from collections.abc import Mapping
from dataclasses import replace

from adapterctl.adapters.kinds.wrappers import interleaved
from adapterctl.adapters.update import Update
from adapterctl.architectures.diffusion.denoisers import flux
from adapterctl.architectures.diffusion.family import ANY_ENDING, PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import (
    FC_MLP,
    QKV,
    SAME_LINEARS,
    TIMESTEP_MLP,
    TWO_LINEARS,
    Fusion,
    InComfy,
    Rule,
    alias,
    attention,
    feed_forward,
    fuse,
    keep,
    linears,
    nest,
    parameter,
    rename,
    rename_each,
    swap,
    within,
)

# Wan 2.1 and 2.2 and the models that are built on them, whose native names are Alibaba's.
_WAN_ATTENTION = attention("{}", "o", "norm_{}")
_IMAGE_ATTENTION = rename_each({"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"})
_WAN_BLOCK = (
    *nest("self_attn", "attn1", _WAN_ATTENTION),
    *nest("cross_attn", "attn2", (*_WAN_ATTENTION, *_IMAGE_ATTENTION)),
    *within("ffn", feed_forward("0", "2")),
    rename("norm3", "norm2"),
    parameter("modulation", "scale_shift_table"),
)
_IMAGE_EMBEDDER = (
    *nest("proj", "ff", feed_forward("1", "3")),
    *rename_each({"proj.0": "norm1", "proj.4": "norm2"}),
    parameter("emb_pos", "pos_embed"),
)
_SHARED = (
    *within("blocks.*", _WAN_BLOCK),
    *nest("time_embedding", "condition_embedder.time_embedder", TWO_LINEARS),
    *nest("text_embedding", "condition_embedder.text_embedder", TWO_LINEARS),
    rename("time_projection.1", "condition_embedder.time_proj"),
    *keep("patch_embedding"),
    rename("head.head", "proj_out"),
)
_VACE_BLOCK = (*_WAN_BLOCK, rename("before_proj", "proj_in"), rename("after_proj", "proj_out"))
_IN_DIFFUSERS = (
    Reads(r"diffusion_model\.blocks\.\d+\.(?!attn|ffn\.net)", ANY_ENDING),
    Reads(r"diffusion_model\.(time_|text_embedding|head\.head|img_emb)", ["lora_A", "lora_down"]),
    Reads(r"lora_unet_blocks_\d+_(self_|cross_|ffn_\d)", ["lora_down+alpha"], per_block=10),
)

WAN = Denoiser(
    "Wan",
    (
        *_SHARED,
        *nest("img_emb", "condition_embedder.image_embedder", _IMAGE_EMBEDDER),
        *within("vace_blocks.*", _VACE_BLOCK),
        *keep("vace_patch_embedding", "fps_embedding"),
        parameter("head.modulation", "scale_shift_table"),
    ),
    name="wan",
    classes="(Wan|WanVACE|WanAnimate|SkyReelsV2|ChronoEdit)Transformer",
    in_header="^wan(?![3-9])|skyreelsv2|chronoedit",
    encoders={"text_encoder": "umt5xxl"},
    not_linear="fps_embedding",
    diffusers_reads=_IN_DIFFUSERS,
)
HELIOS = Denoiser(
    "Helios",
    (
        *_SHARED,
        *keep("patch_short", "patch_mid", "patch_long"),
        parameter("head.modulation", "norm_out.scale_shift_table"),
    ),
    name="helios",
    classes="HeliosTransformer",
    encoders={"text_encoder": "umt5xxl"},
    comfy_reads=None,
    diffusers_reads=_IN_DIFFUSERS,
)


# HunyuanVideo and its relatives. Their native names are Tencent's, which ComfyUI turns into Flux's.
_REFINER = ("txt_in.individual_token_refiner.blocks.*", "context_embedder.token_refiner.refiner_blocks.*")
_TEXT = ("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder")

_TENCENT_DOUBLE = (
    *nest("", "attn", attention("img_attn_qkv", "img_attn_proj")),
    *nest("", "attn", attention("txt_attn_qkv", "txt_attn_proj", is_text=True)),
    *nest("img_mlp", "ff", FC_MLP),
    *nest("txt_mlp", "ff_context", FC_MLP),
    rename("img_mod.linear", "norm1.linear"),
    rename("txt_mod.linear", "norm1_context.linear"),
)
_TENCENT_REFINER = (
    *nest("", "attn", attention("self_attn_qkv", "self_attn_proj")),
    *nest("mlp", "ff", FC_MLP),
)
_COMFY_REFINER = (
    *nest("self_attn", "attn", attention("qkv", "proj")),
    *nest("mlp", "ff", feed_forward("0", "2")),
    rename("adaLN_modulation.1", "norm_out.linear"),
    *keep("norm1", "norm2"),
)

_TENCENT_NORMS = (
    *(rename(f"img_attn_{part}_norm", f"attn.norm_{part}") for part in "qk"),
    *(rename(f"txt_attn_{part}_norm", f"attn.norm_added_{part}") for part in "qk"),
)
_APART = (
    *(rename(f"img_attn_{part}", f"attn.to_{part}") for part in "qkv"),
    *(rename(f"txt_attn_{part}", f"attn.add_{part}_proj") for part in "qkv"),
)
_GLYPHS = (rename("layernorm", "norm"), *linears("fc1", "fc2", "fc3"))
_VISION = (rename("0", "norm_in"), *linears("1", "3"), rename("4", "norm_out"))


def _list_hunyuan_rules(tencent: InComfy, has_single_blocks: bool, **embedders: str) -> list[Rule]:
    """List the rules that Tencent's models share. `tencent` says how ComfyUI matches their blocks' names."""
    timesteps = embedders | {"txt_in.t_embedder": "context_embedder.time_text_embed.timestep_embedder"}
    single = [
        *alias([rename("modulation.linear", "norm.linear")], tencent),
        *alias(rename(f"{part}_norm", f"attn.norm_{part}") for part in "qk"),
        *flux.SINGLE_BLOCK,
        flux.SINGLE_MODULATION,
    ]
    double = [*alias(_TENCENT_DOUBLE, tencent), *alias(_TENCENT_NORMS), *flux.DOUBLE_BLOCK]
    embedder = [*alias(TIMESTEP_MLP), *flux.EMBEDDER]
    return [
        *nest(*flux.DOUBLE, (*double, *flux.DOUBLE_MODULATION)),
        *nest(*flux.SINGLE, single if has_single_blocks else ()),
        *nest(*_REFINER, (*alias(_TENCENT_REFINER, tencent), *_COMFY_REFINER)),
        *(rule for native, name in timesteps.items() for rule in nest(native, name, embedder)),
        *nest(*_TEXT, (*alias(SAME_LINEARS), *flux.EMBEDDER)),
        rename("txt_in.input_embedder", "context_embedder.proj_in"),
        rename("img_in.proj", "x_embedder.proj"),
        rename("final_layer.linear", "proj_out"),
        flux.LAST_MODULATION,
    ]


HUNYUAN_VIDEO = Denoiser(
    "HunyuanVideo",
    (
        *_list_hunyuan_rules(
            "dotted",
            has_single_blocks=True,
            time_in="time_text_embed.timestep_embedder",
            guidance_in="time_text_embed.guidance_embedder",
        ),
        *nest("vector_in", "time_text_embed.text_embedder", flux.EMBEDDER),
    ),
    name="hunyuan-video",
    classes="HunyuanVideo(Framepack)?Transformer",
    in_header=r"hunyuanvideo(?!15|[2-9])",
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
FRAMEPACK = replace(
    HUNYUAN_VIDEO,
    title="FramePack",
    other_modules=(
        *(f"clean_x_embedder.proj{size}" for size in ("", "_2x", "_4x")),
        *("image_projection.up", "image_projection.down"),
    ),
    name="framepack",
    classes="HunyuanVideo(FramepackTransformer|Transformer3DModelPacked)",
    in_header="framepack",
    is_variant=True,
    is_trained_under_diffusers_names=True,
)
HUNYUAN_VIDEO_15 = Denoiser(
    "HunyuanVideo 1.5",
    (
        *alias(nest(*flux.DOUBLE, _APART)),
        *_list_hunyuan_rules(
            "dotted",
            has_single_blocks=False,
            time_in="time_embed.timestep_embedder",
            time_r_in="time_embed.timestep_embedder_r",
        ),
        *nest("byt5_in", "context_embedder_2", _GLYPHS),
        *nest("vision_in.proj", "image_embedder", _VISION),
        rename("cond_type_embedding", "cond_type_embed"),
    ),
    name="hunyuan-video-15",
    classes="HunyuanVideo15Transformer",
    releases={2048: (54,)},
    not_linear="cond_type_embed",
    comfy_reads_natives=("transformer.",),
)
HUNYUAN_IMAGE = Denoiser(
    "HunyuanImage 2.1",
    (
        *_list_hunyuan_rules(
            "none",
            has_single_blocks=True,
            time_in="time_guidance_embed.timestep_embedder",
            time_r_in="time_guidance_embed.timestep_embedder_r",
            guidance_in="time_guidance_embed.guidance_embedder",
        ),
        *alias(nest(*flux.DOUBLE, _APART)),
        *alias(nest(*flux.SINGLE, (rename(f"linear1_{part}", f"attn.to_{part}") for part in "qkv"))),
        *alias(nest(*flux.SINGLE, (rename("linear1_mlp", "proj_mlp"), rename("linear2.fc", "proj_out")))),
        *nest("byt5_in", "context_embedder_2", _GLYPHS),
    ),
    name="hunyuan-image",
    classes="HunyuanImageTransformer",
    in_header=r"hunyuanimage(?![3-9])",
    stacks=flux.STACKS,
    releases={3584: (20, 40), 3328: (20, 40)},
)


# LTX-Video and LTX-2, whose native names are Lightricks'. Most of them are diffusers' too.
_LTX_ATTENTION = (*attention("to_{}", "to_out.0", "{}_norm"), *keep("to_gate_logits"))
_ADALN = keep("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")


def _list_stream_rules(start: str) -> list[Rule]:
    """List the rules of one stream. The video has no prefix, and the audio has one."""
    block = [
        *within(f"{start}attn1 {start}attn2", _LTX_ATTENTION),
        *keep(f"{start}ff.net.0.proj", f"{start}ff.net.2"),
        parameter(f"{start}scale_shift_table"),
        parameter(f"{start}prompt_scale_shift_table"),
    ]
    return [
        *within("transformer_blocks.*", block),
        *nest(f"{start}adaln_single", f"{start}time_embed", _ADALN),
        rename(f"{start}patchify_proj", f"{start}proj_in"),
        *within(f"{start}caption_projection", SAME_LINEARS),
        *keep(f"{start}proj_out"),
        parameter(f"{start}scale_shift_table"),
    ]


_BETWEEN_STREAMS = (
    *within("audio_to_video_attn video_to_audio_attn", _LTX_ATTENTION),
    parameter("scale_shift_table_a2v_ca_video", "video_a2v_cross_attn_scale_shift_table"),
    parameter("scale_shift_table_a2v_ca_audio", "audio_a2v_cross_attn_scale_shift_table"),
)
_ADALN_NAMES = {
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
}
_TEXT_PROJECTIONS = [
    rename(f"text_embedding_projection.{start}aggregate_embed", f"connectors.{start}text_proj_in")
    for start in ("", "video_", "audio_")
]

LTX = Denoiser(
    "LTX-Video",
    _list_stream_rules(""),
    name="ltx",
    classes="LTXVideoTransformer",
    in_header=r"ltx(?!(v|video)?2)",
    releases={2048: (28,), 4096: (48,)},
    encoders={"text_encoder": "t5xxl"},
    comfy_reads_natives=("",),
    diffusers_reads=(Reads(r"diffusion_model\.(?!patchify|adaln)", PEFT_ENDING),),
)
LTX2 = Denoiser(
    "LTX-2",
    (
        *_list_stream_rules(""),
        *_list_stream_rules("audio_"),
        *within("transformer_blocks.*", _BETWEEN_STREAMS),
        *(rule for native, name in _ADALN_NAMES.items() for rule in nest(native, name, _ADALN)),
        *alias(_TEXT_PROJECTIONS),
    ),
    name="ltx2",
    classes="LTX2",
    in_header=r"ltx(v|video)?2",
    releases={4096: (48,)},
    comfy_reads_natives=("",),
    diffusers_reads=(Reads(r"(diffusion_model|text_embedding_projection)\.", PEFT_ENDING),),
)


# Mochi 1, whose native names are Genmo's.
_MOCHI_BLOCK = (
    *nest("attn", "attn1", attention("qkv_x", "proj_x", "{}_norm_x")),
    *nest("attn", "attn1", attention("qkv_y", "proj_y", "{}_norm_y", is_text=True, inputs=None)),
    swap("mlp_x.w1", "ff.net.0.proj"),
    swap("mlp_y.w1", "ff_context.net.0.proj"),
    *rename_each({"mlp_x.w2": "ff.net.2", "mlp_y.w2": "ff_context.net.2", "mod_x": "norm1.linear"}),
    # The last block only scales the text, which is narrower than the video.
    rename("mod_y", "norm1_context.linear", fits=lambda rows, columns: rows > columns),
    rename("mod_y", "norm1_context.linear_1", fits=lambda rows, columns: rows <= columns),
)

MOCHI = Denoiser(
    "Mochi 1",
    (
        *nest("blocks.*", "transformer_blocks.*", _MOCHI_BLOCK),
        *nest("t_embedder", "time_embed.timestep_embedder", TIMESTEP_MLP),
        *nest("t5_y_embedder", "time_embed.pooler", keep("to_q", "to_kv", "to_out")),
        rename("t5_yproj", "time_embed.caption_proj"),
        rename("x_embedder.proj", "patch_embed.proj"),
        parameter("pos_frequencies"),
        rename("final_layer.linear", "proj_out"),
        swap("final_layer.mod", "norm_out.linear"),
    ),
    name="mochi",
    classes="MochiTransformer",
    releases={3072: (48,)},
    encoders={"text_encoder": "t5xxl"},
    comfy_reads_natives=("",),
)


# NVIDIA's Cosmos, whose two generations share a class in diffusers, and Anima, built on the second.
_COSMOS_MLP = feed_forward("layer1", "layer2")
_MODULATION = linears("1", "2")
_ENDS = (
    *nest("t_embedder.1", "time_embed.t_embedder", SAME_LINEARS),
    rename("x_embedder.proj.1", "patch_embed.proj"),
    rename("final_layer.linear", "proj_out"),
)
_ATTENTION_1 = attention("to_{}.0", "to_out.0", "to_{}.1")
_BLOCK_1 = (
    *nest("blocks.0.block.attn", "attn1", _ATTENTION_1),
    *nest("blocks.1.block.attn", "attn2", _ATTENTION_1),
    *nest("blocks.2.block", "ff", _COSMOS_MLP),
    *(rule for n in range(3) for rule in nest(f"blocks.{n}.adaLN_modulation", f"norm{n + 1}", _MODULATION)),
)
_ATTENTION_2 = attention("{}_proj", "output_proj", "{}_norm")
_BLOCK_2 = (
    *nest("self_attn", "attn1", _ATTENTION_2),
    *nest("cross_attn", "attn2", _ATTENTION_2),
    *nest("mlp", "ff", _COSMOS_MLP),
    *nest("adaln_modulation_self_attn", "norm1", _MODULATION),
    *nest("adaln_modulation_cross_attn", "norm2", _MODULATION),
    *nest("adaln_modulation_mlp", "norm3", _MODULATION),
)
_RULES_2 = (
    *nest("blocks.*", "transformer_blocks.*", _BLOCK_2),
    *nest("final_layer.adaln_modulation", "norm_out", _MODULATION),
    rename("t_embedding_norm", "time_embed.norm"),
    *_ENDS,
)
_TEXT_ATTENTION = keep("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")
_TEXT_CONDITIONER = (
    *within("blocks.*.self_attn blocks.*.cross_attn", _TEXT_ATTENTION),
    *within("blocks.*", keep("norm_self_attn", "norm_cross_attn", "norm_mlp", "mlp.0", "mlp.2")),
    *keep("embed", "in_proj", "out_proj", "norm"),
)

COSMOS2 = Denoiser(
    "Cosmos Predict 2",
    (*_RULES_2, *keep("crossattn_proj.0")),
    name="cosmos2",
    classes="CosmosTransformer",
    in_header="cosmos(predict)?2",
    releases={2048: (28,), 5120: (36,)},
    encoders={"text_encoder": "t5xxl"},
)
ANIMA = Denoiser(
    "Anima",
    (*_RULES_2, *nest("llm_adapter", "text_conditioner", _TEXT_CONDITIONER)),
    name="anima",
    classes="CosmosTransformer|AnimaTextConditioner",
    in_header="^anima(?!te)",
    releases={2048: (28,)},
    not_linear=r"\.embed$",
    diffusers_reads=(Reads(r"diffusion_model\.(?!transformer_blocks)", PEFT_ENDING),),
)
COSMOS1 = Denoiser(
    "Cosmos 1",
    (
        *nest("blocks.block*", "transformer_blocks.*", _BLOCK_1),
        *nest("final_layer.adaLN_modulation", "norm_out", _MODULATION),
        *nest("extra_pos_embedder", "learnable_pos_embed", (parameter(f"pos_emb_{axis}") for axis in "thw")),
        rename("affline_norm", "time_embed.norm"),
        *_ENDS,
    ),
    name="cosmos1",
    classes="CosmosTransformer",
    releases={4096: (28,), 5120: (36,)},
    telling_module="learnable_pos_embed.",
    encoders={"text_encoder": "t5xxl"},
)


# MiniMax-H3, whose native names are MiniMax's.
_HEAD_WIDTH = 128


def _is_diffsynths(update: Update) -> bool:
    """Whether DiffSynth trained it, which is known by the adapter's name in its keys."""
    return any(".lora_B.default." in key for key in update.sources)


class _Interleaved(Fusion):
    """A fusion with each head's query, key and value together, as in the shards that DiffSynth trains on."""

    def accepts(self, update: Update) -> bool:
        fits = update.as_lora() is not None and update.is_additive and not update.needs_bias
        return fits and _is_diffsynths(update) and not update.shape[0] % (3 * _HEAD_WIDTH)

    def to_diffusers(self, update: Update) -> dict[str, Update]:
        heads = update.shape[0] // (3 * _HEAD_WIDTH)
        return super().to_diffusers(interleaved(update, [3 * _HEAD_WIDTH] * heads, 3))

    def to_native(self, updates: Mapping[str, Update]) -> Update:
        whole = super().to_native(updates)
        return interleaved(whole, [whole.shape[0] // 3] * 3, whole.shape[0] // (3 * _HEAD_WIDTH))


_MINIMAX_BLOCK = (
    replace(fuse("attn.qkv_proj", *QKV, inputs=None), test=lambda update: not _is_diffsynths(update)),
    _Interleaved("attn.qkv_proj", QKV, "none", _is_diffsynths, shares=(1, 1, 1), inputs=None),
    *within("attn", rename_each({"out_proj": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"})),
    swap("mlp.fc1", "ff.net.0.proj"),
    rename("mlp.fc2", "ff.net.2"),
    *keep("norm1", "norm2", "adaln_proj.linear"),
)

MINIMAX_H3 = Denoiser(
    "MiniMax-H3",
    (
        *nest("blocks.*", "transformer_blocks.*", _MINIMAX_BLOCK),
        *nest("token_refiner.blocks.*", "token_refiner.refiner_blocks.*", _MINIMAX_BLOCK),
        *keep("token_refiner.final_norm"),
        *within("time_embedder", linears("proj_in", "proj_out")),
        *rename_each({"video_patch_proj": "proj_in", "audio_patch_proj": "audio_proj_in"}),
        rename("condition_proj", "context_embedder"),
        *nest("final_layer", "norm_out", rename_each({"norm": "norm", "adaln_proj.linear": "linear"})),
        *nest("final_layer", "", rename_each({"video_out": "proj_out", "audio_out": "audio_proj_out"})),
    ),
    name="minimax-h3",
    classes="MiniMaxH3Transformer",
    releases={5376: (50,)},
    header_alpha="alpha",
    diffusers_reads=(
        Reads(r"(diffusion_model\.|lora_unet_)?(?!transformer|lora_|lycoris_|base_model)", ANY_ENDING),
        Reads(r"(?!transformer\.|base_model)", ["lora_A.default"]),
    ),
)


# ACE-Step 1.5, a music model. Its denoiser is under `decoder` in single files, but not in LoRAs.
_ACE_BLOCK = (
    *within("self_attn cross_attn", attention("{}_proj", "o_proj", "{}_norm")),
    *keep("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "self_attn_norm", "cross_attn_norm", "mlp_norm"),
    parameter("scale_shift_table"),
)
_DECODER = (
    *within("layers.*", _ACE_BLOCK),
    *within("time_embed time_embed_r", keep("linear_1", "linear_2", "time_proj")),
    *keep("condition_embedder", "norm_out"),
    rename("proj_in.1", "proj_in_conv"),
    rename("proj_out.1", "proj_out_conv"),
    parameter("scale_shift_table"),
)

ACE_STEP = Denoiser(
    "ACE-Step",
    (*nest("decoder", "", _DECODER), *alias(_DECODER)),
    name="ace-step",
    classes="AceStepTransformer",
    not_linear="proj_out_conv",
    diffusers_reads=(Reads(r"(base_model\.model\.)?layers\.\d+\.\w+_attn\.\w_proj", PEFT_ENDING),),
)


# CogVideoX and CogView 4, for which diffusers knows no native names.
# They are listed so that their adapters are not taken for those of Mochi, LTX or Cosmos, which look alike.
_COG_BLOCK = (
    *(f"attn1.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0")),
    *("ff.net.0.proj", "ff.net.2", "norm1.linear", "norm2.linear"),
)

COG = Denoiser(
    "CogVideoX and CogView 4",
    (),
    (*map("transformer_blocks.*.{}".format, _COG_BLOCK), "patch_embed.proj", "norm_out.linear", "proj_out"),
    name="cog",
    classes="(CogVideoX|CogView4)Transformer",
    in_header="cogvi",
    releases={1920: (30,), 3072: (42,), 4096: (30,)},
    encoders={"text_encoder": "t5xxl"},
    comfy_reads=None,
)
