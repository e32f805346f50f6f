"""Every command that `check` prints or names is run, and peft or transformers loads what it writes."""

import copy
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import save_file

import adapterctl
from tests.commands.check.test_check import codes, repaired
from tests.support.files import random
from tests.support.models import assert_same_logits, load, lora, tiny_model, trained
from tests.support.peft_loading import rewrite_keys
from tests.support.peft_methods import METHODS, save_trained

ON = {"target_modules": ["q_proj", "down_proj"]}
CONFIGS = {
    "lora": lora(**ON),
    "rslora": lora(use_rslora=True, **ON),
    "patterns": lora(rank_pattern={"q_proj": 3}, alpha_pattern={"q_proj": 1}, **ON),
    "dora": lora(use_dora=True, use_rslora=True, **ON),
    "pissa": lora(init_lora_weights="pissa", use_rslora=True, **ON),
    "olora": lora(init_lora_weights="olora", use_rslora=True, **ON),
    "activated": lora(alora_invocation_tokens=[5], use_rslora=True, task_type="CAUSAL_LM", **ON),
    "frozen-head": lora(target_modules=["lm_head"]),
    "trained-head": lora(modules_to_save=["lm_head"], **ON),
    "tokens": lora(trainable_token_indices=[5], **ON),
    "loha": peft.LoHaConfig(r=2, alpha=3, **ON),
    "lokr": peft.LoKrConfig(r=1, alpha=3, **ON),
    "ia3": peft.IA3Config(feedforward_modules=["down_proj"], **ON),
    "adalora": peft.AdaLoraConfig(init_r=3, target_r=2, total_step=9, **ON),
    "oft": peft.OFTConfig(oft_block_size=4, **ON),
    "prompt": peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}
pytestmark = pytest.mark.filterwarnings("ignore")


def healthy(folder):
    return folder


def lone(folder):
    return (folder / "adapter_model.safetensors").rename(folder / "best.safetensors")


def compiled(folder):
    return rewrite_keys(folder, lambda key: f"_orig_mod.{key}")


def moved(folder):
    return rewrite_keys(folder, lambda key: key.replace("model.layers", "model.language_model.layers"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model, folder = tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("base")
    model.save_pretrained(folder)
    return model, folder


def assert_advice_works(cli, path, llama, wrapped):
    """Returns the codes of the findings that had a command."""
    model, base = llama
    runs = (
        adapterctl.check(path, base=base, for_=runtime)
        for runtime in (None, "peft", "vllm", "sglang", "llama.cpp", "mlx")
    )
    findings = [finding for report in runs for finding in report.findings]
    for finding in {finding.command: finding for finding in findings if finding.command}.values():
        fixed = repaired(cli, finding)
        if "--to mlx" in finding.command:
            adapterctl.merge(fixed, base=base, output=path.parent / "from-mlx")
            assert_same_logits(load(path.parent / "from-mlx"), wrapped, 1e-3)
        else:
            assert_same_logits(peft.PeftModel.from_pretrained(copy.deepcopy(model), fixed), wrapped, 1e-3)
        shutil.rmtree(fixed)
    named = {name for finding in findings for name in re.findall(r"`adapterctl ([^`]+)`", finding.hint or "")}
    output = path.parent / "advised"
    if named & {"merge", "merge --engine model"}:
        adapterctl.merge(path, base=base, output=output / "merged")
        assert_same_logits(load(output / "merged"), wrapped, 1e-3)
    if "load-prefix" in named and not any(finding.command for finding in findings):
        adapterctl.load_prefix(path, base=base, output=output / "prefix")
    if "remap-keys --to gguf" in named:
        adapterctl.remap_keys(path, base=base, output=output / "adapter.gguf")
    return {finding.code for finding in findings if finding.command and "--to mlx" not in finding.command}


# Without a formula for OFT, `check` cannot tell where its modules belong.
CASES = [(k, d) for k in CONFIGS for d in (healthy, lone, compiled, moved) if (k, d) != ("oft", moved)]


@pytest.mark.parametrize(("kind", "damage"), CASES)
def test_advice_for_every_kind_and_runtime(kind, damage, llama, cli, tmp_path):
    wrapped = trained(llama[0], copy.deepcopy(CONFIGS[kind]), size=0.03)
    wrapped.save_pretrained(tmp_path / "adapter")
    offered = assert_advice_works(cli, damage(tmp_path / "adapter"), llama, wrapped)
    assert ("wrapped-keys" in offered) == (damage is compiled)
    if kind == "lora":
        expected = {lone: {"not-a-peft-folder"}, compiled: {"wrapped-keys"}, moved: {"wrong-names"}}
        assert offered == expected.get(damage, set())


def test_keys_of_every_method_pass_as_peft_saves_them(tmp_path):
    model = tiny_model(attention_bias=True, num_hidden_layers=1)
    for method in METHODS:
        save_trained(tmp_path / method, model, method)
        assert codes(adapterctl.check(tmp_path / method, headers_only=True), "error") == [], method


def test_whole_model_and_mlx_adapter_become_peft_folders(llama, cli, tmp_path):
    wrapped = trained(llama[0], lora(target_modules=["embed_tokens", "q_proj"]))
    wrapped.save_pretrained(tmp_path / "adapter")
    adapterctl.remap_keys(tmp_path / "adapter", to="mlx", base=llama[1], output=tmp_path / "mlx")
    wrapped.peft_config["default"].save_pretrained(tmp_path / "whole")
    torch.save(wrapped.state_dict(), tmp_path / "whole/model_step9.pt")
    for path in (tmp_path / "mlx", tmp_path / "whole/model_step9.pt"):
        assert "not-a-peft-folder" in assert_advice_works(cli, path, llama, wrapped)


def test_untrained_whole_tensor_is_dropped(llama, cli, tmp_path):
    wrapped = trained(llama[0], lora(**ON))
    wrapped.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert assert_advice_works(cli, tmp_path / "adapter", llama, wrapped) == {"whole-tensors"}


@pytest.mark.parametrize("runtime", ["peft", "vllm", "sglang", "llama.cpp"])
def test_chatglm_prefix_is_sent_to_no_command_that_refuses_it(runtime, tmp_path):
    torch.save({"transformer.prefix_encoder.embedding.weight": random(4, 16)}, tmp_path / "pytorch_model.bin")
    report = adapterctl.check(tmp_path, for_=runtime)
    assert not report.ok
    assert all("load-prefix" in finding.advice and not finding.command for finding in report.findings)


def test_conversion_that_would_be_refused_is_not_offered(tmp_path):
    stem = "lora_unet_mid_block_attentions_0_proj_in"
    save_file(
        {f"{stem}.lokr_w1": random(2, 2), f"{stem}.lokr_w2": random(4, 4)}, tmp_path / "lokr.safetensors"
    )
    (finding,) = adapterctl.check(tmp_path / "lokr.safetensors", for_="peft").findings
    assert (finding.code, finding.command) == ("not-a-peft-folder", None)
