"""Lists the shapes in a folder's safetensors files: `list_shapes.py FOLDER`."""

import sys
from pathlib import Path

from safetensors import safe_open

for path in sorted(Path(sys.argv[1]).glob("*.safetensors")):
    with safe_open(path, "np") as file:
        print(path.name, len({name: file.get_slice(name).get_shape() for name in file.keys()}))  # noqa: SIM118
