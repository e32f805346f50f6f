"""Adapters of many kinds for one small Llama, and the comparison of `check --for` with a runtime."""

import copy

import peft
import torch
import transformers as tf
from safetensors.torch import load_file

import adapterctl
from tests.support.judges import Refused, ask_mlx
from tests.support.models import load, lora, save_pair, tiny_model, trained

TOKENS = list(range(3, 15))
_SOME = ["q_proj", "v_proj", "down_proj"]
CASES = {
    "all-linear": lora(),
    "one-module": lora(target_modules=["v_proj"], layers_to_transform=[1]),
    "pattern": lora(target_modules=r".*\.(q|v|up)_proj"),
    "rslora": lora(use_rslora=True),
    "ranks": lora(rank_pattern={"k_proj": 4}),
    "alphas": lora(alpha_pattern={"up_proj": 20}),
    "gaussian": lora(init_lora_weights="gaussian"),
    "pissa": lora(init_lora_weights="pissa"),
    "dora": lora(use_dora=True),
    "lora-bias": lora(target_modules=_SOME, lora_bias=True),
    "activated": lora(alora_invocation_tokens=[7, 8], task_type="CAUSAL_LM"),
    "replicated": lora(layer_replication=[(0, 2), (1, 2)]),
    "embedding": lora(target_modules=["embed_tokens"]),
    "head": lora(target_modules=["lm_head"]),
    "saved-head": lora(target_modules=_SOME, modules_to_save=["lm_head"]),
    "saved-norms": lora(target_modules=_SOME, modules_to_save=["input_layernorm"]),
    "tokens": lora(target_modules=_SOME, trainable_token_indices=[4, 5]),
    "ia3": peft.IA3Config(),
}
TIED_CASES = ("all-linear", "embedding", "head")


def make_llama(**settings):
    """vLLM has no kernel for narrower heads."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 64}
    return tiny_model(**sizes, num_key_value_heads=1, **settings)


def save_case(model, case, folder):
    wrapped = trained(model, copy.deepcopy(CASES[case]))
    wrapped.save_pretrained(folder)
    return wrapped


def save_model(form, folder):
    """A merged model in one form, with the tables of the trained model and of its base."""
    model = make_llama()
    base, adapter, wrapped = save_pair(folder, model, lora())
    path = folder / ("model.safetensors" if form == "lone-file" else "merged")
    adapterctl.merge(adapter, base=base, output=path)
    if form == "pickle":
        torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
        (path / "model.safetensors").unlink()
    elif form == "bitsandbytes":
        settings = tf.BitsAndBytesConfig(load_in_4bit=True)
        load(path, quantization_config=settings).save_pretrained(path := folder / "packed")
    elif form == "mlx":
        with ask_mlx() as ask:
            ask("quantize", path, path := folder / "packed")
    return path, compute_table(wrapped), compute_table(model)


def compute_table(model, tokens=TOKENS):
    """The log-probability of every token at every position."""
    with torch.no_grad():
        return model(input_ids=torch.tensor([tokens])).logits[0].float().log_softmax(-1)


def pick(table, tokens=TOKENS):
    """Those of each token but the first."""
    return table[range(len(tokens) - 1), tokens[1:]]


def assert_agreed(runtime, path, base, run, expected, plain, tolerance=0.02):
    """`check` passes `path` exactly if `run()` gives `expected`, to a share of its distance from `plain`."""
    try:
        error = float((torch.as_tensor(run()) - expected).norm() / (plain - expected).norm())
    except Refused as refusal:
        error, outcome = float("inf"), str(refusal)
    else:
        outcome = f"its error is {error:.3g} of the effect"
    report = adapterctl.check(path, base=base, for_=runtime, strict=True)
    assert report.ok == (error < tolerance), f"{outcome}; check says {list(map(str, report.findings))}"
