"""A short generation from a base with a learned prefix, to show that the two load and run."""

from __future__ import annotations

import torch

from adapterctl.dialects.chatglm import Prefix
from adapterctl.dialects.peft.prompts import Prompt
from adapterctl.errors import AdapterctlError, Code, UnsupportedError
from adapterctl.integrations.loading import Loading, load_tokenizer
from adapterctl.integrations.prefixes import load_saved

_GENERATING_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")


def generate_with_prefix(
    base: str, learned: Prefix | Prompt, loading: Loading, text: str, limit: int, device: str
) -> str:
    """The greedy continuation of `text`, which is not put in a chat template."""
    if isinstance(learned, Prompt) and (task := learned.config.get("task_type")) not in _GENERATING_TASKS:
        raise UnsupportedError(
            f"{learned.label} was trained for the task {task}, which writes no text",
            code=Code.CANNOT_GENERATE,
            hint="Leave out --prompt.",
        )
    try:
        tokenizer = load_tokenizer(base, loading)
        model = load_saved(base, learned, loading).to(device).eval()
        encoded = tokenizer(text, return_tensors="pt").to(device)
        inputs = {name: value for name, value in encoded.items() if name != "token_type_ids"}
        with torch.no_grad():
            tokens = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0]
    except (AdapterctlError, MemoryError):
        raise
    except Exception as error:  # A model's own code can fail in any way.
        raise UnsupportedError(
            f"{base} does not run here: {type(error).__name__}: {str(error).partition(chr(10))[0]}",
            code=Code.CANNOT_GENERATE,
            hint="A model's own code may need another release of transformers, or a GPU. Without --prompt, "
            "no model is loaded.",
        ) from error
    start = 0 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))
