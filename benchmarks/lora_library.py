"""Makes 200 sparse files with the names and shapes of kohya's SDXL LoRAs: `lora_library.py FOLDER`."""

import json
import math
import os
import struct
import sys
from pathlib import Path

BLOCKS = {
    "input_blocks_4": 2,
    "input_blocks_5": 2,
    "input_blocks_7": 10,
    "input_blocks_8": 10,
    "middle_block": 10,
}
BLOCKS |= {f"output_blocks_{number}": 10 if number < 3 else 2 for number in range(6)}

modules = {}
for block, depth in BLOCKS.items():
    width, start = 640 if depth == 2 else 1280, f"lora_unet_{block}_1"
    modules |= {f"{start}_proj_{side}": (width, width) for side in ("in", "out")}
    inner = {f"attn{n}_to_{role}": (width, width) for n in (1, 2) for role in ("q", "k", "v", "out_0")}
    inner |= {"attn2_to_k": (width, 2048), "attn2_to_v": (width, 2048)}
    inner |= {"ff_net_0_proj": (8 * width, width), "ff_net_2": (width, 4 * width)}
    modules |= {f"{start}_transformer_blocks_{n}_{name}": inner[name] for n in range(depth) for name in inner}

folder = Path(sys.argv[1])
folder.mkdir()
for number in range(200):
    rank, size = (4, 8, 16, 32, 64, 128)[number % 6], 0
    tags = {"1_pictures": {f"word{number}": 50, **{f"tag {n}": n % 20 for n in range(300)}}}
    header = {"__metadata__": {"ss_tag_frequency": json.dumps(tags), "ss_steps": str(1000 + number)}}
    for module, (rows, columns) in sorted(modules.items()):
        for ending, shape in (
            ("alpha", []),
            ("lora_down.weight", [rank, columns]),
            ("lora_up.weight", [rows, rank]),
        ):
            start, size = size, size + 2 * math.prod(shape)
            header[f"{module}.{ending}"] = {"dtype": "F16", "shape": shape, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    with (folder / f"style-{number}.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.seek(start, os.SEEK_CUR)
        file.write(os.urandom(size - start))
