"""The manual's path from a Trainer run on a real model to a folder that is ready to publish."""

import re
import runpy
import shutil

import peft
import pytest
import torch
import transformers as tf
from huggingface_hub import ModelCard, snapshot_download

import adapterctl
from tests.support.docs import ROOT, run_guide
from tests.support.models import load

MODEL = "HuggingFaceTB/SmolLM2-135M"


def test_the_guides_run_becomes_a_checked_model_with_a_card(capsys, with_llama_cpp, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "docs/train.py"))
    for guide in ("release", "serving", "ci"):
        run_guide(guide, tmp_path)
    adapterctl.combine("run", last=2, method="mean", output="average")
    adapterctl.remap_keys("average", drop_frozen=True, output="small")
    printed = capsys.readouterr().out
    assert re.search(rf"{MODEL} at [0-9a-f]{{7}} \(from adapter_config.json\)", printed)
    assert float(re.search(r"keeps ([\d.]+)% of what was learned", printed)[1]) > 99
    card = ModelCard.load(tmp_path / "merged/README.md").data
    assert (card.base_model, card.license) == (MODEL, "apache-2.0")
    sizes = [(tmp_path / name / "adapter_model.safetensors").stat().st_size for name in ("average", "small")]
    assert sizes[0] > 10 * sizes[1]

    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path / "merged")
    chat = [{"role": "user", "content": "Name a cheese."}]
    prompt = tokenizer.apply_chat_template(chat, return_tensors="pt")

    def answer(model, **settings):
        return tokenizer.decode(model.generate(**prompt, max_new_tokens=12, do_sample=False, **settings)[0])

    def load_with_peft(adapter):
        base = tf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return peft.PeftModel.from_pretrained(base, adapter)

    # What so short a run learns differs between processors, so peft says what the answer is.
    best = load_with_peft(tmp_path / "run/checkpoint-12")
    merged = answer(load(tmp_path / "merged", dtype=torch.float32))
    assert merged == answer(best, eos_token_id=tokenizer.eos_token_id) and merged.endswith("<|end|>")
    average, small = (load_with_peft(tmp_path / name)(**prompt).logits for name in ("average", "small"))
    torch.testing.assert_close(small, average, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_local_copy_of_a_real_model_loses_no_file_that_its_loaders_read(name, tmp_path):
    skipped = ["*.bin", "*.h5", "*.ot", "*.msgpack", "onnx/*", "openvino/*", "train_*", "data_*", ".git*"]
    base = shutil.copytree(snapshot_download(name, ignore_patterns=skipped), tmp_path / "base")
    report = adapterctl.remap_keys(base, output=tmp_path / "out", dry_run=True)
    assert not report.left_out_files and len(report.files) > 10
