"""Reading an alpha tensor, and refusing what a diffusion dialect cannot hold."""

from __future__ import annotations

from adapterctl.adapters.adapter import Adapter
from adapterctl.errors import Code, InputError, UnsupportedError
from adapterctl.tensors import views
from adapterctl.tensors.ref import TensorRef


def scalar(source: str, tensor: TensorRef, label: str) -> float:
    from adapterctl.tensors.floats import read_floats

    if tensor.numel != 1:
        raise InputError(
            f"{label}: {source} has shape {list(tensor.shape)}, where one number is expected",
            code=Code.BAD_FORMAT,
            hint="Save the adapter again, or leave the tensor out with --exclude and pass --alpha.",
        )
    return float(read_floats(views.reshape(tensor, (1,)))[0])


def inexpressible(
    adapter: Adapter, dialect: str, reason: str, names: list[str], hint: str | None = None
) -> UnsupportedError:
    return UnsupportedError(
        f"{adapter.label} cannot be written for {dialect}: {reason}",
        code=Code.LOSSY_CONVERSION,
        details=names,
        hint=hint or "`adapterctl merge` can still fold it into a model. Or leave these out with --exclude.",
    )
