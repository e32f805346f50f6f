"""Our files in ms-swift and in ChatGLM's code, which run in an environment of their own."""

import os
import subprocess
from pathlib import Path

import peft
import pytest
import torch
import transformers as tf

import adapterctl
from benchmarks.harness import TORCH, Bench
from tests.support import multimodal as mm
from tests.support.models import load
from tests.support.runtimes import CACHE

pytestmark = pytest.mark.interop

SCRIPTS = Path(__file__).parents[1] / "support"


@pytest.fixture(scope="module")
def python():
    return Bench(CACHE).environment("ms-swift", f"--no-compile {TORCH} ms-swift==4.6.0") / "python"


@pytest.fixture
def swift(python):
    return lambda *folders: subprocess.run(
        [python, "-I", SCRIPTS / "swift_lora_llm.py", *folders], check=True
    )


@pytest.fixture
def chatglm(python):
    """ms-swift brings ModelScope. ChatGLM's code needs an old transformers, laid over the new one."""
    older = CACHE / "transformers-4.33"
    if not (older / "transformers").exists():
        packages = ("transformers==4.33.3", "tokenizers==0.13.3", "huggingface_hub==0.25.2")
        subprocess.run(
            [python, "-m", "pip", "install", "-q", "--no-deps", "--target", older, *packages], check=True
        )
    command, variables = (
        [python, SCRIPTS / "chatglm_port.py"],
        os.environ | {"PYTHONPATH": str(older), "HF_HOME": str(older / "home")},
    )
    return lambda *arguments: subprocess.run([*command, *arguments], env=variables, check=True)


def test_ms_swift_reads_our_split_and_we_read_its_save(swift, tmp_path):
    expected = {}
    for family in mm.TOWERS:
        folder = tmp_path / family
        model, inputs = (
            mm.smolvlm() if family == "idefics3" else (mm.tiny_multimodal(family), mm.image_inputs(family))
        )
        model.save_pretrained(folder / "base")
        torch.save(dict(inputs), folder / "inputs.pt")
        live = mm.tuned(
            model, size=0.002 if family == "idefics3" else 0.1, in_place=True, task_type="CAUSAL_LM"
        )
        adapterctl.split_vit(mm.save_whole(live, folder / "run"), output=folder / "ours")
        expected[folder] = inputs, mm.image_logits(live, inputs)
    swift(*expected)

    for folder, (inputs, logits) in expected.items():
        torch.testing.assert_close(torch.load(folder / "ours.pt"), logits, atol=2e-3, rtol=0)
        adapterctl.merge(folder / "theirs", base=folder / "base", output=folder / "merged")
        adapterctl.split_vit(folder / "theirs", join=True, output=folder / "joined")
        base, theirs = (
            tf.AutoModelForImageTextToText.from_pretrained(folder / "base"),
            torch.load(folder / "theirs.pt"),
        )
        assert (mm.image_logits(base, inputs) - theirs).abs().max() > 0.05
        for model in (load(folder / "merged"), peft.PeftModel.from_pretrained(base, folder / "joined")):
            torch.testing.assert_close(mm.image_logits(model, inputs), theirs, atol=2e-3, rtol=0)


def test_chatglms_code_loads_each_conversion(chatglm, tmp_path):
    chatglm("save", tmp_path)
    cases = list(tmp_path.iterdir())
    for case in cases:
        run, base, outputs = case / "run", case / "base", case / "outputs"
        adapterctl.load_prefix(run, base=base, output=outputs / "model")
        adapterctl.load_prefix(run, base=base, fold_projection=True, output=outputs / "folded")
        adapterctl.load_prefix(run, base=base, to="peft", output=case / "peft")
        adapterctl.load_prefix(case / "peft", base=base, to="model", output=outputs / "back")
    chatglm("load", tmp_path)

    assert len(cases) == 4
    for case in cases:
        live = torch.load(case / "live.pt")
        assert (torch.load(case / "base.pt") - live).abs().max() > 0.01
        for name in ("model", "folded", "back"):
            torch.testing.assert_close(torch.load(case / f"{name}.pt"), live, atol=1e-4, rtol=0)
