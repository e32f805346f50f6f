"""Trains tiny adapters under the deepspeed launcher, and saves each run beside its live tensors.

deepspeed --num_gpus W --module tests.support.sharded_training FOLDER CASE...
"""

import gc
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import accelerate
import deepspeed
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from deepspeed.checkpoint import ds_to_universal
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tests.support.models import VOCABULARY, lora, tiny_model, trained

# Odd sizes, so that no tensor divides evenly among the ranks.
SIZES = {"hidden_size": 14, "intermediate_size": 11, "num_attention_heads": 1, "num_key_value_heads": 1}
BUCKET = {"reduce_bucket_size": 10_000}  # The default is gigabytes.
ZERO_SETTINGS = {
    "offload": {"offload_optimizer": {"device": "cpu"}},
    "parameters": {"offload_param": {"device": "cpu"}},
    "elastic": {"elastic_checkpoint": True},
    "scattered": {"contiguous_gradients": False, "reduce_scatter": False},
    "overlap": {"overlap_comm": True},
    "hpz": {"zero_hpz_partition_size": 2},
    "persistent": {"stage3_param_persistence_threshold": 40},
    "gather": {"stage3_gather_16bit_weights_on_model_save": True},
}
SETTINGS = {
    "accumulate": {"data_types": {"grad_accum_dtype": "fp32"}},
    "narrow": {
        "bf16": {"enabled": True, "bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    },
    "autocast": {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}},
    "local": {"checkpoint": {"use_node_local_storage": True}},
}


def adapted(options):
    base = tiny_model("qwen2", **SIZES, tie_word_embeddings="tied" in options)
    extras = {"modules_to_save": ["lm_head"], "bias": "all"} if "extras" in options else {}
    model = trained(base, lora(r=3, rank_pattern={"up_proj": 1}, **extras))
    if "extras" in options:
        model.base_model.model.model.norm.weight.requires_grad_()
    return base, model.train()


def batch(step):
    generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
    tokens = torch.randint(1, VOCABULARY, (1, 6), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def optimizer_for(model, options):
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if "groups" not in options:
        return torch.optim.AdamW(parameters.values(), lr=0.01)
    groups = [[p for name, p in parameters.items() if ("lora_B" in name) == flag] for flag in (True, False)]
    return torch.optim.AdamW([{"params": groups[0], "lr": 0.02}, {"params": groups[1]}], lr=0.01)


def train_zero(folder, model, options):
    zero = {"stage": int(options[0][-1]), **BUCKET}
    if zero["stage"] == 3:
        zero["stage3_param_persistence_threshold"] = 0  # Or tensors this small would stay gathered.
        zero["sub_group_size"] = 100 if "groups" in options else 10**6
    else:
        zero |= {"parameter_alignment": "aligned" in options, "round_robin_gradients": "robin" in options}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero,
        "bf16": {"enabled": "bf16" in options},
        "zero_force_ds_cpu_optimizer": False,  # It would be compiled first.
    }
    for option in options:
        zero |= ZERO_SETTINGS.get(option, {})
        config |= SETTINGS.get(option, {})
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_for(model, options), config=config)
    for step in range(2):
        if step and "twice" in options:
            engine.save_checkpoint(folder, exclude_frozen_parameters=True)
        engine.backward(engine(**batch(step)).loss)
        engine.step()
    engine.save_checkpoint(folder, exclude_frozen_parameters="lean" in options)
    if "universal" in options:
        make_universal(folder)
    elif "lean" in options and dist.get_rank() == 0:
        # Under stage 3 this leaves the empty adapter file that people find.
        save_file(
            peft.get_peft_model_state_dict(model, {k: v.clone() for k, v in model.state_dict().items()}),
            folder / "adapter_model.safetensors",
        )
    return gathered(model)


def make_universal(folder):
    """Leaves only the converted step, as when it is passed on."""
    if dist.get_rank() == 0:
        step = folder / "global_step2"
        flags = ["--input_folder", step, "--output_folder", f"{step}_universal", "--inject_missing_state"]
        with mock.patch.object(
            sys, "argv", ["", *map(str, flags), "--num_extract_workers=1", "--num_merge_workers=1"]
        ):
            ds_to_universal.main(ds_to_universal.parse_arguments())
        shutil.rmtree(step)
        (folder / "latest").unlink()
    dist.barrier()


def by_columns(parameter):
    even = parameter.ndim == 2 and parameter.shape[1] % dist.get_world_size() == 0
    return Shard(1 if even else 0)


def train_fsdp(folder, model, options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.base_model.model.model.layers, model):
        fully_shard(module, mesh=mesh, shard_placement_fn=by_columns if "columns" in options else None)
    optimizer = optimizer_for(model, options)
    model(**batch(0)).loss.backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    if "adapter" in options:
        dcp.save(
            {"model": peft.get_peft_model_state_dict(model, weights)},
            checkpoint_id=folder / "pytorch_model_fsdp_0",
        )
    elif "safetensors" in options:
        files = {name: 1 + ("lora_B" in name) for name in weights}
        dcp.save(
            weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
        )
    elif "accelerate" in options:
        dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0")
        dcp.save({"optimizer": moments}, checkpoint_id=folder / "optimizer_0")
    else:
        dcp.save({"app": {"model": weights, "optim": moments}}, checkpoint_id=folder)
    return {name: tensor.full_tensor().clone() for name, tensor in weights.items()}


def train_with_trainer(folder, model, options):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    accelerate.PartialState(backend="gloo")
    arguments = transformers.TrainingArguments(
        folder.parent,
        max_steps=1,
        per_device_train_batch_size=1,
        learning_rate=0.01,
        optim="adamw_torch",
        deepspeed={"train_micro_batch_size_per_gpu": "auto", "zero_optimization": {"stage": 3, **BUCKET}},
        accelerator_config={"use_configured_state": True},
        disable_tqdm=True,
    )
    samples = [{name: rows[0] for name, rows in batch(step).items()} for step in range(4)]
    transformers.Trainer(model, arguments, train_dataset=samples).train()
    dist.barrier()
    if dist.get_rank() == 0:
        (folder.parent / "checkpoint-1").rename(folder)
    return gathered(model)


def gathered(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def main(root, cases):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    deepspeed.init_distributed("gloo")
    gc.freeze()  # DeepSpeed collects garbage many times a run, which would walk every imported module.
    for case in cases:
        options = case.split("-")
        base, model = adapted(options)
        run = root / case / "run"
        train = {"fsdp": train_fsdp, "trainer": train_with_trainer}.get(options[0], train_zero)
        live = train(run, model, options)
        if dist.get_rank() == 0:
            model.peft_config["default"].save_pretrained(run)
            base.to(next(iter(live.values())).dtype).save_pretrained(root / case / "base")
            save_file(live, root / case / "live.safetensors")
            save_file(peft.get_peft_model_state_dict(model, live), root / case / "peft.safetensors")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, *names = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank")]
    main(Path(folder), names)
