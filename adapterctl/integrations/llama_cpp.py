"""llama.cpp's converter, which runs as a program of its own."""

import os
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from adapterctl.errors import Code, UnsupportedError

_VARIABLE, _SCRIPT = "ADAPTERCTL_LLAMA_CPP", "convert_hf_to_gguf.py"
_PACKAGES = ("torch", "transformers", "sentencepiece", "gguf")


def find_converter() -> Path:
    checkout = os.environ.get(_VARIABLE)
    found = Path(checkout, _SCRIPT).expanduser() if checkout else shutil.which(_SCRIPT, os.R_OK)
    if not (found and os.path.isfile(found)):
        where = f"in {checkout}, which {_VARIABLE} names" if checkout else "on the PATH"
        raise UnsupportedError(
            f"llama.cpp's {_SCRIPT} makes GGUF from safetensors, and it is not {where}",
            code=Code.MISSING_EXTRA,
            hint=f"Run `git clone https://github.com/ggml-org/llama.cpp` and set {_VARIABLE} to that folder, "
            "or pass a GGUF file of the base with --base.",
        )
    script = Path(found).resolve()
    folders = [str(script.with_name("gguf-py")), *sys.path]
    if missing := " ".join(name for name in _PACKAGES if not PathFinder.find_spec(name, folders)):
        raise UnsupportedError(
            f"{script} needs packages that are not installed",
            code=Code.MISSING_EXTRA,
            hint=f"Run `pip install {missing}`.",
        )
    return script


def convert_model(folder: Path, output: Path, kind: str, label: str, lacks_mtp: bool) -> None:
    """`kind` is the converter's name of a float type, and `label` what errors call the model."""
    script = find_converter()
    command = [sys.executable, str(script), str(folder), "--outfile", str(output), "--outtype", kind]
    if lacks_mtp and "--no-mtp" in script.read_text(errors="replace"):
        command.append("--no-mtp")
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=environment
    )
    if done.returncode:
        raise UnsupportedError(
            f"llama.cpp's {_SCRIPT} could not convert {label}",
            code=Code.UNSUPPORTED_ARCHITECTURE,
            details=done.stderr.strip().splitlines()[-1:] or [f"it ended with status {done.returncode}"],
            hint="Update llama.cpp. To see all that it says, merge into a folder and run it on that.",
        )
