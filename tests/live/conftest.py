import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from tests.support.live_models import one_rank


@pytest.fixture(params=["plain", "ddp", "compiled", "ddp-compiled", "compiled-ddp"])
def wrap(request, monkeypatch):
    """Wraps a model as a training script might, innermost wrapper first."""
    wrappers = {
        "plain": lambda model: model,
        "ddp": DistributedDataParallel,
        "compiled": lambda model: torch.compile(model, backend="eager"),
    }

    def wrapped(model):
        for name in request.param.split("-"):
            model = wrappers[name](model)
        return model

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with one_rank():
        yield wrapped
