"""A learned prefix on a live model, kept in float32: in ChatGLM's own encoder, or through peft."""

from collections.abc import Mapping
from typing import Any

import peft
import torch

from adapterctl.adapters.names import is_under
from adapterctl.containers.checkpoint import Source
from adapterctl.dialects.prompts import ENCODER, TABLE, Prompt
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.integrations.adapters import add_layers, collect_adapter_tensors
from adapterctl.integrations.pretrained import (
    Loading,
    explain_failures,
    load_config,
    load_for_task,
    load_model,
    load_tokenizer,
)
from adapterctl.integrations.tensors import (
    ReadOnDemand,
    gathered,
    is_partitioned,
    require_fit,
    require_writable,
    set_values,
)
from adapterctl.tensors import TensorRef

# peft saves an encoder's output and not the encoder, so each method comes back as the table that it made.
_AS_TABLE: dict[str, dict[str, Any]] = {
    "PREFIX_TUNING": {"prefix_projection": False},
    "PROMPT_TUNING": {"prompt_tuning_init": "RANDOM", "tokenizer_kwargs": None},
    "P_TUNING": {"peft_type": "PROMPT_TUNING"},
}


def load_chatglm(
    base: Source, config: Any, loading: Loading, length: int, projection: bool
) -> torch.nn.Module:
    """ChatGLM with a fresh prefix encoder, which alone is trainable."""
    config.pre_seq_len, config.prefix_projection = length, projection
    wide = (ENCODER, "lm_head", "transformer.output_layer")
    model = load_model(base, config, loading, lambda name: is_under(name, ENCODER), unquantized=wide)
    encoder = dict(model.named_modules()).get(ENCODER)
    if encoder is None:
        raise InputError(
            f"the code of {config.name_or_path} has no prefix encoder",
            code=Code.WRONG_BASE,
            hint="Use a revision of the model that supports P-tuning v2.",
        )
    model.requires_grad_(False)
    encoder.requires_grad_(True)
    if not any(map(is_partitioned, encoder.parameters())):  # DeepSpeed keeps its own float32 copy.
        encoder.float()
    # ChatGLM's code initialises nothing that its files lack.
    with gathered(encoder.parameters(), modifier_rank=0):
        for layer in encoder.modules():
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
    return model


def load_saved(base: Source, learned: Prompt, loading: Loading) -> torch.nn.Module:
    if not learned.encoder:
        heads = {key.removeprefix("base_model."): tensor for key, tensor in learned.tensors.items()}
        return _add_prompt(load_for_task(base, loading, learned.config.get("task_type"), heads), learned)
    model = load_chatglm(base, load_config(base, loading), loading, learned.length, learned.projection)
    _set(model, learned.label, learned.encoder, dict(model.get_submodule(ENCODER).named_parameters()))
    return model


def add_fresh_prefix(model: torch.nn.Module, length: int, projection: bool) -> torch.nn.Module:
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    if not model.can_generate():
        task = (
            "SEQ_CLS" if type(model).__name__.endswith("ForSequenceClassification") else "FEATURE_EXTRACTION"
        )
    config = peft.PrefixTuningConfig(task_type=task, num_virtual_tokens=length, prefix_projection=projection)
    return peft.get_peft_model(model, config)


def _add_prompt(model: torch.nn.Module, prompt: Prompt) -> torch.nn.Module:
    if prompt.method not in _AS_TABLE:
        raise UnsupportedError(
            f"{prompt.label} is {prompt.method}, which is more than a table of tokens",
            code=Code.UNSUPPORTED_METHOD,
            hint="Load it with peft's PeftModel.from_pretrained.",
        )
    values = prompt.config | _AS_TABLE[prompt.method] | {"num_virtual_tokens": prompt.length}
    model = add_layers(model, "default", values, prompt.label, trainable=True)
    table = model.prompt_encoder["default"].embedding.weight
    _set(model, prompt.label, prompt.tensors, collect_adapter_tensors(model, "default") | {TABLE: table})
    return model


def _set(
    model: torch.nn.Module, label: str, saved: Mapping[str, TensorRef], targets: Mapping[str, torch.Tensor]
) -> None:
    require_fit(label, {name: tensor.shape for name, tensor in saved.items()}, targets, targets)
    require_writable(model, targets)
    set_values(model, targets, ReadOnDemand(saved))


_GENERATING_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")


def generate_with_prefix(
    base: str, learned: Prompt, loading: Loading, text: str, limit: int, device: str
) -> str:
    """The greedy continuation of `text`, which is not put in a chat template."""
    if (task := learned.config.get("task_type")) not in _GENERATING_TASKS:
        raise UnsupportedError(
            f"{learned.label} was trained for the task {task}, which writes no text",
            code=Code.CANNOT_GENERATE,
            hint="Leave out --prompt.",
        )
    hint = (
        "A model's own code may need another release of transformers, or a GPU. Without --prompt, "
        "no model is loaded."
    )
    with explain_failures(UnsupportedError, f"{base} does not run here", Code.CANNOT_GENERATE, hint):
        tokenizer = load_tokenizer(base, loading)
        model = load_saved(base, learned, loading).to(device).eval()
        encoded = tokenizer(text, return_tensors="pt").to(device)
        inputs = {name: value for name, value in encoded.items() if name != "token_type_ids"}
        with torch.no_grad():
            tokens = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0]
    start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))
