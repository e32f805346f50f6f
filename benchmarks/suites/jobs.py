"""The CPU time of each heavy job, beside the baseline's. `--rows` picks some jobs."""

from __future__ import annotations

import json
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from adapterctl.tensors import kernel
from benchmarks import models
from benchmarks.harness import Bench, Command, Run, target
from benchmarks.suites.merge import beside_copy

_LAYERS, _DENSE_LAYERS, _EXPERTS, _WIDTH, _EXPERT_WIDTH = 61, 3, 256, 128, 64


class Job(NamedTuple):
    speedup: float
    """The target for the baseline's CPU time over ours."""
    arguments: Callable[[], Command]
    """Makes the inputs, if no earlier run has."""


def list_jobs(bench: Bench, size: str = "1.1B") -> dict[str, Job]:
    def lora(rank: int = 16, seed: int = 1) -> Path:
        return models.adapter(bench, size, rank, seed=seed)

    def merge(*flags: str, adapter: Path | None = None) -> Command:
        return ["merge", adapter or lora(), "--base", models.base(bench, size), *flags]

    def into_gguf() -> Command:
        base = bench.made(f"gguf-{size}-f16", "-m", "benchmarks.gguf_models", size) / "model.gguf"
        return ["merge", lora(), "--base", base]

    def extract() -> Command:
        tuned = bench.made(f"tuned-{size}", "-m", "adapterctl", *merge(adapter=lora(256)), "-o")
        return ["extract", tuned, "--base", models.base(bench, size), "--rank", "16"]

    def into_experts() -> Command:
        folder = bench.made("deepseek-fp8", "-m", __name__)
        return ["merge", folder / "adapter", "--base", folder / "base"]

    ties = ("--method", "ties", "--density", "0.5", "--rank", "16")
    return {
        "merge": Job(1, merge),
        "stochastic": Job(1, lambda: merge(adapter=_weaken(lora()))),
        "float16": Job(1.5, lambda: merge("--dtype", "float16")),
        "gguf": Job(1.5, into_gguf),
        "nf4": Job(2, lambda: merge("--quantize", "nf4")),
        "fp8": Job(2, lambda: merge("--quantize", "fp8")),
        "as-quantized": Job(3, lambda: merge("--as-quantized", "nf4")),
        "resize": Job(4, lambda: ["resize", lora(256), "--rank", "32"]),
        "ties": Job(3, lambda: ["combine", lora(), lora(seed=2), *ties]),
        "extract": Job(2, extract),
        "experts": Job(3, into_experts),
        "dry-run": Job(1, lambda: merge("--dry-run")),
    }


def run(bench: Bench) -> None:
    jobs = list_jobs(bench)
    if unknown := set(bench.rows) - {*jobs, "copy"}:
        raise SystemExit(f"no such row: {', '.join(unknown)}. There are {', '.join(jobs)} and copy.")
    paths = [path for n, path in enumerate(kernel.list_paths()) if not n or path == "avx2"]
    print(f"\n### CPU seconds on the 1.1B shape, the least of {bench.repeats}\n")
    print("| Job | Kernel | Baseline | Ours | Faster by | Target | Peak MB | Error: baseline, ours |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, job in jobs.items():
        for path in paths if name in (bench.rows or jobs) else ():
            _print_row(bench, name, job, path)
    if "copy" in (bench.rows or ["copy"]):
        _compare_with_copy(bench)


def _print_row(bench: Bench, name: str, job: Job, path: str) -> None:
    output = bench.output / ("model.gguf" if name == "gguf" else "result")
    report = bench.folder / "report.json"
    commands = bench.versions(*job.arguments(), "-o", str(output), "--report", str(report))
    runs: dict[str, list[Run]] = {version: [] for version in commands}
    errors = {}
    for _ in range(bench.repeats):
        for version, command in reversed(commands.items()):
            report.unlink(missing_ok=True)
            runs[version].append(bench.time(["env", f"{kernel.VARIABLE}={path}", *command]))
            if isinstance(error := json.loads(report.read_text()).get("error"), float):
                errors[version] = f"{error:.6f}"
    ours, *baseline = (min(run.cpu_seconds for run in own) for own in runs.values())
    figures = f"{baseline[0]:.2f} | {ours:.2f} | {baseline[0] / ours:.2f}" if baseline else f"| {ours:.2f} |"
    peak = max(run.megabytes for run in runs["adapterctl"])
    cells = (name, path, figures, f"{job.speedup:g}", f"{peak:.0f}", ", ".join(errors.values()))
    print(f"| {' | '.join(cells)} |", flush=True)


def _compare_with_copy(bench: Bench) -> None:
    base, adapter = models.base(bench), models.adapter(bench)
    for place, root, limit in (("disk", bench.folder, 1.0), ("RAM", bench.ram_disk, 1.3)):
        if root:
            with tempfile.TemporaryDirectory(dir=root) as folder:
                there = replace(bench, folder=Path(folder), baseline=None)
                commands = beside_copy(there, base, adapter)
                commands["stochastic"] = beside_copy(there, base, _weaken(adapter))["adapterctl"]
                times = there.compare(f"merge into {place}", commands)
            copy = times.pop("cp -r")
            for name, timing in times.items():
                target(f"{name}: time over the copy's", timing.fastest / copy.fastest, at_most=limit)


def _weaken(adapter: Path) -> Path:
    """A copy whose update is so small that rounding to nearest would lose it."""
    weak = adapter.with_name(f"weak-{adapter.name}")
    if not weak.exists():
        config = shutil.copytree(adapter, weak) / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 0.25}))
    return weak


