"""The options of `merge`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.operations import options as shared
from adapterctl.operations.options import Flag, Weighted
from adapterctl.quantization.registry import list_encoders

_OUTPUT_FORMATS = tuple(name for name, encoder in list_encoders().items() if encoder.is_for_output)
_TRAINING_FORMATS = tuple(name for name, encoder in list_encoders().items() if encoder.is_for_training)


@dataclass(frozen=True)
class MergeOptions(shared.WriterOptions, shared.ReaderOptions):
    adapters: Annotated[
        Weighted | Sequence[Weighted],
        Flag("The adapters, applied in order. PATH:0.5 halves an update.", "ADAPTER[:W]...", repeats=True),
    ]
    _: KW_ONLY
    base: shared.BaseModel = None
    quantize: Annotated[str | None, Flag("Write a quantized model.", choices=_OUTPUT_FORMATS)] = None
    as_quantized: Annotated[
        str | None,
        Flag("Quantize and restore the base first, as QLoRA training saw it.", choices=_TRAINING_FORMATS),
    ] = None
    residual_base: shared.ResidualBase = False
    engine: Annotated[
        str,
        Flag(
            "stream computes with adapterctl's own formulas, and model has peft compute one layer at a time. "
            "The default, auto, uses model only for a method that stream lacks.",
            choices=("auto", "stream", "model"),
        ),
    ] = "auto"
    trust_remote_code: shared.TrustRemoteCode = False
    dtype: shared.Dtype = None
    max_shard_size: shared.MaxShardSize = None
    device: shared.Device = "cpu"
