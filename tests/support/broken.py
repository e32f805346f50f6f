"""Broken adapters for `write_base`, each with the code of its diagnosis."""

import torch

from tests.support.files import UP, P, Q, factors, random

A, B = (f"{P}{Q}.lora_{side}.weight" for side in "AB")
GOOD = factors()

# The tensors, the config's changes, and the code.
BROKEN = {
    "no tensors": ({}, {}, "no-tensors"),
    "ungathered": (GOOD | factors(UP, 12) | {f"{P}{UP}.lora_B.weight": torch.zeros(0)}, {}, "empty-tensor"),
    "ungathered head": (GOOD | {f"{P}score.weight": torch.zeros(0)}, {}, "empty-tensor"),
    "flat": (GOOD | {A: random(8)}, {}, "flattened-tensor"),
    "partial": ({A: random(1, 8), B: random(4, 2)}, {}, "mismatched-factors"),
    "half the rows": (GOOD | {B: random(4, 2)}, {}, "shape-mismatch"),
    "transposed": (factors(UP, 8, 12), {"target_modules": ["up_proj"]}, "shape-mismatch"),
    "unpaired": ({A: GOOD[A]}, {}, "unpaired-tensor"),
    "nan": (GOOD | {A: GOOD[A].index_fill(1, torch.tensor([3]), torch.nan)}, {}, "not-finite"),
    "infinite saved": (GOOD | {f"{P}model.norm.weight": torch.full((8,), torch.inf)}, {}, "not-finite"),
    "integers": (GOOD | {A: GOOD[A].to(torch.int8)}, {}, "not-floating-point"),
    "other layer": (factors(Q.replace("0", "7")), {}, "unmatched"),
    "one stray": (GOOD | factors(Q.replace("0", "7")), {}, "unmatched"),
    "stray saved": (GOOD | {f"{P}model.extra.weight": random(8)}, {}, "unmatched"),
    "stray kind": (GOOD | {f"{P}{Q}.lora_C.weight": random(2, 2)}, {}, "unknown-tensor"),
    "collapsing keys": (GOOD | {f"_orig_mod.{A}": random(2, 8, seed=5)}, {}, "collision"),
    "other rank": (GOOD, {"r": 4}, "config-mismatch"),
    "dora without magnitude": (GOOD, {"use_dora": True}, "config-mismatch"),
    "missing head": (GOOD, {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}, "missing-head"),
    "unknown field": (GOOD, {"use_future": True}, "unknown-field"),
    "bad number": (GOOD, {"lora_alpha": "many"}, "bad-config"),
    "bad pattern": (GOOD, {"alpha_pattern": {"(": 1}}, "bad-pattern"),
}
