"""The quantized formats that adapterctl knows."""

from __future__ import annotations

from adapterctl.quantization.codec import Codec
from adapterctl.quantization.codecs import (
    awq,
    bitsandbytes,
    chatglm,
    compressed_tensors,
    fp8,
    fp8_files,
    gguf,
    gptq,
    llm_int8,
    mxfp4,
)
from adapterctl.quantization.encoding import Encoder

CODECS = [
    bitsandbytes.CODEC,
    llm_int8.CODEC,
    chatglm.CODEC,
    gptq.CODEC,
    awq.CODEC,
    compressed_tensors.CODEC,
    fp8.BY_BLOCK,
    fp8.BY_CHANNEL,
    fp8_files.CODEC,
    mxfp4.CODEC,
    gguf.CODEC,
]


def register(codec: Codec) -> None:
    CODECS.append(codec)


def list_encoders() -> dict[str, Encoder]:
    return {encoder.name: encoder for codec in CODECS for encoder in codec.encoders}


def list_settings_files() -> dict[str, str]:
    """Each file's name, with the method that it stands for."""
    return {codec.settings_file: codec.method for codec in CODECS if codec.settings_file}
