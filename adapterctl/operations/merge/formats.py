"""Which outputs and options go with a GGUF base, and which with any other."""

from __future__ import annotations

from collections.abc import Sequence

from adapterctl.adapters.adapter import Adapter
from adapterctl.architectures.language.gguf import EMBEDDING, require_known
from adapterctl.diagnoses.finding import as_argument, command_line
from adapterctl.errors import UsageError
from adapterctl.execution.destination import Destination
from adapterctl.models.model import Model
from adapterctl.operations.merge.options import MergeOptions
from adapterctl.quantization.codecs import gguf


def require_matching_formats(
    options: MergeOptions, adapters: Sequence[Adapter], base: Model, destination: Destination, engine: str
) -> bool:
    """Returns whether the base and the output are GGUF files."""
    model = next((part.checkpoint for part in base.parts if part.checkpoint.header), None)
    writes_gguf = destination.label.lower().endswith(".gguf")
    if model is None:
        if writes_gguf:
            raise _explain_conversion(adapters, base, destination)
        if options.quantize in gguf.FORMATS:
            raise UsageError(
                f"--quantize {options.quantize} is a format of GGUF, and {base.label} is not a GGUF file",
                hint="Pass a GGUF model with --base, and name a .gguf file with -o.",
            )
        return False
    if not writes_gguf:
        raise UsageError(
            f"{model.label} is a GGUF file, and merging into it gives another",
            hint="Name a .gguf file with -o.",
        )
    require_known(model)
    unfit = {
        f"--quantize {options.quantize}": options.quantize not in (None, *gguf.FORMATS),
        "--as-quantized": options.as_quantized,
        "--labels": options.labels,
        "--max-shard-size": options.max_shard_size,
        "--tokenizer": options.tokenizer and EMBEDDING not in model.tensors,
        "the model engine": engine == "model",
    }
    if refused := [name for name, is_given in unfit.items() if is_given]:
        raise UsageError(
            f"{refused[0]} cannot be used with the GGUF base {model.label}",
            hint="Do without it, or merge into the safetensors model.",
        )
    return True


def _explain_conversion(adapters: Sequence[Adapter], base: Model, destination: Destination) -> UsageError:
    merge = command_line("merge", *(as_argument(adapter.label) for adapter in adapters))
    label, output = as_argument(base.label), as_argument(destination.label)
    return UsageError(
        f"{destination.label} names a GGUF file, and adapterctl does not convert {base.label} to GGUF",
        details=[
            f"{merge} --base BASE.gguf -o {output}",
            f"{merge} --base {label} -o merged && python convert_hf_to_gguf.py merged --outfile {output}",
        ],
        hint="Merge into a GGUF file of the base, or merge into a folder and convert that with llama.cpp.",
    )
