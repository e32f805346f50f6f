"""`--method mean`: the parts of adapters that replace the base's values, and so have a mean but no sum."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.update import Update
from adapterctl.compute.mixing import are_all_equal, average_tensors
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.containers.sidecars import list_adapter_sidecars
from adapterctl.errors import Code, InputError, UsageError
from adapterctl.errors.findings import note, warn
from adapterctl.plan.tokenizer import Tokenizer
from adapterctl.tensors.dtypes import F32, DType
from adapterctl.tensors.ref import TensorRef
from adapterctl.text import counted


def divide_weights(weights: Sequence[float]) -> list[float]:
    total = math.fsum(weights)
    if abs(total) <= 1e-9 * max(map(abs, weights)):
        raise UsageError(
            "the weights add up to 0, so they give no mean", hint="To subtract adapters, use --method sum."
        )
    return [weight / total for weight in weights]


def average_set_values(
    adapters: Sequence[Adapter], shares: Sequence[float], dtype: DType | None
) -> list[Adapter]:
    """The adapters again, each with the mean of all that they set: saved tensors, rows and magnitudes."""
    require_same_tokens([adapter.checkpoint for adapter in adapters])
    labels = [adapter.label for adapter in adapters]
    setting = [
        {name: (update, values) for name, update in adapter.updates.items() if (values := update.set_values)}
        for adapter in adapters
    ]
    forms = [
        {name: _describe_update(*pair) for name, pair in own.items()}
        | {name: f"a saved {s.role} tensor of {list(s.tensor.shape)}" for name, s in adapter.saved.items()}
        for adapter, own in zip(adapters, setting, strict=True)
    ]
    require_same_forms(
        labels,
        forms,
        "What only some adapters replace has no mean without the base. Merge each into the base with "
        "`adapterctl merge`, then average those models.",
    )
    means = {
        name: average_unless_equal(name, [own[name][1] for own in setting], shares, F32)
        for name in setting[0]
    }
    saved = {
        name: replace(
            first, tensor=average_unless_equal(name, [a.saved[name].tensor for a in adapters], shares, dtype)
        )
        for name, first in adapters[0].saved.items()
    }
    averaged = [
        replace(
            a, saved=saved, updates=a.updates | {n: a.updates[n].with_set_values(v) for n, v in means.items()}
        )
        for a in adapters
    ]
    if count := sum(saved[name].tensor is not first.tensor for name, first in adapters[0].saved.items()):
        note(Code.AVERAGED_WHOLE, f"the mean covers {counted(count, 'tensor')} that the adapters save whole")
    if len(adapters) > 1 and any(update.is_resizable for update, _ in setting[0].values()):
        warn(
            Code.INEXACT_MEAN,
            "DoRA's directions and magnitudes are averaged apart, which is not exactly the mean of the "
            "adapters' effects. For that, merge each into the base, then average those models",
        )
    return averaged


def average_unless_equal(
    name: str, tensors: Sequence[TensorRef], shares: Sequence[float], dtype: DType | None
) -> TensorRef:
    """What training left alone stays exactly as it is."""
    if are_all_equal(tensors):
        return tensors[0]
    if not all(tensor.dtype.is_float for tensor in tensors):
        raise InputError(
            f"the inputs differ in {name}, whose {tensors[0].dtype.name} values have no mean",
            code=Code.CONFLICTING_TENSORS,
            hint="Average the inputs before they are quantized.",
        )
    return average_tensors(name, tensors, shares, dtype)


def require_same_forms(labels: Sequence[str], forms: Sequence[Mapping[str, str]], hint: str) -> None:
    """`forms` describe each input's parts, by name."""
    absent = "absent"
    problems = [
        f"{name} is {forms[0].get(name, absent)} in {labels[0]}, and {own.get(name, absent)} in {label}"
        for label, own in zip(labels, forms, strict=True)
        for name in {**forms[0], **own}
        if forms[0].get(name) != own.get(name)
    ]
    if problems:
        raise InputError(
            "the inputs do not hold the same tensors",
            code=Code.CONFLICTING_TENSORS,
            details=problems,
            hint=hint,
        )


def require_same_tokens(inputs: Sequence[Checkpoint]) -> None:
    seen: dict[int, tuple[str, str]] = {}
    for checkpoint in inputs:
        for text, number in Tokenizer(list_adapter_sidecars(checkpoint).files).added_tokens.items():
            first, label = seen.setdefault(number, (text, checkpoint.label))
            if first != text:
                raise InputError(
                    f"token {number} is {first} in {label}, and {text} in {checkpoint.label}",
                    code=Code.WRONG_TOKENIZER,
                    hint="Average only inputs that were trained with one tokenizer.",
                )


def _describe_update(update: Update, values: TensorRef) -> str:
    tokens = f" for the tokens {list(update.token_indices)}" if update.token_indices else ""
    return f"{update.label} of {list(values.shape)}{tokens}"