def _write_experts(folder: Path) -> None:
    """DeepSeek-V3's 90,000 tensors in block FP8, each very small, and an adapter for its attention."""
    import torch
    from safetensors.torch import save_file
    from transformers import DeepseekV3Config

    torch.manual_seed(0)
    attention = dict.fromkeys(("q_a_proj", "q_b_proj", "o_proj"), (_WIDTH, _WIDTH))
    attention |= {"kv_a_proj_with_mqa": (_WIDTH + 32, _WIDTH), "kv_b_proj": (192, _WIDTH)}
    mlp = dict.fromkeys(("gate_proj", "up_proj"), (_EXPERT_WIDTH, _WIDTH)) | {
        "down_proj": (_WIDTH, _EXPERT_WIDTH)
    }
    norms = "input_layernorm post_attention_layernorm self_attn.q_a_layernorm self_attn.kv_a_layernorm"
    codes = (torch.randn(192, _WIDTH) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    tensors = {
        f"{name}.weight": torch.randn(1000, _WIDTH).bfloat16() for name in ("model.embed_tokens", "lm_head")
    }
    tensors["model.norm.weight"] = torch.ones(_WIDTH).bfloat16()
    factors = {}
    for layer in range(_LAYERS):
        stem, owners = f"model.layers.{layer}", ["mlp"]
        tensors |= {f"{stem}.{name}.weight": torch.ones(_WIDTH).bfloat16() for name in norms.split()}
        if layer >= _DENSE_LAYERS:
            owners = ["mlp.shared_experts", *(f"mlp.experts.{n}" for n in range(_EXPERTS))]
            tensors[f"{stem}.mlp.gate.weight"] = torch.randn(_EXPERTS, _WIDTH).bfloat16()
            tensors[f"{stem}.mlp.gate.e_score_correction_bias"] = torch.zeros(_EXPERTS)
        for owner, shapes in (("self_attn", attention), *((owner, mlp) for owner in owners)):
            for name, (rows, columns) in shapes.items():
                tensors[f"{stem}.{owner}.{name}.weight"] = codes[:rows, :columns].clone()
                tensors[f"{stem}.{owner}.{name}.weight_scale_inv"] = torch.full((-(-rows // 128), 1), 2e-4)
        for name, (rows, columns) in attention.items():
            module = f"base_model.model.{stem}.self_attn.{name}"
            factors[f"{module}.lora_A.weight"] = torch.randn(16, columns) * 0.02
            factors[f"{module}.lora_B.weight"] = torch.randn(rows, 16) * 0.02
    sizes = dict.fromkeys(("hidden_size", "q_lora_rank", "kv_lora_rank"), _WIDTH)
    sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "v_head_dim"), _EXPERT_WIDTH)
    sizes |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "vocab_size": 1000}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2}
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16", quantization_config=fp8, **sizes
    ).save_pretrained(folder / "base")
    names, files = list(tensors), {}
    for number in range(163):
        file, own = f"model-{number + 1:05d}-of-000163.safetensors", names[number * 556 :][:556]
        save_file({name: tensors[name] for name in own}, folder / "base" / file, {"format": "pt"})
        files |= dict.fromkeys(own, file)
    (folder / "base/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "adapter").mkdir()
    save_file(factors, folder / "adapter/adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(config | {"target_modules": [*attention]}))


if __name__ == "__main__":
    _write_experts(Path(sys.argv[1]))
