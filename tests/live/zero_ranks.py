"""What each rank of `test_zero.py` runs. A case that passes writes FOLDER/CASE.RANK.

deepspeed --num_gpus 2 --module tests.live.zero_ranks FOLDER CASE...
"""

import os
import sys
from pathlib import Path

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as tf
from deepspeed.utils import safe_get_full_fp32_param
from torch.nn.parallel import DistributedDataParallel
from transformers.integrations import HfDeepSpeedConfig

from adapterctl import InputError, OutputError, UsageError, live
from adapterctl.integrations.tensors import start_deepspeed
from tests.support.files import read_tensors
from tests.support.live_models import (
    assert_equal_tensors,
    copies,
    flux,
    flux_output,
    image_batch,
    llava,
    trainable,
)
from tests.support.models import disturb, logits, lora, tiny_model, trained


def settings(stage=3, bf16=True):
    zero = {"stage": stage, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 20}
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "bf16": {"enabled": bf16}}


def partitioned(load, bf16=True):
    """What `load` returns while transformers is told to use ZeRO-3."""
    told = HfDeepSpeedConfig(settings(bf16=bf16))
    loaded = load()
    del told
    return loaded


def assert_partitioned(parameters):
    large = [p for p in parameters if p.ds_numel > 20]
    assert large and all(p.numel() == 0 and p.ds_tensor.numel() == (p.ds_numel + 1) // 2 for p in large)


def start(model, rate, **changes):
    optimizer = torch.optim.AdamW(trainable(model), lr=rate)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings(**changes))[0]


def step(engine, dtype=torch.bfloat16):
    engine.backward(engine(**image_batch(dtype, seed=dist.get_rank())).loss)
    engine.step()


def weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return copies(live.unwrap(model).named_parameters())


def base_llava(root, stage=3, bf16=True):
    def load():
        return tf.LlavaForConditionalGeneration.from_pretrained(root / "llava")

    return partitioned(load, bf16) if stage == 3 else load()


def resume(root, **changes):
    dtype = torch.bfloat16 if changes.get("bf16", True) else torch.float32
    output = root / f"saved-{changes.get('stage', 3)}-{dtype}"
    engine = start(live.prepare_lora_llm(base_llava(root, **changes), lora(r=3)), 0.01, **changes)
    first = weights(engine)
    step(engine, dtype)
    step(engine, dtype)
    if changes.get("stage", 3) == 3:
        assert_partitioned(list(engine.parameters()))
        assert any(p.ds_numel % 2 for p in trainable(engine))
    live.save_lora_llm(engine, output)
    dist.barrier()
    saved = weights(engine)
    changed = [name for name in saved if not torch.equal(saved[name], first[name])]
    assert all(any(part in name for name in changed) for part in ("lora_B", "vision_tower", "projector"))
    trained_names = [name for name, p in engine.module.named_parameters() if p.requires_grad]
    assert_equal_tensors(read_tensors(output), {n.replace(".default", ""): saved[n] for n in trained_names})

    after_engine = start(live.prepare_lora_llm(base_llava(root, **changes), lora(r=3)), 0.0, **changes)
    step(after_engine, dtype)  # Small parameters stay gathered after a step.
    live.load_lora_llm(after_engine, output)
    before_engine = start(live.load_lora_llm(base_llava(root, **changes), output), 0.0, **changes)
    for resumed in (after_engine, before_engine):
        assert [name for name, p in resumed.module.named_parameters() if p.requires_grad] == trained_names
        assert_equal_tensors(weights(resumed), saved)
        step(resumed, dtype)
        assert_equal_tensors(weights(resumed), saved)
    return engine, output


def resume_bf16(root):
    engine, output = resume(root)
    masters = [safe_get_full_fp32_param(p).clone() for p in trainable(engine)]
    live.load_lora_llm(engine, output)
    assert all(map(torch.equal, map(safe_get_full_fp32_param, trainable(engine)), masters))


def resume_fp32(root):
    resume(root, bf16=False)


def resume_stage_2(root):
    engine, output = resume(root, stage=2)
    with pytest.raises(UsageError, match="Pass the engine"):
        live.load_lora_llm(engine.module, output)


def only_trainable_parameters_are_gathered(root):
    engine = start(live.prepare_lora_llm(base_llava(root), lora()), 0.0)
    seen, enter = [], deepspeed.zero.GatheredParameters.__enter__

    def watched(context):
        seen.append(context.params)
        return enter(context)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed.zero.GatheredParameters, "__enter__", watched)
        patch.setattr("adapterctl.integrations.tensors.GROUP_BYTES", 1000)
        live.save_lora_llm(engine, root / "watched")
    assert {id(p) for group in seen for p in group} == set(map(id, trainable(engine)))
    assert max(sum(2 * p.ds_numel for p in group) for group in seen) <= 1000
    assert_partitioned(list(engine.parameters()))


