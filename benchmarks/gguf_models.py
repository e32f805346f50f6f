"""A shape as a float16 GGUF file, with random values: `python -m benchmarks.gguf_models SIZE FOLDER`."""

from __future__ import annotations

import sys
from pathlib import Path

import gguf
import numpy as np

from benchmarks.models import SHAPES, list_linear_shapes


def write_base(size: str, path: Path) -> None:
    hidden, intermediate, layers, heads, key_heads, vocabulary = SHAPES[size]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(intermediate)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"<{index}>" for index in range(vocabulary)])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    random = np.random.default_rng(0)
    pool = (random.standard_normal(vocabulary * hidden + 1_000_000, np.float32) * 0.02).astype(np.float16)
    tables = dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden))
    for name, (rows, columns) in (tables | list_linear_shapes(size)).items():
        values = pool[random.integers(1_000_000) :][: rows * columns].reshape(rows, columns)
        writer.add_tensor(f"{names.get_name(name)}.weight", values)
    for name in ("output", *(f"blk.{n}.{part}" for n in range(layers) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True)
    write_base(sys.argv[1], Path(sys.argv[2], "model.gguf"))
