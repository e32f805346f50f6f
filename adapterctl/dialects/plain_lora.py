"""What MLX and GGUF have in common: they hold LoRA factors, and nothing else."""

from __future__ import annotations

from collections.abc import Callable

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Lora
from adapterctl.architectures.part import Part
from adapterctl.errors import Code, UnsupportedError
from adapterctl.storage.text import as_flag


def is_tied(base: Part) -> bool:
    """Whether one tensor serves as both embedding and head."""
    has_head = any(key.endswith(("lm_head.weight", "embed_out.weight")) for key in base.tensors)
    return not has_head or bool(as_flag(base.config.get("tie_word_embeddings")))


def plain_loras(
    adapter: Adapter, target: str, obstacle: Callable[[str, Lora], str | None]
) -> dict[str, Lora]:
    """The adapter's updates, or one error that lists all that `target` has no room for.

    `obstacle` says why the target cannot hold one module's LoRA.
    """
    loras, lost = {}, []
    for module, update in adapter.updates.items():
        if (lora := update.as_lora()) is None:
            lost.append(f"{module} is of the kind {update.kind}")
        elif lora.bias is not None:
            lost.append(f"{module} has a lora_bias")
        elif len(lora.a.shape) != 2:
            lost.append(f"{module} is a convolution")
        elif reason := obstacle(module, lora):
            lost.append(f"{module} {reason}")
        else:
            loras[module] = lora
    whole = [f"{saved.source} is a whole tensor" for saved in adapter.saved.values()]
    if lost or whole or not loras:
        hint = "`adapterctl merge` into the base keeps everything. --exclude accepts the loss."
        if whole:
            hint += " With --base, whole tensors that equal the base's own are dropped, which loses nothing."
        raise UnsupportedError(
            f"{adapter.label} cannot be written as {target} without loss",
            code=Code.LOSSY_CONVERSION,
            details=[*whole, *lost] or ["it holds no LoRA factors"],
            hint=hint,
        )
    return loras
