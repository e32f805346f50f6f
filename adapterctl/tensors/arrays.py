"""numpy, imported on first use: a command that reads only headers does not pay for it."""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["Array", "np"]


class _LazyNumpy:
    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module("numpy"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    import numpy as np

    Array = np.typing.NDArray[Any]
else:
    np, Array = _LazyNumpy(), Any
