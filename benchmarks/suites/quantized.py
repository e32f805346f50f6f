"""`merge` onto an NF4 base beside transformers and peft, and with `--as-quantized` and `--quantize`."""

from __future__ import annotations

import sys

from benchmarks import models
from benchmarks.harness import ADAPTERCTL, Bench, Command, target, target_copy_ratio
from benchmarks.suites.merge import PEERS

_SAVE_AS_NF4 = """
import sys
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
config = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
    bnb_4bit_compute_dtype="bfloat16"
)
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=config, device_map="cpu")
model.save_pretrained(sys.argv[2])
"""


def run(bench: Bench) -> None:
    original, adapter = models.base(bench), models.adapter(bench)
    nf4 = bench.made("base-1.1B-nf4", "-c", _SAVE_AS_NF4, original)
    merge = [*ADAPTERCTL, "merge", adapter, "-o", bench.output, "--base"]
    commands: dict[str, Command] = {
        "cp -r": ["cp", "-r", original, bench.output],  # It is as large as the output.
        **bench.versions("merge", adapter, "-o", bench.output, "--base", nf4),
        "transformers and peft": [sys.executable, PEERS / "peft_merge_nf4.py", nf4, adapter, bench.output],
    }
    times = bench.compare("merge: NF4 copy of the 1.1B base, r=16", commands, once=["transformers and peft"])
    target_copy_ratio(times, at_most=1.25)
    ours = times["adapterctl"]
    target("their time over ours", times["transformers and peft"].seconds / ours.seconds, at_least=3)
    target("peak MB", ours.megabytes, at_most=100)

    flags = ("--as-quantized nf4", "--quantize nf4", "--quantize int8", "--quantize fp8")
    commands = {flag: [*merge, original, *flag.split()] for flag in flags}
    bench.compare("merge and quantize: 1.1B base, r=16", commands, once=flags)
