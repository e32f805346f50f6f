"""Each command once, with peft as the judge. `make test-oldest` runs this on the lowest versions allowed."""

import gguf
import peft
import pytest
import torch
import transformers as tf

from adapterctl import live
from tests.support.files import random, read_tensors, write_base
from tests.support.models import assert_same_logits, load, lora, save_pair, tiny_model, trained


@pytest.fixture
def run(cli, monkeypatch, tmp_path):
    def call(line):
        done = cli(*line.split())
        assert done.status == 0, done.err
        return done.out

    monkeypatch.chdir(tmp_path)
    call.wrapped = save_pair(tmp_path, tiny_model(hidden_size=64, intermediate_size=128), lora())[2]
    return call


def with_adapter(path):
    return peft.PeftModel.from_pretrained(load("base"), path)


def test_merge_and_the_commands_that_read(run):
    for engine in ("stream", "model"):
        run(f"merge adapter --base base --engine {engine} -o {engine}")
        assert_same_logits(load(engine), run.wrapped)
    assert "14 of 14 modules" in run("inspect adapter --base base --stats")
    assert "14 of 14 updated tensors" in run("check adapter --base base --merged stream")
    run("diff stream model --atol 1e-6")
    assert "--max-shard-size" in run("completions bash") and "merge" in run("--help")


def test_commands_that_write_adapters(run, tmp_path):
    torch.save(run.wrapped.state_dict(), "whole.pt")
    (tmp_path / "rules.yaml").write_text("- rename: {'^module[.]': ''}")
    run("extract whole.pt --alpha 6 -o extracted")
    run("remap-keys extracted --add-prefix module -o wrapped")
    run("remap-keys wrapped --rules rules.yaml --base base -o repaired")
    run("combine repaired:3 adapter:-2 -o combined")
    run("resize combined --rank 2 -o resized")
    assert_same_logits(with_adapter("resized"), run.wrapped)
    run("remap-keys adapter --base base -o adapter.gguf")
    assert len(gguf.GGUFReader("adapter.gguf").tensors) == 28


def test_quantized_output_loads(run):
    run("merge adapter --base base --quantize nf4 -o small")
    model = tf.AutoModelForCausalLM.from_pretrained("small", device_map="cpu")
    assert type(model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"


def test_tower_and_prefix(run, tmp_path):
    write_base(tmp_path / "vision", {"visual.blocks.0.weight": random(4, 4)}, model_type="qwen2_vl")
    run("split-vit vision -o split")
    assert len(read_tensors(tmp_path / "split/vit.safetensors")) == 1
    prefixed = trained(load("base"), peft.PrefixTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"))
    prefixed.save_pretrained("prefix")
    run("load-prefix prefix --base base -o deployed")
    assert_same_logits(peft.PeftModel.from_pretrained(load("deployed/base"), "deployed/adapter"), prefixed)


def test_live_state_dict(run):
    torch.testing.assert_close(
        live.adapter_state_dict(run.wrapped), peft.get_peft_model_state_dict(run.wrapped)
    )
