"""Renaming keys as users do it by hand: `python safetensors_rename.py MODEL OUT`."""

import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

source, output = map(Path, sys.argv[1:])
output.mkdir()
for file in source.glob("*.safetensors"):
    tensors = {key.replace(".mlp.", ".ffn."): tensor for key, tensor in load_file(file).items()}
    save_file(tensors, output / file.name, {"format": "pt"})
