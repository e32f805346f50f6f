"""LTX-Video and LTX-2, whose native names are Lightricks'. Most of them are diffusers' too."""

from __future__ import annotations

from adapterctl.architectures.diffusion.family import PEFT_ENDING, Denoiser, Reads
from adapterctl.architectures.diffusion.rules import Rule, alias, keep, nest, parameter, rename

_ATTENTION = (
    *keep("to_q", "to_k", "to_v", "to_out.0", "to_gate_logits"),
    rename("q_norm", "norm_q"),
    rename("k_norm", "norm_k"),
)
_ADALN = keep("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")


def _list_stream_rules(start: str) -> list[Rule]:
    """The video has no prefix, and the audio has one."""
    block = [
        *(rule for n in "12" for rule in nest(f"{start}attn{n}", f"{start}attn{n}", _ATTENTION)),
        *keep(f"{start}ff.net.0.proj", f"{start}ff.net.2"),
        parameter(f"{start}scale_shift_table"),
        parameter(f"{start}prompt_scale_shift_table"),
    ]
    return [
        *nest("transformer_blocks.*", "transformer_blocks.*", block),
        *nest(f"{start}adaln_single", f"{start}time_embed", _ADALN),
        rename(f"{start}patchify_proj", f"{start}proj_in"),
        *keep(
            f"{start}caption_projection.linear_1", f"{start}caption_projection.linear_2", f"{start}proj_out"
        ),
        parameter(f"{start}scale_shift_table"),
    ]


_BETWEEN_STREAMS = (
    *nest("audio_to_video_attn", "audio_to_video_attn", _ATTENTION),
    *nest("video_to_audio_attn", "video_to_audio_attn", _ATTENTION),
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
        *nest("transformer_blocks.*", "transformer_blocks.*", _BETWEEN_STREAMS),
        *(rule for native, name in _ADALN_NAMES.items() for rule in nest(native, name, _ADALN)),
        *alias(_TEXT_PROJECTIONS),
    ),
    name="ltx2",
    classes="LTX2",
    in_header=r"ltx(v|video)?2",
    releases={4096: (48,)},
    encoders={"text_encoder": "llm"},
    comfy_reads_natives=("",),
    diffusers_reads=(Reads(r"(diffusion_model|text_embedding_projection)\.", PEFT_ENDING),),
)
