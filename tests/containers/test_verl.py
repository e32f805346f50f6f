"""verl's checkpoints, with torch's own DTensors, and DCP folders in the safetensors format."""

import json

import pytest
import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import adapterctl
from tests.support.models import assert_same_logits, load, lora, tiny_model, trained
from tests.support.peft_loading import load_strictly


def save_as_verl(folder, wrapped, replicas, shards):
    """Each process saves its own state dict, as FSDPCheckpointManager does."""
    (folder / "huggingface").mkdir(parents=True)
    wrapped.config.save_pretrained(folder / "huggingface")
    size = replicas * shards
    for process in range(size):
        distributed.init_process_group("fake", rank=process, world_size=size, store=FakeStore())
        try:
            mesh = init_device_mesh("cpu", (replicas, shards), mesh_dim_names=("ddp", "fsdp"))
            mesh, placements = (mesh, [Replicate(), Shard(0)]) if replicas > 1 else (mesh["fsdp"], [Shard(0)])
            state = {}
            for name, tensor in wrapped.state_dict().items():
                piece = [*tensor.chunk(shards), *[tensor[:0]] * shards][process % shards].clone()
                state[name] = DTensor.from_local(
                    piece, mesh, placements, shape=tensor.shape, stride=tensor.stride()
                )
            torch.save(state, folder / f"model_world_size_{size}_rank_{process}.pt")
            torch.save({"step": torch.ones(1)}, folder / f"optim_world_size_{size}_rank_{process}.pt")
        finally:
            distributed.destroy_process_group()
    (folder / "lora_train_meta.json").write_text(
        json.dumps({"r": 2, "lora_alpha": 6, "task_type": "CAUSAL_LM"})
    )
    return folder


@pytest.mark.parametrize(("replicas", "shards"), [(1, 2), (1, 3), (2, 2)])
def test_extract_joins_the_processes(replicas, shards, tmp_path):
    model = tiny_model()
    wrapped = trained(model, lora())
    adapterctl.extract(save_as_verl(tmp_path / "actor", wrapped, replicas, shards), output=tmp_path / "out")
    assert_same_logits(load_strictly(model, tmp_path / "out"), wrapped)


def test_other_commands_point_to_the_adapter_and_a_missing_process_is_named(tmp_path):
    wrapped = trained(tiny_model(), lora())
    actor = save_as_verl(tmp_path / "actor", wrapped, 1, 2)
    wrapped.save_pretrained(actor / "lora_adapter")
    with pytest.raises(adapterctl.InputError, match=r"Name .*actor/lora_adapter"):
        adapterctl.inspect(actor)
    (actor / "model_world_size_2_rank_1.pt").unlink()
    with pytest.raises(adapterctl.InputError, match=r"lacks model_world_size_2_rank_1\.pt"):
        adapterctl.extract(actor, output=tmp_path / "out")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_dcp_in_the_safetensors_format(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "base")
    wrapped = trained(model, lora())
    writer = dcp.FileSystemWriter(tmp_path / "run", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": wrapped.state_dict(), "step": 7}, storage_writer=writer)
    adapterctl.extract(tmp_path / "run", alpha=6, output=tmp_path / "adapter")
    adapterctl.merge(tmp_path / "adapter", base=tmp_path / "base", output=tmp_path / "out")
    assert_same_logits(load(tmp_path / "out"), wrapped)
