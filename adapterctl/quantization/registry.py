"""The quantized formats that adapterctl knows."""

from __future__ import annotations

from adapterctl.quantization.codec import Codec, Encoder
from adapterctl.quantization.codecs import (
    bitsandbytes,
    chatglm,
    compressed_tensors,
    fp8,
    gguf,
    gptq_awq,
    mxfp4,
)

CODECS = [
    bitsandbytes.CODEC,
    chatglm.CODEC,
    gptq_awq.GPTQ,
    gptq_awq.AWQ,
    compressed_tensors.CODEC,
    fp8.BY_BLOCK,
    fp8.BY_CHANNEL,
    fp8.IN_FILE,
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
