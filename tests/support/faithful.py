"""The assertion behind every writer: what the user gets is what the user had."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support import multimodal
from tests.support.accounting import assert_accounted
from tests.support.models import load, logits
from tests.support.peft_loading import load_strictly


def assert_faithful(report, inputs, expected, base=None, tolerance=1e-4):
    """The real loader opens the output with no key missing or left over, it computes what the live model
    `expected` does, and each file and header entry of `inputs` is carried over or listed as left out.

    `base` is the model in memory that an adapter goes on. Returns what was loaded.
    """
    assert_accounted(report, *inputs)
    loaded = _load(Path(report.output), base)
    compute = multimodal.image_logits if expected.config.model_type in multimodal.TOWERS else logits
    torch.testing.assert_close(compute(loaded), compute(expected), atol=tolerance, rtol=tolerance)
    return loaded


def _load(output, base):
    if (output / "base").is_dir():
        return _load(output / "adapter", load(output / "base"))
    if output.is_file():
        model = copy.deepcopy(base)
        model.load_state_dict(load_file(output))
        return model
    if not (output / "adapter_config.json").exists():
        return load(output)
    model = load_strictly(base, output)
    if (tower := output / "vit.safetensors").exists():
        assert not model.load_state_dict(load_file(tower), strict=False).unexpected_keys
    return model
