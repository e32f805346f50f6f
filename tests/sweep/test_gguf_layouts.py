"""The stored GGUF layouts, held against llama.cpp's converter."""

import subprocess
import sys

import pytest

_SCRIPT = """
import sys
from tests.sweep.gguf_layouts import import_converter, verify
import_converter()
for model_type in sys.argv[1:]:
    print(model_type, flush=True)
    verify(model_type)
"""
TYPES = "llama phi3 granite smollm3 glm4 gpt_oss qwen3_5_text qwen3_next gemma3n_text gemma4_text deepseek_v3"


@pytest.mark.interop
def test_merging_into_a_converted_base_gives_the_converted_merge():
    done = subprocess.run([sys.executable, "-c", _SCRIPT, *TYPES.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
