"""The usual script: `peft_merge.py BASE ADAPTER OUTPUT`."""

import sys

import peft
import transformers

base, adapter, output = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)
