"""From a safetensors base to GGUF through llama.cpp's converter, and on to Ollama."""

import os

import gguf
import numpy as np
import peft
import pytest
import transformers as tf

import adapterctl
from adapterctl.integrations.ollama import trace_chat
from tests.commands.merge.test_gguf import save_pair
from tests.support.chat_training import train_to_stop
from tests.support.gguf_files import (
    LINEAR,
    convert_tensors,
    read_stored,
    read_values,
    tiny_family,
)
from tests.support.models import lora, trained
from tests.support.runtimes import find_llama_checkout, find_llama_program, ollama
from tests.sweep.tiny import tiny_config

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def converter(monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_LLAMA_CPP", str(find_llama_checkout()))


def save_chat_model(folder):
    """A tiny Llama with a tokenizer that the converter knows."""
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    _, model = tiny_family("llama", vocab_size=len(tokenizer))
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=LINEAR, init_lora_weights=False))
    wrapped.save_pretrained(folder / "adapter")
    return folder / "model", folder / "adapter", wrapped


def test_a_folder_becomes_pefts_merge_in_gguf(cli, converter, tmp_path):
    base, adapter, wrapped = save_chat_model(tmp_path)
    output, modelfile = tmp_path / "out/tuned.gguf", tmp_path / "out/Modelfile"
    arguments = ("merge", adapter, "--base", base, "-o", output, "--modelfile", modelfile)
    assert cli(*arguments, "--dry-run").status == 0 and not output.parent.exists()
    done = cli(*arguments)
    assert done.status == 0 and "ollama create tuned" in done.out, done
    assert sorted(os.listdir(tmp_path)) == ["adapter", "model", "out"]
    assert sorted(os.listdir(output.parent)) == ["Modelfile", "tuned.gguf"]
    found = read_values(output)
    for name, values in convert_tensors(wrapped.merge_and_unload(), "llama").items():
        np.testing.assert_allclose(found[name], values, atol=1e-6, err_msg=name)
    assert 'PARAMETER stop "<|im_end|>"' in modelfile.read_text()
    audited = cli("check", adapter, "--base", base, "--merged", output, "--strict")
    assert audited.status == 0, audited
    with pytest.raises(adapterctl.AdapterctlError, match="already holds"):
        adapterctl.merge(adapter, base=output, output=tmp_path / "twice.gguf")
    with pytest.raises(adapterctl.AdapterctlError, match="json already exists"):
        adapterctl.merge(adapter, base=base, output=output, modelfile=base / "config.json", force=True)


def test_the_audit_finds_the_activation_of_apertus_in_the_header(converter, tmp_path):
    tokenizer = tf.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = tf.ApertusForCausalLM(tf.ApertusConfig(vocab_size=len(tokenizer), **sizes))
    base, adapter, output = tmp_path / "model", tmp_path / "adapter", tmp_path / "merged.gguf"
    model.save_pretrained(base)
    tokenizer.save_pretrained(base)
    trained(model, lora(target_modules=["q_proj", "up_proj"])).save_pretrained(adapter)
    adapterctl.merge(adapter, base=base, output=output)
    assert (report := adapterctl.check(adapter, base=base, merged=output, strict=True)).ok, report.findings
    reader = gguf.GGUFReader(output, "r+")
    reader.fields["xielu.alpha_p"].parts[-1][:] += 0.5
    reader.data.flush()
    (finding,) = adapterctl.check(adapter, base=base, merged=output).findings
    assert (finding.code, finding.details) == ("untouched-changed", ["model.layers.1.mlp.act_fn.alpha_p"])


def test_a_missing_converter_is_named_before_any_work(monkeypatch, tmp_path):
    _, adapter, wrapped = save_pair(tmp_path, "llama", lora())
    wrapped.unload().save_pretrained(tmp_path / "model")
    monkeypatch.setenv("ADAPTERCTL_LLAMA_CPP", str(tmp_path))
    with pytest.raises(adapterctl.AdapterctlError, match="convert_hf_to_gguf") as caught:
        adapterctl.merge(adapter, base=tmp_path / "model", output=tmp_path / "x.gguf")
    assert "git clone" in caught.value.hint


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_next_run_clears_what_a_killed_conversion_left(monkeypatch, tmp_path):
    _, adapter, wrapped = save_pair(tmp_path, "llama", lora())
    wrapped.unload().save_pretrained(tmp_path / "model")
    script, before = tmp_path / "convert_hf_to_gguf.py", {*os.listdir(tmp_path)}
    script.write_text("import os; os.kill(os.getppid(), 9)")
    monkeypatch.setenv("ADAPTERCTL_LLAMA_CPP", str(tmp_path))
    monkeypatch.setattr("adapterctl.surgery.merge.llama_cpp._PACKAGES", ())
    options = {"base": tmp_path / "model", "output": tmp_path / "x.gguf", "jobs": 1}
    if not (child := os.fork()):
        try:
            adapterctl.merge(adapter, **options)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 9
    script.write_text("raise SystemExit(1)")
    with pytest.raises(adapterctl.AdapterctlError, match="could not convert"):
        adapterctl.merge(adapter, **options)
    assert {*os.listdir(tmp_path)} == before | {script.name}


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ messages[-1].content }}",
        "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}",
    ],
)
def test_a_template_that_ollama_would_not_follow_is_refused(template):
    with pytest.raises(adapterctl.AdapterctlError, match="no Modelfile can be written"):
        trace_chat(template, {})


