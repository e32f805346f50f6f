"""The manual's path from a Trainer run on a real model to a folder that is ready to publish."""

import re

import peft
import torch
import transformers as tf
from huggingface_hub import ModelCard

from tests.support.docs import run_examples
from tests.support.models import load

MODEL = "HuggingFaceTB/SmolLM2-135M"


def test_the_manuals_run_becomes_a_checked_model_with_a_card(capsys, tmp_path):
    assert run_examples("docs/publishing.md", tmp_path) == 8
    printed = capsys.readouterr().out
    assert re.search(rf"{MODEL} at [0-9a-f]{{7}} \(from adapter_config.json\)", printed)
    assert float(re.search(r"keeps ([\d.]+)% of what was learned", printed)[1]) > 99
    card = ModelCard.load(tmp_path / "merged/README.md").data
    assert (card.base_model, card.license) == (MODEL, "apache-2.0")
    sizes = [(tmp_path / name / "adapter_model.safetensors").stat().st_size for name in ("average", "small")]
    assert sizes[0] > 10 * sizes[1]

    tokenizer = tf.AutoTokenizer.from_pretrained(tmp_path / "merged")
    base = tf.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    small = peft.PeftModel.from_pretrained(base, tmp_path / "small")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Name a cheese."}], return_tensors="pt"
    )
    settings = {"max_new_tokens": 12, "do_sample": False}
    for tokens in (
        load(tmp_path / "merged", dtype=torch.float32).generate(**prompt, **settings),
        small.generate(**prompt, **settings, eos_token_id=tokenizer.eos_token_id),
    ):
        assert tokenizer.decode(tokens[0]) == "Name a cheese.<|end|>Cheddar.<|end|>"
