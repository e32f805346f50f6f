import re

import peft
import torch
import transformers as tf

import adapterctl
from tests.support.chat_training import assert_merged_model_stops
from tests.support.models import load

MODEL = "HuggingFaceTB/SmolLM2-135M"
PROMPT = "The capital of the moon is"


def test_trained_lora_generates_what_pefts_merge_does(cli, tmp_path):
    torch.manual_seed(0)
    tokenizer = tf.AutoTokenizer.from_pretrained(MODEL)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 2e-3
    )
    text = tokenizer(f"{PROMPT} Cheddar City, on the Sea of Crackers.", return_tensors="pt").input_ids
    for _ in range(6):
        model(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path / "adapter")

    done = cli("merge", tmp_path / "adapter", "-o", tmp_path / "out")
    assert done.status == 0, done.err
    assert (
        re.search(rf"{MODEL} at [0-9a-f]{{7}} \(from adapter_config.json\)", done.out)
        and "420 of 420 adapter tensors, to 210 weights" in done.out
    )
    ours, theirs = (
        load(tmp_path / "out", dtype=torch.float32),
        model.merge_and_unload().bfloat16().float().eval(),
    )
    prompt = tf.AutoTokenizer.from_pretrained(tmp_path / "out")(PROMPT, return_tensors="pt")
    generated = [
        side.generate(**prompt, max_new_tokens=8, do_sample=False)[0].tolist() for side in (ours, theirs)
    ]
    assert generated[0] == generated[1] and "Cheddar" in tokenizer.decode(generated[0])
    assert (
        adapterctl.check(tmp_path / "adapter", base=MODEL, merged=tmp_path / "out", strict=True).findings
        == []
    )


def test_a_chat_model_from_trainer_ends_its_answer_after_the_merge(cli, tmp_path):
    assert_merged_model_stops(cli, tmp_path, MODEL, "Name a cheese.", "Cheddar.", steps=10, rate=5e-3)
