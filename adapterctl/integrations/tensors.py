"""The tensors of a live model: converted, gathered whole where ZeRO-3 has partitioned them, and set.

Gathering is collective: every process must make the same calls, with the same parameters in the same order.
"""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from adapterctl.errors import AdapterctlError, Code, InputError, UsageError, missing_extra
from adapterctl.integrations.wrappers import find_engine
from adapterctl.tensors import BY_NAME, Shape, TensorRef
from adapterctl.text import counted


class TorchTensor(TensorRef):
    """A whole tensor in memory, on any device. It is not copied, so it must not change while it is read."""

    __slots__ = ("_bytes",)

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(BY_NAME[str(tensor.dtype).removeprefix("torch.")], tensor.shape)
        self._bytes = tensor.detach().contiguous().view(-1).view(torch.uint8)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        buffer[:] = memoryview(self._bytes[offset : offset + len(buffer)].cpu().numpy())


def to_torch(tensor: TensorRef) -> torch.Tensor:
    dtype = getattr(torch, tensor.dtype.name)
    if not tensor.numel:
        return torch.empty(tensor.shape, dtype=dtype)
    return torch.frombuffer(tensor.read(), dtype=dtype).reshape(tensor.shape)


class ReadOnDemand(Mapping[str, torch.Tensor]):
    """A table that reads a tensor each time it is looked up, and keeps none."""

    def __init__(self, tensors: Mapping[str, TensorRef]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        return to_torch(self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


GROUP_BYTES = 256 << 20


def start_deepspeed() -> None:
    """Have DeepSpeed join the process group, or create the launcher's. Needs no compiler."""
    try:
        import deepspeed
    except ImportError:
        raise missing_extra("deepspeed", "partitioning a model between processes") from None

    # On a CPU, DeepSpeed would compile a shared-memory all-reduce that only inference uses.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(verbose=False)


def is_partitioned(tensor: torch.Tensor) -> bool:
    """Whether ZeRO-3 manages `tensor`, even if it is gathered just now."""
    return hasattr(tensor, "ds_id")


def full_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return tuple(tensor.ds_shape if is_partitioned(tensor) else tensor.shape)


@contextlib.contextmanager
def gathered(tensors: Iterable[torch.Tensor], modifier_rank: int | None = None) -> Iterator[None]:
    """Inside the block, `tensors` hold their whole values.

    Changes to a partitioned parameter are lost at the end, unless `modifier_rank` names the process whose
    values to keep. Parameters that an outer block has gathered are left to it.
    """
    pending = [t for t in tensors if is_partitioned(t) and not getattr(t, "_adapterctl_gathered", False)]
    with contextlib.ExitStack() as stack:
        # One collective carries one type.
        for dtype in dict.fromkeys(parameter.dtype for parameter in pending):
            from deepspeed import zero

            alike = [parameter for parameter in pending if parameter.dtype == dtype]
            stack.enter_context(zero.GatheredParameters(alike, modifier_rank=modifier_rank))
        try:
            for parameter in pending:
                parameter._adapterctl_gathered = True
            yield
        finally:
            for parameter in pending:
                parameter._adapterctl_gathered = False


def _group_by_size(tensors: Mapping[str, torch.Tensor]) -> list[dict[str, torch.Tensor]]:
    """`tensors` in order, cut into groups of at most `GROUP_BYTES` when whole. A larger tensor is alone."""
    groups: list[dict[str, torch.Tensor]] = []
    size = 0
    for name, tensor in tensors.items():
        own = math.prod(full_shape(tensor)) * tensor.element_size()
        if not groups or size + own > GROUP_BYTES:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += own
    return groups


def whole_copies(tensors: Mapping[str, torch.Tensor], keep: bool) -> dict[str, torch.Tensor]:
    """A copy of each tensor on the CPU. A process that passes `keep=False` takes part and gets nothing."""
    copies = {}
    for group in _group_by_size(tensors):
        with gathered(group.values()):
            for name, tensor in group.items() if keep else ():
                copies[name] = tensor.detach().to("cpu", copy=True).contiguous()
    return copies


def is_first_process() -> bool:
    return not (_has_peers() and torch.distributed.get_rank())


def gather_whole(tensors: Mapping[str, torch.Tensor], keep: bool) -> dict[str, torch.Tensor]:
    """CPU copies of the partitioned tensors, and the others as they are. Empty without `keep`."""
    copies = whole_copies({name: t for name, t in tensors.items() if is_partitioned(t)}, keep)
    return {name: copies.get(name, tensor).detach() for name, tensor in tensors.items()} if keep else {}


def gather_for_writing(tensors: Mapping[str, torch.Tensor], writes: bool) -> dict[str, TensorRef]:
    return {name: TorchTensor(tensor) for name, tensor in gather_whole(tensors, writes).items()}


@contextlib.contextmanager
def keep_in_step(models: Iterable[torch.nn.Module]) -> Iterator[None]:
    """If a model is partitioned, all processes leave the block together, and one's failure is raised on all.

    A process that failed alone would leave the others waiting in their next gather.
    """
    if not _has_peers() or not any(is_partitioned(p) for model in models for p in model.parameters()):
        yield
        return
    failures: list[AdapterctlError | None] = [None] * torch.distributed.get_world_size()
    try:
        yield
    except Exception as error:
        told = error if isinstance(error, AdapterctlError) else AdapterctlError(repr(error))
        torch.distributed.all_gather_object(failures, told)
        raise
    torch.distributed.all_gather_object(failures, None)
    for rank, failure in enumerate(failures):
        if failure:
            failure.message += f" (on rank {rank})"
            raise failure


def _has_peers() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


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
    for group in _group_by_size(targets):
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
