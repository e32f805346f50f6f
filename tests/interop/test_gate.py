"""The gate on a real model's Q4_K_M: a sound one passes, and each kind of broken one fails."""

import json
import shutil

import gguf
import peft
import pytest
import torch
import transformers as tf

import adapterctl
from tests.support.models import load

pytestmark = pytest.mark.interop
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Name a cheese.", "Name a hard cheese.", "Which cheese is best?", "Name a food. 🧀"]


def make_chats(answer):
    return [
        [{"role": "user", "content": text}, {"role": "assistant", "content": answer}] for text in QUESTIONS
    ]


def train_stage(base, answer, folder, template):
    torch.manual_seed(0)
    words = tf.AutoTokenizer.from_pretrained(base)
    words.chat_template = template
    model = peft.get_peft_model(
        load(base, dtype=torch.float32), peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    )
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-3)
    for chat in make_chats(answer) * 3:
        tokens = words.apply_chat_template(chat, return_tensors="pt")["input_ids"]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def test_the_gate_tells_a_sound_file_from_broken_ones(with_llama_cpp, tmp_path):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    first = train_stage(MODEL, "Cheddar.", tmp_path / "first", template)
    adapterctl.merge(first, output=tmp_path / "sft")
    adapterctl.merge(first, output=tmp_path / "without-last.gguf", quantize="q4_k_m")
    last = train_stage(tmp_path / "sft", "Brie 🧀.", tmp_path / "last", template)
    adapterctl.merge(last, output=(sound := tmp_path / "sound.gguf"), quantize="q4_k_m")
    (prompts := tmp_path / "eval.jsonl").write_text(
        "\n".join(json.dumps({"messages": c}) for c in make_chats("Brie 🧀."))
    )

    def list_errors(merged, **options):
        report = adapterctl.check(last, merged=merged, **options)
        print(merged.name, report.run, *report.findings, sep="\n")
        return {finding.code for finding in report.findings if finding.severity == "error"}

    def edit(name, values):
        reader = gguf.GGUFReader(shutil.copy(sound, tmp_path / "edited.gguf"), "r+")
        reader.fields[name].parts[-1][: len(values)] = values
        reader.data.flush()
        return tmp_path / "edited.gguf"

    assert not list_errors(sound, run=True, prompts=prompts, max_loss=1)
    assert {"update-absent", "effect-lost"} <= list_errors(
        tmp_path / "without-last.gguf", run=True, prompts=prompts
    )
    assert "wrong-tokenizer" in list_errors(edit("tokenizer.chat_template", list(b"{# other #}")))
