"""The usual script for a 4-bit base: `peft_merge_nf4.py BASE ADAPTER OUTPUT`."""

import sys

import peft
import transformers

base, adapter, output = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto", device_map="cpu").dequantize()
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
