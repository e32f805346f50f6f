import bitsandbytes.functional as bnb
import torch

from adapterctl.adapters.update import Lora
from adapterctl.binding.bind import Placement
from adapterctl.compute.worker import Worker
from adapterctl.plan.plan import Merge, quantize_step
from adapterctl.quantization import list_encoders
from adapterctl.tensors import F32
from adapterctl.tensors.floats import from_floats
from tests.support.files import random


def test_parts_of_a_fused_weight_may_end_inside_a_block():
    weight, a, b = random(3 * 1001, 200), random(1, 200), random(1001, 1)
    update = Lora(a=from_floats(a.numpy()), b=from_floats(b.numpy()), scale=1.0)
    merge = Merge(from_floats(weight.numpy()), (Placement(update, part=(1, 3)),), F32)
    step, worker = quantize_step("weight", merge, list_encoders()["nf4"]), Worker()
    written = [bytearray(slot.nbytes) for slot in step.slots]
    for slot, offset, data in worker.compute_pieces(step):
        written[slot][offset : offset + len(data)] = data
    weight[1001:2002] += b @ a
    codes, state = bnb.quantize_4bit(weight, quant_type="nf4")
    assert torch.equal(torch.frombuffer(written[0], dtype=torch.uint8), codes.flatten())
    assert torch.equal(torch.frombuffer(written[1], dtype=torch.float32), state.absmax)
    assert worker.measures["weight"].changed
