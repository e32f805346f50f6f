"""`python -m docs.picture` draws terminal.svg from real output, for a LoRA trained briefly on SmolLM2."""

import contextlib
import io
import re
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from rich.console import Console
from rich.text import Text

from adapterctl.cli.main import run

MODEL = "HuggingFaceTB/SmolLM2-135M"
DOCS = Path(__file__).resolve().parent
LINES = (
    "inspect run/checkpoint-20 --stats",
    "merge run/checkpoint-20 -o merged",
    "check run/checkpoint-20 --merged merged",
)


class Terminal(io.StringIO):
    def isatty(self):
        return True


def train():
    torch.manual_seed(0)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)((DOCS / "merge.md").read_text()).input_ids
    config = peft.LoraConfig(
        r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"], task_type="CAUSAL_LM"
    )
    model = peft.get_peft_model(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), config
    )
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 2e-3
    )
    for step in range(20):
        text = torch.tensor([tokens[32 * step : 32 * step + 48]])
        model(text, labels=text).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("run/checkpoint-20")


console = Console(record=True, width=112, file=io.StringIO())
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    train()
    for line in LINES:
        with contextlib.redirect_stdout(Terminal()) as terminal:
            assert run(line.split()) == 0, line
        console.print(
            Text(f"$ adapterctl {line}", "bold green"), Text.from_ansi(terminal.getvalue()), sep="\n"
        )
picture = console.export_svg(title="adapterctl", unique_id="t")
(DOCS / "terminal.svg").write_text(re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.S))
