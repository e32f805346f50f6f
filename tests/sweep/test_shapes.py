"""`check MODEL` raises no false alarm on any family, each built without values at its default size."""

import json

import pytest
import torch
import transformers as tf

from adapterctl.architectures.part import Part
from adapterctl.checks.model import check_shapes
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.tensors import F32, views
from tests.sweep.tiny import class_name_of


def build_part(model_type):
    """None if transformers cannot build the type from its defaults."""
    try:
        with torch.device("meta"):
            model = getattr(tf, class_name_of(model_type))._from_config(tf.CONFIG_MAPPING[model_type]())
    except Exception:
        return None
    config = json.loads(model.config.to_json_string()) | {"architectures": [type(model).__name__]}
    tensors = {name: views.zeros(F32, tensor.shape) for name, tensor in model.state_dict().items()}
    return Part(Checkpoint(model_type, "", tensors), config, tensors)


@pytest.mark.interop
def test_no_family_contradicts_its_own_config():
    parts = filter(None, map(build_part, filter(class_name_of, tf.CONFIG_MAPPING.keys())))
    alarms = {base.label: [f.details for f in check_shapes(base)] for base in parts}
    assert len(alarms) > 300 and {name: found for name, found in alarms.items() if found} == {}
