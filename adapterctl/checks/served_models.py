"""What a runtime would refuse in a whole model. docs/check.md names the versions described."""

from __future__ import annotations

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterator

from adapterctl.architectures.configs import nested_configs
from adapterctl.architectures.part import Part
from adapterctl.dialects import mlx
from adapterctl.errors import Code
from adapterctl.errors.findings import Finding
from adapterctl.storage.names import MODEL_CONFIG

_EVERYWHERE = ("fp8", "gptq", "compressed-tensors", "modelopt", "mxfp4")
_ON_GPUS = (*_EVERYWHERE, "awq", "mxfp8", "quark", "auto-round")
_METHODS = {
    "vllm": (*_ON_GPUS, "fbgemm_fp8", "fp_quant", "torchao"),
    "sglang": (*_ON_GPUS, "bitsandbytes", "gguf", "w8a8_int8", "w8a8_fp8"),
    "llama.cpp": (*_EVERYWHERE, "bitnet", "gguf"),
    "mlx": (*_EVERYWHERE, "awq", "mxfp8", "bitnet", "mlx"),
}
"""The ways to store weights that each runtime reads without a plugin."""
_FUSED = re.compile(r"(.*\.)(?:([qkv])|gate|up)_proj\.(.*)")


def check_served_model(runtime: str, model: Part) -> Iterator[Finding]:
    if runtime not in _METHODS:
        message = f"there are no rules of {runtime}'s own for a whole model"
        yield Finding(Code.NOT_CHECKED, model.label, message).with_severity("note")
        return
    for reason, details, hint in _list_obstacles(runtime, model):
        yield Finding(Code.RUNTIME_REFUSES, model.label, f"{runtime} {reason}", details, hint)


def _list_obstacles(runtime: str, model: Part) -> Iterator[tuple[str, list[str], str]]:
    checkpoint, method = model.checkpoint, _find_method(model)
    if method and method not in _METHODS[runtime]:
        yield f"does not read {method} weights", [], "Merge onto a base in floating point, and serve that."
    elif method != "gguf" and not checkpoint.owns_folder:
        yield f"reads a folder with {MODEL_CONFIG}, and not a lone file", [], "Name the model's folder."
    elif runtime == "mlx":
        if unread := [name for name in checkpoint.shards if not fnmatch.fnmatch(name, "model*.safetensors")]:
            yield "reads only model*.safetensors", unread, "Save the weights in that form."
        if model.model_type not in mlx.read_sweep()["types"] and "model_file" not in model.config:
            yield f"has no model of the type {model.model_type}", [], "Serve it with another runtime."
    elif runtime != "llama.cpp" and method and (mixed := _list_mixed_layers(model)):
        yield "fuses layers of which only some are quantized", mixed, "Quantize all of a group, or none."


def _find_method(model: Part) -> str | None:
    if model.checkpoint.header is not None:
        return "gguf"
    for config in nested_configs(model.config):
        if isinstance(settings := config.get("quantization_config"), dict) and "quant_method" in settings:
            return str(settings["quant_method"]).lower()
    return "mlx" if "quantization" in model.config else None


def _list_mixed_layers(model: Part) -> list[str]:
    """The groups of q, k and v, or of gate and up, whose members do not have the same tensors."""
    groups: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for found in filter(None, map(_FUSED.fullmatch, model.tensors)):
        if found[3].startswith(("weight", "qweight")):
            group = found[1] + ("qkv_proj" if found[2] else "gate_up_proj")
            groups[group][found[0].removesuffix(found[3])].add(found[3])
    return [group for group, members in groups.items() if len(set(map(frozenset, members.values()))) > 1]
