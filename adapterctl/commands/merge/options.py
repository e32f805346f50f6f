"""The options of `merge`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from adapterctl.commands import options as shared
from adapterctl.commands.options import Flag, Weighted
from adapterctl.containers.sources import Source
from adapterctl.errors import UsageError
from adapterctl.quantization import list_encoders
from adapterctl.quantization.codecs import gguf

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
    quantize: Annotated[
        str | None,
        Flag(
            "Write a quantized model: nf4, int8 or fp8 for transformers, a type such as q8_0 or q4_k_m for a "
            ".gguf output, or same for the base's own format.",
            "FORMAT",
            choices=(*_OUTPUT_FORMATS, *gguf.FORMATS),
        ),
    ] = None
    modelfile: Annotated[
        Source | None,
        Flag("Also write a Modelfile, with which Ollama chats with a GGUF output.", "FILE", is_output=True),
    ] = None
    as_quantized: Annotated[
        str | None,
        Flag("Quantize and restore the base first, as QLoRA training saw it.", choices=_TRAINING_FORMATS),
    ] = None
    tokenizer: Annotated[
        Source | None, Flag("Give the output the tokenizer of this folder or Hub id.", "PATH")
    ] = None
    labels: Annotated[
        str | Sequence[str] | None,
        Flag("Name a classifier's outputs, in the order of their ids.", "NAME,NAME..."),
    ] = None
    again: Annotated[bool, Flag("Merge an adapter although the base's receipt lists it already.")] = False
    no_cache: Annotated[
        bool,
        Flag("Stream inputs from the Hub, and keep none of their weights on disk.", panel=shared.READING),
    ] = False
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
    rounding: Annotated[
        str,
        Flag(
            "How updated weights are rounded. nearest drops most of a very small update. stochastic keeps "
            "all of it on average, and adds more noise. The default, auto, takes nearest for each weight "
            "whose update survives that, and stochastic for the others.",
            choices=("auto", "nearest", "stochastic"),
        ),
    ] = "auto"
    seed: Annotated[int | None, Flag("Vary the draws of stochastic rounding. The default is 0.", "N")] = None
    max_shard_size: shared.MaxShardSize = None
    device: shared.Device = "cpu"

    def validate(self) -> None:
        super().validate()
        if self.seed is not None and self.rounding == "nearest":
            raise UsageError("--seed applies to stochastic rounding", hint="Leave out --rounding nearest.")
        if self.seed is not None and self.seed < 0:
            raise UsageError(f"--seed {self.seed} is negative", hint="Use 0 or more.")
