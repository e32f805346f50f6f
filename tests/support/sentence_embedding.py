"""Run with sentence-transformers on the path: `save FOLDER` trains, and `compare FOLDER` judges outputs."""

import json
import sys
from pathlib import Path

import peft
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["What is cheddar?", "A cheese that is sold in many shops. " * 20]  # The second is cut at 77 tokens.


def embed(model):
    return model.encode(TEXTS, prompt_name="query", convert_to_tensor=True)


def save(folder):
    torch.manual_seed(0)
    model = SentenceTransformer(MODEL, prompts={"query": "query: "})
    model.max_seq_length = 77
    model.append(Dense(384, 8))
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False))
    model.save(str(folder / "adapter"), create_model_card=False)
    torch.save(embed(model), folder / "expected.pt")


def compare(folder):
    expected = torch.load(folder / "expected.pt")
    errors = {
        output.name: float((embed(SentenceTransformer(str(output))) - expected).abs().max())
        for output in folder.glob("outputs/*")
    }
    (folder / "errors.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    {"save": save, "compare": compare}[sys.argv[1]](Path(sys.argv[2]))