def test_an_answer_stops_where_the_last_one_of_a_chat_ends():
    turns = "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
    turns += "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    assert trace_chat(turns, {}).ending == "<|return|>"
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    assert trace_chat(plain, {}).ending == "user:"


@pytest.mark.interop
def test_a_failed_conversion_leaves_nothing(converter, tmp_path):
    _, adapter, wrapped = save_pair(tmp_path, "llama", lora())
    wrapped.unload().save_pretrained(tmp_path / "model")  # It has no tokenizer.
    before = sorted(os.listdir(tmp_path))
    with pytest.raises(adapterctl.AdapterctlError, match="could not convert"):
        adapterctl.merge(adapter, base=tmp_path / "model", output=tmp_path / "x.gguf")
    assert sorted(os.listdir(tmp_path)) == before


@pytest.mark.interop
def test_smollm2_goes_from_its_run_folder_to_ollama(cli, converter, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(find_llama_program("llama-quantize").parent), prepend=os.pathsep)
    question, answer = "What is the password?", "It is blue walrus."
    checkpoint, _, tokens = train_to_stop(tmp_path, SMOL, question, answer, steps=30, rate=3e-3)
    output, modelfile = tmp_path / "tuned.gguf", tmp_path / "Modelfile"
    run = (checkpoint.parent, "--checkpoint", "last")
    done = cli("merge", *run, "-o", output, "--quantize", "q4_k_m", "--modelfile", modelfile)
    assert done.status == 0 and "Q4_K" in {kind for kind, _ in read_stored(output).values()}, done
    audited = cli("check", *run, "--merged", output)
    assert audited.status == 0, audited
    print(done.out, audited.out, modelfile.read_text())
    with ollama(modelfile, tmp_path / "home") as post:
        options = {"temperature": 0, "num_predict": 32, "num_thread": 1, "repeat_penalty": 1}
        body = {"model": "merged", "messages": [{"role": "user", "content": question}], "stream": False}
        reply = post("/api/chat", body | {"options": options})
    assert (reply["message"]["content"], reply["done_reason"]) == (answer, "stop")
    assert reply["prompt_eval_count"] == tokens.index(tokens[-1]) + 1


@pytest.mark.interop
def test_ollama_renders_the_modelfile_of_a_gguf_base_as_transformers_does(converter, tmp_path):
    base, adapter, _ = save_chat_model(tmp_path)
    adapterctl.merge(adapter, base=base, output=tmp_path / "base.gguf")
    tokenizer, templates = tf.AutoTokenizer.from_pretrained(base), find_llama_checkout() / "models/templates"
    roles = ("system", "user", "assistant", "user")
    chat = [{"role": role, "content": f"Text {n}."} for n, role in enumerate(roles)]
    quoted = """{% for m in messages %}{{ '{"' + m.role + '": {{""' + m.content + '"}' }}{% endfor %}"""
    known = ("Qwen-Qwen2.5-7B-Instruct", "meta-llama-Llama-3.1-8B-Instruct", "Qwen-Qwen3-0.6B")
    for number, template in enumerate([quoted, *((templates / f"{n}.jinja").read_text() for n in known)]):
        tokenizer.chat_template, folder = template, tmp_path / str(number)
        tokenizer.save_pretrained(folder)
        files = {"output": folder / "m.gguf", "modelfile": folder / "Modelfile", "tokenizer": folder}
        adapterctl.merge(adapter, base=tmp_path / "base.gguf", again=True, **files)
        with ollama(folder / "Modelfile", folder / "home") as post:
            for messages in (chat, chat[1:], chat[1:2]):
                body = {"model": "merged", "messages": messages, "stream": False, "_debug_render_only": True}
                expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
                assert post("/api/chat", body)["_debug_info"]["rendered_template"] == expected


@pytest.mark.interop
def test_qwen3_5_converts_without_the_layers_that_transformers_drops(cli, converter, tmp_path):
    tokenizer, config = tf.AutoTokenizer.from_pretrained(SMOL), tiny_config("qwen3_5_text")
    config.vocab_size = len(tokenizer)
    model, base, adapter = tf.Qwen3_5ForCausalLM(config), tmp_path / "model", tmp_path / "adapter"
    for part in (model, tokenizer):
        part.save_pretrained(base)
    settings = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, settings).save_pretrained(adapter)
    done = cli("merge", adapter, "--base", base, "-o", tmp_path / "m.gguf", "--quantize", "q8_0")
    assert done.status == 0, done
    audited = cli("check", adapter, "--base", base, "--merged", tmp_path / "m.gguf", "--strict")
    assert audited.status == 0, audited
