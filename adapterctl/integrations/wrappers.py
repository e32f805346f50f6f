"""Seeing through what training puts around a model: DDP, DeepSpeed, torch.compile and peft."""

import sys
from collections.abc import Iterator
from typing import Any

import torch

from adapterctl.errors import Code, UnsupportedError, UsageError

_ENGINE = ("deepspeed.runtime.engine", "DeepSpeedEngine")
_DDP = ("torch.nn.parallel", "DistributedDataParallel")
_FSDP = ("torch.distributed.fsdp", "FullyShardedDataParallel")
_CHECKPOINTED = ("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "ActivationWrapper")
_TUNER_LAYER = ("peft.tuners.tuners_utils", "BaseTunerLayer")
# Each class, with the attribute that holds what it wraps.
_WRAPPERS = {
    _ENGINE: "module",
    _DDP: "module",
    _FSDP: "module",
    ("torch.nn.parallel", "DataParallel"): "module",
    ("torch._dynamo.eval_frame", "OptimizedModule"): "_orig_mod",
    _CHECKPOINTED: "_checkpoint_wrapped_module",
}
_PEFT_WRAPPERS = {
    ("peft.peft_model", "PeftModel"): "base_model",
    ("peft.mixed_model", "PeftMixedModel"): "base_model",
    ("peft.tuners.tuners_utils", "BaseTuner"): "model",
    ("peft.tuners.adaption_prompt", "AdaptionPromptModel"): "model",
    ("peft.utils.other", "AuxiliaryTrainingWrapper"): "original_module",
    _TUNER_LAYER: "base_layer",
}


def unwrap(model: torch.nn.Module, *, keep_peft: bool = True) -> torch.nn.Module:
    """The model inside any nesting of DDP, DataParallel, DeepSpeed, FSDP and torch.compile.

    With `keep_peft=False`, peft's model is taken off too. The base still runs its adapter layers.
    """
    *_, innermost = _walk_wrappers(model, keep_peft)
    return innermost


def find_engine(model: torch.nn.Module) -> Any:
    """The DeepSpeed engine among `model`'s wrappers, or None."""
    return next((layer for layer in _walk_wrappers(model, True) if _is_a(layer, _ENGINE)), None)


def is_bound_to_training(model: torch.nn.Module) -> bool:
    """Whether DDP or DeepSpeed has already listed the parameters that it will train."""
    return any(_is_a(layer, _ENGINE) or _is_a(layer, _DDP) for layer in _walk_wrappers(model, True)) or any(
        getattr(parameter, "_z3_optimizer", None) for parameter in model.parameters()
    )


def make_plain_view(model: torch.nn.Module, keep_peft: bool) -> torch.nn.Module:
    """`model`'s tree without wrappers at any depth, for listing and setting tensors but not for running.

    The view shares each module's tables of parameters and buffers, so what is set in it is set in `model`.
    """
    # Listing the modules also has peft's MultiheadAttention put back the weights that it takes out to run.
    if any(_is_a(module, _FSDP) for module in list(model.modules())) or any(
        _is_a(parameter, ("torch.distributed.tensor", "DTensor")) for parameter in model.parameters()
    ):
        raise UnsupportedError(
            "the model is sharded by FSDP or tensor parallelism, so a process holds only pieces of it",
            code=Code.UNSUPPORTED_SHARDING,
            hint="Save it with torch's distributed checkpoints, and run `adapterctl extract` on those.",
        )
    return _make_view(model, keep_peft)


def state(model: torch.nn.Module, keep_peft: bool) -> dict[str, torch.Tensor]:
    """The state dict without wrappers, holding the model's own parameters and not copies of them."""
    return dict(make_plain_view(model, keep_peft).state_dict(keep_vars=True))


def require_unmerged(model: torch.nn.Module) -> None:
    if any(_is_a(module, _TUNER_LAYER) and module.merged for module in model.modules()):
        raise UsageError(
            "an adapter is merged into the model, so its weights are not the base's",
            code=Code.ADAPTER_MERGED,
            hint="Call unmerge_adapter() first.",
        )


def _make_view(module: torch.nn.Module, keep_peft: bool) -> torch.nn.Module:
    module = unwrap(module, keep_peft=keep_peft)
    view = object.__new__(type(module))
    children = {
        name: None if child is None else _make_view(child, keep_peft)
        for name, child in module._modules.items()
    }
    vars(view).update(vars(module), _modules=children)
    return view


def _walk_wrappers(model: torch.nn.Module, keep_peft: bool) -> Iterator[torch.nn.Module]:
    """`model`, then what each wrapper holds."""
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"a {type(model).__name__} was given where a torch module is expected")
    yield model
    wrappers = _WRAPPERS if keep_peft else _WRAPPERS | _PEFT_WRAPPERS
    attribute = next((name for kind, name in wrappers.items() if _is_a(model, kind)), None)
    if attribute:
        yield from _walk_wrappers(getattr(model, attribute), keep_peft)
    elif "_orig_mod" in vars(model):  # accelerate's regional compilation makes a copy that points back.
        yield from _walk_wrappers(vars(model)["_orig_mod"], keep_peft)


def _is_a(value: object, kind: tuple[str, str]) -> bool:
    # A class whose module was never imported has no instances, and importing these takes seconds.
    return isinstance(value, getattr(sys.modules.get(kind[0]), kind[1], ()))
