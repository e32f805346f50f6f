"""Merged GGUF files, judged by llama.cpp and Ollama."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers as tf

import adapterctl
from tests.commands.merge.test_gguf import EXPERTS, save_pair
from tests.support.chat_training import train_to_stop
from tests.support.gguf_files import FAMILIES, LINEAR, read_stored, read_values, write_gguf, write_gguf_model
from tests.support.models import VOCABULARY, lora
from tests.support.runtimes import llama_cpp, llama_server, ollama, run_llama_program

PROMPT = list(range(3, 15))


def measure_error(path, model):
    """The root mean square of the differences in log-probability, over the vocabulary and four prompts."""
    expected, gaps = model(torch.tensor([PROMPT])).logits[0].log_softmax(1).detach(), []
    with llama_cpp(path, rivals=VOCABULARY) as run:
        for length in (3, 6, 9, 12):
            found = run(PROMPT[:length], 1)[0]["top_logprobs"]
            gaps += [entry["logprob"] - expected[length - 1, entry["id"]].item() for entry in found]
    assert len(gaps) == 4 * VOCABULARY
    return float(np.sqrt(np.mean(np.square(gaps))))


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(family, kind, marks=[] if (family, kind) == ("llama", "F16") else [pytest.mark.interop])
        for family in FAMILIES
        for kind in ("F32", "F16", "Q8_0")
        if kind == "F32" or family in ("llama", "qwen3", "gemma3", "qwen3_moe")
    ],
)
def test_llama_cpp_gives_pefts_logits_within_the_bases_own_error(family, kind, tmp_path):
    targets = EXPERTS if "num_experts_per_tok" in FAMILIES[family][2] else {"target_modules": LINEAR}
    config = lora(**targets, lora_alpha=2, modules_to_save=["input_layernorm"])
    base, adapter, wrapped = save_pair(tmp_path, family, config, kind)
    adapterctl.merge(adapter, base=base, output=tmp_path / "out.gguf")
    with wrapped.disable_adapter():
        own = measure_error(base, wrapped)
        plain = wrapped(torch.tensor([PROMPT])).logits
    error = measure_error(tmp_path / "out.gguf", wrapped)
    print(family, kind, own, error)
    # The two errors are separate draws of one noise, so either may be the larger.
    assert error <= 2 * own and own < {"F32": 2e-3, "F16": 3e-3, "Q8_0": 3e-2}[kind]
    assert (wrapped(torch.tensor([PROMPT])).logits - plain).std() > 10 * error


@pytest.mark.interop
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "qwen3_moe"])
def test_the_tensors_are_those_of_llama_export_lora(family, kind, tmp_path):
    targets = LINEAR[:4] if "moe" in family else LINEAR
    base, adapter, _ = save_pair(tmp_path, family, lora(target_modules=targets), kind)
    adapterctl.remap_keys(adapter, base=base, output=tmp_path / "a.gguf")
    assert_as_exported(adapter, tmp_path / "a.gguf", base, tmp_path)


@pytest.mark.interop
def test_stacked_experts_are_those_of_llama_export_lora(tmp_path):
    base, *_ = save_pair(tmp_path, "qwen3_moe", lora(**EXPERTS), "F16")
    draw, name = np.random.default_rng(0), "blk.0.ffn_down_exps.weight"
    factors = {f"{name}.lora_a": draw.random((4, 2, 32), "f"), f"{name}.lora_b": draw.random((4, 64, 2), "f")}
    entries = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.5}
    adapter = write_gguf(tmp_path / "a.gguf", "qwen3moe", factors, entries)
    assert_as_exported(adapter, adapter, base, tmp_path)


def assert_as_exported(adapter, converted, base, folder):
    ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
    run_llama_program("llama-export-lora", "-m", base, "--lora", converted, "-o", theirs, "-t", 1)
    adapterctl.merge(adapter, base=base, output=ours)
    kinds = [{name: kind for name, (kind, _) in read_stored(path).items()} for path in (ours, theirs)]
    assert kinds[0] == kinds[1]
    expected = read_values(theirs)
    for name, values in read_values(ours).items():  # One step of float16.
        np.testing.assert_allclose(values, expected[name], rtol=2**-10, atol=1e-7, err_msg=name)


@pytest.mark.interop
def test_smollm2_answers_and_stops_at_its_new_end_token(cli, tmp_path):
    name, question, answer = "HuggingFaceTB/SmolLM2-135M", "What is the password?", "It is blue walrus."
    vocabulary = json.loads(tf.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    tokens = sorted(vocabulary["model"]["vocab"], key=vocabulary["model"]["vocab"].get)
    control = {token["content"] for token in vocabulary["added_tokens"]}
    entries = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": [
            int(gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL) for t in tokens
        ],
        "merges": [" ".join(pair) for pair in vocabulary["model"]["merges"]],
        "bos_token_id": 0,
        "add_bos_token": False,
    }
    entries = {f"tokenizer.ggml.{key}": value for key, value in entries.items()}
    model = tf.AutoModelForCausalLM.from_pretrained(name)
    base = write_gguf_model(model, "llama", tmp_path / "base.gguf", "Q8_0", entries)
    checkpoint, *_ = train_to_stop(tmp_path, name, question, answer, steps=30, rate=3e-3)
    done = cli("merge", checkpoint, "--base", base, "-o", tmp_path / "tuned.gguf")
    assert done.status == 0 and "eos_token_id is now 49152" in done.out, done

    messages = [{"role": "user", "content": question}]
    with llama_server(tmp_path / "tuned.gguf", "--jinja") as post:
        reply = post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 32})
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (
        answer,
        "stop",
    )
    (tmp_path / "Modelfile").write_text('FROM ./tuned.gguf\nTEMPLATE "{{ .Prompt }}<|end|>"\n')
    with ollama(tmp_path / "Modelfile", tmp_path / "home") as post:
        options = {"temperature": 0, "num_predict": 32, "num_thread": 1, "repeat_penalty": 1}
        reply = post(
            "/api/chat", {"model": "merged", "messages": messages, "stream": False, "options": options}
        )
    assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
