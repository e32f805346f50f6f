"""llama.cpp and mlx-lm, each in an environment of its own that later runs reuse."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import gguf
import torch

from tests.support.programs import find_program

CACHE = Path(tempfile.gettempdir()) / "adapterctl-interop"

_MLX_LOGITS = """
import json, sys
import mlx.core as mx
from pathlib import Path
from mlx_lm.tuner.utils import load_adapters
from mlx_lm.utils import load_model
model = load_adapters(load_model(Path(sys.argv[1]))[0], sys.argv[2])
model.eval()
print(json.dumps(model(mx.array(json.loads(sys.argv[3]))).astype(mx.float32).tolist()))
"""


def mlx_python(*arguments):
    root = CACHE / "mlx-lm"
    if not (root / "bin/mlx_lm.lora").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", root], check=True)
        mlx = "mlx" if sys.platform == "darwin" else "mlx[cpu]"
        subprocess.run([root / "bin/pip", "install", "--quiet", mlx, "mlx-lm"], check=True)
    done = subprocess.run([root / "bin/python", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def mlx_logits(base, adapter, tokens):
    return torch.tensor(json.loads(mlx_python("-c", _MLX_LOGITS, base, adapter, json.dumps(tokens.tolist()))))


@contextlib.contextmanager
def llama_cpp(base, adapter):
    """A function from a prompt's token ids to the next greedy tokens, each with its likeliest rivals."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-c", "256", "-t", "1", "-np", "1"]
    command = [
        find_program("llama-server", "llama.cpp=*=cpu*"),
        "-m",
        base,
        "--lora",
        adapter,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(tokens, count, strength=1):
        body = {"prompt": tokens, "n_predict": count, "temperature": 0, "n_probs": 8, "cache_prompt": False}
        body["lora"] = [{"id": 0, "scale": strength}]
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode(), 120) as reply:
            return json.load(reply)["completion_probabilities"]

    with tempfile.TemporaryFile("w+", errors="replace") as log:
        server = subprocess.Popen([*command, *exact], stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + 120
            while server.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                raise AssertionError(log.read()[-2000:])
            yield complete
        finally:
            server.kill()
            server.wait()


def write_gguf_model(model, architecture, path):
    """A float32 base for llama.cpp. Tests pass token ids, so the vocabulary is only numbered."""
    config = model.config
    heads, key_heads = config.num_attention_heads, config.num_key_value_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(256)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if architecture in ("gemma2", "gemma3"):
        writer.add_sliding_window(config.sliding_window)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<{index}>" for index in range(config.vocab_size)])
    writer.add_eos_token_id(0)
    code = next(code for code, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(code, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        tensor = tensor.detach().float()
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            tensor = tensor + 1
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
