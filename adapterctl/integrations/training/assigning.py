"""Setting a live model's tensors: all of them or none, and so that the next optimizer step keeps them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from adapterctl.errors import Code, InputError, UnsupportedError, UsageError
from adapterctl.integrations.gather import full_shape, gathered, group_by_size, is_partitioned
from adapterctl.integrations.wrappers import find_engine, make_plain_view, require_unmerged
from adapterctl.tensors.ref import Shape
from adapterctl.text import counted


def load_base_state(model: torch.nn.Module, values: Mapping[str, torch.Tensor], assign: bool) -> None:
    require_unmerged(model)
    view = make_plain_view(model, keep_peft=False)
    targets = view.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in (*view.parameters(), *view.buffers())}
    if derived := [name for name, tensor in targets.items() if id(tensor) not in own]:
        raise UnsupportedError(
            "the base's state holds more than parameters and buffers, as a quantized model's does",
            code=Code.QUANTIZED_BASE,
            details=derived,
            hint="Load the base from its files again.",
        )
    require_fit(
        "the state dict", {name: tuple(value.shape) for name, value in values.items()}, targets, targets
    )
    require_tied_alike("the state dict", values, targets)
    in_engine = find_engine(model) is not None
    replaced = {
        id(old): torch.nn.Parameter(new.detach(), old.requires_grad)
        if isinstance(old, torch.nn.Parameter)
        else new
        for old, new in ((targets[name], values[name]) for name in values if assign and not in_engine)
        if not is_partitioned(old) and not hasattr(old, "_hp_mapping")
    }
    copied = {name: targets[name] for name in targets if name in values and id(targets[name]) not in replaced}
    require_writable(model, copied)
    set_values(model, copied, values)
    for name, old in targets.items():
        if id(old) in replaced:
            owner, _, attribute = name.rpartition(".")
            setattr(view.get_submodule(owner), attribute, replaced[id(old)])


def require_fit(
    label: str, shapes: Mapping[str, Shape], targets: Mapping[str, torch.Tensor], required: Collection[str]
) -> None:
    """Raise unless each of `shapes` fits its target and each of `required` is given, by any name."""
    given = {id(targets[name]) for name in shapes if name in targets}
    problems = [f"{name} is not in the model" for name in shapes if name not in targets]
    problems += [f"{name} is missing" for name in required if id(targets[name]) not in given]
    problems += [
        f"{name} is {list(shape)}, and {list(full_shape(targets[name]))} in the model"
        for name, shape in shapes.items()
        if name in targets and tuple(shape) != full_shape(targets[name])
    ]
    if problems:
        raise InputError(
            f"{label} does not fit the model in {counted(len(problems), 'tensor')}",
            code=Code.UNMATCHED,
            details=problems,
            hint="Build the model as it was when this was saved.",
        )


def require_tied_alike(
    label: str, values: Mapping[str, torch.Tensor], targets: Mapping[str, torch.Tensor]
) -> None:
    first_names: dict[int, str] = {}
    pairs = [(first_names.setdefault(id(targets[name]), name), name) for name in values]
    if differing := [f"{a} and {b}" for a, b in pairs if a != b and not torch.equal(values[a], values[b])]:
        raise InputError(
            f"{label} gives different values to weights that the model ties",
            code=Code.CONFLICTING_TENSORS,
            details=differing,
            hint="Load the model with tie_word_embeddings=False.",
        )


def require_writable(model: torch.nn.Module, targets: Mapping[str, torch.Tensor]) -> None:
    if empty := [name for name, tensor in targets.items() if tensor.is_meta]:
        raise UsageError(
            f"the model has {counted(len(empty), 'tensor')} on the meta device, which holds no values",
            details=empty,
            hint="Load the model without offloading, or pass assign=True to load_base_state_dict.",
        )
    if find_engine(model) is None and any(hasattr(tensor, "_hp_mapping") for tensor in targets.values()):
        raise UsageError(
            "DeepSpeed keeps float32 copies of these weights, with which its next step would undo the load",
            hint="Pass the engine, not the module inside it.",
        )


def set_values(
    model: torch.nn.Module, targets: Mapping[str, torch.Tensor], values: Mapping[str, torch.Tensor]
) -> None:
    """Copy `values` into `targets`, and into DeepSpeed's master weights. All processes pass the same.

    Master weights that already round to the new values are more exact than those, and stay.
    """
    stale = False
    for group in group_by_size(targets):
        with gathered(group.values(), modifier_rank=0), torch.no_grad():
            for name, target in group.items():
                value = values[name].to(target.device)
                if target.requires_grad and not is_partitioned(target):
                    stale |= not torch.equal(target, value.to(target.dtype))
                elif target.requires_grad and getattr(target, "_z3_optimizer", None):
                    _set_master_partition(target, value)
                target.copy_(value)
    optimizer = getattr(find_engine(model), "optimizer", None)
    if stale and hasattr(optimizer, "refresh_fp32_params"):
        optimizer.refresh_fp32_params()  # type: ignore[union-attr]


def _set_master_partition(parameter: torch.nn.Parameter, value: torch.Tensor) -> None:
    # safe_set_full_fp32_param fails on a parameter that does not divide evenly between the processes.
    from deepspeed.utils import safe_get_local_fp32_param, safe_set_local_fp32_param

    master = safe_get_local_fp32_param(parameter)
    start = torch.distributed.get_rank(parameter.ds_process_group) * len(master)
    own = value.reshape(-1)[start : start + len(master)].to(master)
    own = torch.nn.functional.pad(own, (0, len(master) - len(own)))
    if not torch.equal(master.to(parameter.dtype).to(master), own):
        safe_set_local_fp32_param(parameter, own)