def one_ranks_failure_is_raised_on_all(root):
    engine = start(live.prepare_lora_llm(base_llava(root), lora()), 0.0)
    live.save_lora_llm(engine, root / "once")
    with pytest.raises(OutputError, match="already exists"):
        live.save_lora_llm(engine, root / "once")
    with pytest.raises(InputError, match="does not exist"):
        live.load_lora_llm(engine, root / ("absent" if dist.get_rank() else "once"))
    frozen_tower = start(
        peft.PeftModel.from_pretrained(base_llava(root), root / "once", is_trainable=True), 0.0
    )
    with pytest.raises(UsageError, match="would not be trained"):
        live.load_lora_llm(frozen_tower, root / "once")


def state_dicts(root):
    base = tiny_model("qwen2")
    model = trained(base, lora(bias="lora_only", modules_to_save=["lm_head"]))
    expected = copies(peft.get_peft_model_state_dict(model))
    engine = start(model, 0.0, bf16=False)
    assert_partitioned(list(engine.parameters()))
    assert live.unwrap(engine) is model and live.unwrap(engine, keep_peft=False) is model.get_base_model()
    assert_equal_tensors(live.adapter_state_dict(engine), expected)
    assert bool(live.adapter_state_dict(engine, rank0_only=True)) == (dist.get_rank() == 0)
    assert dict(live.base_named_parameters(engine)).keys() == dict(base.named_parameters()).keys()
    for assign in (False, True):
        disturb(base.parameters())
        live.load_base_state_dict(engine, base.state_dict(), assign=assign)
        tokens = torch.tensor([[3, 4, 5]])
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()
        assert_equal_tensors(live.base_state_dict(engine), base.state_dict())
    assert_partitioned(list(engine.parameters()))


def loading(root):
    base, adapter = root / "llama", root / "adapter"
    expected = logits(peft.PeftModel.from_pretrained(tiny_model(), adapter))
    with_prefix = logits(peft.PeftModel.from_pretrained(tiny_model(), root / "prefix"))
    for load, wanted in (
        (lambda: live.load_base(base), logits(tiny_model())),
        (lambda: live.load_merged(base, adapter), expected),
        (lambda: live.load_with_adapters(base, {"a": adapter}, active="a"), expected),
        (lambda: live.load_with_prefix(base, root / "prefix"), with_prefix),
    ):
        model = partitioned(load, bf16=False).model
        assert_partitioned(p for _, p in live.base_named_parameters(model))
        engine = deepspeed.initialize(model=model, config=settings(bf16=False))[0]
        torch.testing.assert_close(logits(engine.module), wanted, atol=1e-4, rtol=1e-4)


def ddp(root):
    model = DistributedDataParallel(live.prepare_lora_llm(llava(), lora()), find_unused_parameters=True)
    model(**image_batch(seed=dist.get_rank())).loss.backward()
    torch.optim.SGD(trainable(model), lr=0.1).step()
    live.save_lora_llm(model, root / f"ddp-{dist.get_rank()}")
    dist.barrier()
    assert not (root / "ddp-1").exists()
    assert_equal_tensors(weights(live.load_lora_llm(llava(), root / "ddp-0")), weights(model))


def accelerate_hooks(root):
    from accelerate import Accelerator, DeepSpeedPlugin, PartialState

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    PartialState(backend="gloo")
    plugin = DeepSpeedPlugin(
        hf_ds_config=settings() | {"gradient_accumulation_steps": 1}, zero3_init_flag=False
    )
    accelerator = Accelerator(deepspeed_plugin=plugin)

    def prepared(model, rate):
        accelerator.free_memory()
        hooks = live.register_adapter_hooks(accelerator, model, layout="diffusers")
        return hooks, *accelerator.prepare(model, torch.optim.AdamW(trainable(model), lr=rate))

    def train(engine):
        accelerator.backward(flux_output(engine, torch.bfloat16).float().square().mean())

    hooks, engine, _ = prepared(flux(), 0.01)
    train(engine)
    assert_partitioned(list(engine.parameters()))
    accelerator.save_state(root / "run")
    saved = weights(engine)
    assert all(tensor.any() for name, tensor in saved.items() if "lora_B" in name)
    for file in (root / "run").rglob("*model_states.pt"):
        assert torch.load(file)["frozen_param_fragments"] is None
    assert read_tensors(root / "run" / "style") and read_tensors(root / "run" / "subject")
    hooks.remove()

    _, engine, optimizer = prepared(flux(), 0.0)
    accelerator.load_state(root / "run")
    assert_equal_tensors(weights(engine), saved)
    optimizer.param_groups[0]["lr"] = 0.0
    train(engine)
    assert_equal_tensors(weights(engine), saved)


if __name__ == "__main__":
    folder, *names = [argument for argument in sys.argv[1:] if not argument.startswith("--local_rank")]
    start_deepspeed()
    llava()  # A class that is first imported inside zero.Init can be built only once.
    for name in names:
        globals()[name](Path(folder))
        Path(folder, f"{name}.{dist.get_rank()}").write_text("passed")
    dist.destroy_process_group()
