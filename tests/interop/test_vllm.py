"""`check --for vllm` against vLLM itself. One engine judges all the adapters of a base."""

import contextlib
from functools import partial

import pytest
import torch
import transformers as tf

import adapterctl
from tests.support.judges import Refused, ask_vllm
from tests.support.models import lora, trained
from tests.support.verdicts import (
    CASES,
    TIED_CASES,
    TOKENS,
    assert_agreed,
    compute_table,
    make_llama,
    pick,
    save_case,
    save_model,
)

pytestmark = pytest.mark.interop


@pytest.fixture(scope="module")
def vllm():
    with ask_vllm() as ask:
        yield ask


def start(vllm, model, folder, **settings):
    model.save_pretrained(folder)
    vllm("start", folder, enable_lora=True, lora_dtype="bfloat16", dtype="bfloat16", **settings)
    return model, folder


def judge(vllm, model, base, case, folder):
    expected = pick(compute_table(save_case(model, case, folder)))
    run = partial(vllm, "log_probabilities", TOKENS, folder)
    assert_agreed("vllm", folder, base, run, expected, pick(compute_table(model)), tolerance=0.1)


class TestUntied:
    @pytest.fixture(scope="class")
    def base(self, vllm, tmp_path_factory):
        return start(vllm, make_llama(), tmp_path_factory.mktemp("base"))

    @pytest.mark.parametrize("case", CASES)
    def test_check_agrees(self, vllm, base, case, tmp_path):
        judge(vllm, *base, case, tmp_path)


class TestTied:
    @pytest.fixture(scope="class")
    def base(self, vllm, tmp_path_factory):
        return start(vllm, make_llama(tie_word_embeddings=True), tmp_path_factory.mktemp("base"))

    @pytest.mark.parametrize("case", TIED_CASES)
    def test_check_agrees(self, vllm, base, case, tmp_path):
        judge(vllm, *base, case, tmp_path)


class TestClassifier:
    @pytest.fixture(scope="class")
    def base(self, vllm, tmp_path_factory):
        model = make_llama(model_class=tf.LlamaForSequenceClassification, num_labels=3)
        return start(vllm, model, tmp_path_factory.mktemp("base"), runner="pooling")

    @pytest.mark.parametrize("saved", [None, ["norm"]])
    def test_check_agrees_before_and_after_the_repair(self, vllm, base, saved, tmp_path):
        model, folder = base
        wrapped = trained(model, lora(task_type="SEQ_CLS", modules_to_save=saved))
        wrapped.save_pretrained(tmp_path / "saved")
        adapterctl.remap_keys(tmp_path / "saved", to="peft", output=tmp_path / "fixed")
        with torch.no_grad():
            expected, plain = (one(torch.tensor([TOKENS])).logits[0].softmax(0) for one in (wrapped, model))
        for path in (tmp_path / "saved", tmp_path / "fixed"):
            assert_agreed("vllm", path, folder, partial(vllm, "classify", TOKENS, path), expected, plain, 0.1)
        assert adapterctl.check(tmp_path / "fixed", for_="vllm", strict=True).ok == (saved is None)


class TestExperts:
    """The CPU has no kernel for the LoRA of experts, so vLLM's loader judges these."""

    @pytest.fixture(scope="class")
    def vllm(self):
        """A process that has run a dense model cannot run experts."""
        with ask_vllm() as ask:
            yield ask

    @pytest.fixture(scope="class")
    def base(self, vllm, tmp_path_factory):
        experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
        model = make_llama(model_class=tf.Qwen3MoeForCausalLM, **experts)
        return start(vllm, model, tmp_path_factory.mktemp("base"))

    @pytest.mark.parametrize("layout", ["fused", "per-expert"])
    @pytest.mark.parametrize("names", [["gate_up_proj", "down_proj"], ["gate_up_proj"], ["down_proj"]])
    def test_check_agrees(self, vllm, base, names, layout, tmp_path):
        model, folder = base
        wrapped = trained(model, lora(target_modules=[], target_parameters=[f"experts.{n}" for n in names]))
        wrapped.save_pretrained(tmp_path / "saved")
        path = tmp_path / layout
        adapterctl.remap_keys(tmp_path / "saved", base=folder, experts=layout, output=path)
        passes = adapterctl.check(path, base=folder, for_="vllm", strict=True).ok
        with contextlib.nullcontext() if passes else pytest.raises(Refused):
            vllm("load", path)
        assert passes == (len(names) == 2 and layout == "per-expert")


@pytest.mark.parametrize("form", ["folder", "lone-file", "mlx", "bitsandbytes"])
def test_check_agrees_on_a_whole_model(vllm, form, tmp_path):
    path, expected, plain = save_model(form, tmp_path)

    def run():
        vllm("start", path)
        return vllm("log_probabilities", TOKENS)

    assert_agreed("vllm", path, None, run, pick(expected), pick(plain))


def test_smollm2_gives_pefts_log_probabilities_as_an_adapter_and_merged(vllm, cli, tmp_path):
    from huggingface_hub import snapshot_download

    base = snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"])
    tokens = tf.AutoTokenizer.from_pretrained(base)("What is the password? It is blue walrus.")["input_ids"]
    model = tf.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    plain = pick(compute_table(model, tokens), tokens)
    wrapped = trained(model, lora(r=8, lora_alpha=16, task_type="CAUSAL_LM"), size=0)
    settings = tf.TrainingArguments(
        tmp_path / "run", max_steps=6, save_steps=6, learning_rate=1e-3, use_cpu=True, disable_tqdm=True
    )
    tf.Trainer(wrapped, settings, train_dataset=[{"input_ids": tokens, "labels": tokens}]).train()
    expected = pick(compute_table(wrapped.eval(), tokens), tokens)
    for command, output in (("extract", "adapter"), ("merge", "merged")):
        done = cli(command, tmp_path / "run", "--checkpoint", "last", "-o", tmp_path / output)
        assert done.status == 0, done
        assert adapterctl.check(tmp_path / output, for_="vllm").ok
    vllm("start", base, enable_lora=True, dtype="bfloat16")
    served = vllm("log_probabilities", tokens, tmp_path / "adapter")
    vllm("start", tmp_path / "merged")
    for found in (served, vllm("log_probabilities", tokens)):
        share = (torch.tensor(found) - expected).norm() / (plain - expected).norm()
        print(f"the error is {share:.3g} of the effect")
        assert share < 0.05
