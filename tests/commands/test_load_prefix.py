import contextlib
import json

import peft
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import adapterctl
from tests.support import files
from tests.support.docs import run_examples
from tests.support.faithful import assert_faithful
from tests.support.files import random, read_json, read_tensors
from tests.support.modeling_prefixed import Prefixed, llama_config
from tests.support.models import assert_same_logits, logits, save_pair, tiny_model
from tests.support.prefixes import ENCODER, save_chatglm_run, save_tokenizer

TABLE = f"{ENCODER}embedding.weight"
SMALL = {"hidden_size": 8, "num_layers": 2, "kv_channels": 4, "multi_query_group_num": 1, "pre_seq_len": 128}
MLP = {"trans.0.weight": (8, 16), "trans.0.bias": (8,), "trans.2.weight": (16, 8), "trans.2.bias": (16,)}
PROMPTS = {
    "prefix": lambda **task: peft.PrefixTuningConfig(num_virtual_tokens=3, **task),
    "projected": lambda **task: peft.PrefixTuningConfig(num_virtual_tokens=3, prefix_projection=True, **task),
    "prompt": lambda **task: peft.PromptTuningConfig(num_virtual_tokens=3, **task),
    "p-tuning": lambda **task: peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=7, **task),
}


def small_base(folder, tensors=None, **config):
    folder.mkdir(exist_ok=True)
    save_file(tensors or {"transformer.output_layer.weight": random(4, 8)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(SMALL | config))
    return folder


def small_run(folder, shapes=None, **others):
    folder.mkdir(exist_ok=True)
    shapes = {"embedding.weight": (4, 16)} | (shapes or {})
    tensors = {ENCODER + name: random(*shape, dtype=torch.float16) for name, shape in shapes.items() if shape}
    torch.save(tensors | others, folder / "pytorch_model.bin")
    return folder


def loaded_by(report):
    """Runs the lines that the command prints."""
    names = {}
    exec("\n".join(report.load_with), names)
    return names["model"].eval()


@pytest.mark.parametrize("projection", [False, True])
@pytest.mark.parametrize("version", [1, 2])
def test_each_conversion_keeps_the_keys_and_values(tmp_path, version, projection):
    base, run, live = save_chatglm_run(tmp_path, version, projection)
    expected = live.transformer.prefix_encoder()

    def check_model(name):
        model, info = Prefixed.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"]
        torch.testing.assert_close(model.transformer.prefix_encoder(), expected)
        assert_same_logits(model, live)
        return model.config

    report = adapterctl.load_prefix(run, output=tmp_path / "model")
    assert (report.length, report.projection, report.base_from_config) == (5, projection, True)
    assert check_model("model").prefix_projection == projection
    adapterctl.load_prefix(run, base=base, fold_projection=True, output=tmp_path / "folded")
    assert not check_model("folded").prefix_projection

    adapterctl.load_prefix(run, base=base, to="peft", output=tmp_path / "peft")
    llama = tf.LlamaForCausalLM(llama_config(live.config))
    cache = peft.PeftModel.from_pretrained(llama, tmp_path / "peft").get_prompt(batch_size=1)
    torch.testing.assert_close(torch.stack([torch.cat([c.keys, c.values]) for c in cache.layers]), expected)
    # Onto a base that has a prefix already, whose MLP must go.
    adapterctl.load_prefix(tmp_path / "peft", base=tmp_path / "model", to="model", output=tmp_path / "back")
    check_model("back")


def test_a_whole_checkpoint_needs_no_base(tmp_path):
    base, run, live = save_chatglm_run(tmp_path, projection=True, whole=True)
    assert_same_logits(loaded_by(adapterctl.load_prefix(run, output=tmp_path / "own")), live)
    report = adapterctl.load_prefix(run, base=base, output=tmp_path / "given")
    assert report.left_out.keys() == read_tensors(base).keys() and not report.warnings

    tensors = {name: tensor + ("output_layer" in name) for name, tensor in read_tensors(base).items()}
    save_file(tensors, base / "model.safetensors")
    report = adapterctl.load_prefix(run, base=base, output=tmp_path / "other", allow="base-differs")
    assert "differ in 1 tensor, such as transformer.output_layer.weight" in report.warnings[0]


@pytest.mark.parametrize("shapes", [{}, MLP])
def test_the_tensors_overrule_the_config_and_a_packed_base_passes_through(cli, tmp_path, shapes):
    packed = {
        "transformer.dense.weight": torch.arange(-16, 16, dtype=torch.int8).reshape(8, 4),
        "transformer.dense.weight_scale": random(8, dtype=torch.float16),
    }
    base = small_base(tmp_path / "base", packed, prefix_projection=False, quantization_bit=4)
    (base / "modeling_chatglm.py").write_text("raise SystemExit('prefix_encoder')")
    (base / "ice_text.model").write_bytes(b"pieces")
    run = cli("load-prefix", small_run(tmp_path / "run", shapes), "--base", base, "-o", tmp_path / "out")

    assert run.status == 0 and "may ignore it" in run.out and "from 128 to 4" in run.out
    fields = {"pre_seq_len": 4, "prefix_projection": bool(shapes), "quantization_bit": 4}
    assert read_json(tmp_path / "out/config.json") == SMALL | fields
    assert files.snapshot(tmp_path / "out").keys() == files.snapshot(base).keys()
    written = read_tensors(tmp_path / "out")
    saved = torch.load(tmp_path / "run/pytorch_model.bin")
    torch.testing.assert_close(written, packed | {n: t.float() for n, t in saved.items()}, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("config", "width"),
    [
        ({"hidden_size": 4096, "num_layers": 28, "num_attention_heads": 32}, "229,376"),
        ({"hidden_size": 4096, "num_layers": "28", "kv_channels": 128, "multi_query_group_num": 2}, "14,336"),
    ],
)
def test_the_width_is_checked_against_the_published_sizes(cli, tmp_path, config, width):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text(json.dumps({"model_type": "chatglm", **config}))
    flags = ("--base", tmp_path / "base", "--to", "peft", "-o", tmp_path / "out")
    refused = cli("load-prefix", small_run(tmp_path / "run"), *flags)
    assert refused.status == 1 and width in refused.err
    fitting = small_run(tmp_path / "run", {"embedding.weight": (2, int(width.replace(",", "")))})
    assert cli("load-prefix", fitting, *flags).status == 0


@pytest.mark.parametrize(
    ("shapes", "others", "config", "code"),
    [
        (MLP | {"trans.2.bias": None}, {}, {}, "bad-prefix"),
        (MLP | {"trans.0.bias": (7,)}, {}, {}, "bad-prefix"),
        ({"transform.0.weight": (8, 16)}, {}, {}, "bad-prefix"),
        ({"embedding.weight": (0,)}, {}, {}, "empty-tensor"),
        ({}, {TABLE: torch.full((4, 16), torch.nan)}, {}, "not-finite"),
        ({}, {"classifier_head.weight": torch.ones(2, 8)}, {}, "unmatched"),
        ({"embedding.weight": None}, files.factors(), {}, "not-a-prefix"),
        (MLP, {}, {"hidden_size": 12}, "shape-mismatch"),
        ({}, {}, {"model_type": "llama"}, "wrong-base"),
        ({}, {}, {"kv_channels": None}, "bad-config"),
    ],
)
def test_what_would_not_load_is_refused(cli, tmp_path, shapes, others, config, code):
    run, base = small_run(tmp_path / "run", shapes, **others), small_base(tmp_path / "base", **config)
    assert (
        cli("load-prefix", run, "--base", base, "-o", tmp_path / "out", "--json").json["error"]["code"]
        == code
    )
    assert not (tmp_path / "out").exists()


def test_code_without_a_prefix_encoder_is_refused(tmp_path):
    base = small_base(tmp_path / "base")
    (base / "modeling_chatglm.py").write_text("class ChatGLMModel: ...")
    with pytest.raises(adapterctl.InputError, match="has no prefix encoder"):
        adapterctl.load_prefix(small_run(tmp_path / "run"), base=base, output=tmp_path / "out")


@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        *(("llama", method) for method in PROMPTS),
        *((a, "prefix") for a in ("qwen3", "gpt2", "bart")),
        ("t5", "prompt"),
    ],
)
def test_a_peft_prompt_gives_the_same_logits(tmp_path, architecture, method):
    model = tiny_model(architecture, decoder_start_token_id=1)
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    base, adapter, live = save_pair(tmp_path, model, PROMPTS[method](task_type=task))
    optimizer = torch.optim.SGD([p for p in live.parameters() if p.requires_grad], lr=1.0)
    tokens = torch.arange(3, 9)[None]
    live(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    live.save_pretrained(adapter)

    report = adapterctl.load_prefix(adapter, base=base, output=tmp_path / "out")
    assert report.length == 3 and not report.warnings
    assert_same_logits(loaded_by(report), live)
    assert_faithful(report, [adapter, base], live)
    assert (logits(live)[:, -6:] - logits(model)).abs().max() > 1e-3
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert str(tmp_path) not in (moved / "adapter/adapter_config.json").read_text()
    assert peft.PeftConfig.from_pretrained(moved / "adapter").base_model_name_or_path == "base"
    assert adapterctl.load_prefix(moved / "adapter", output=tmp_path / "out").base == str(moved / "base")
    adapterctl.load_prefix(adapter, base=base, output=tmp_path / "out", force=True)


@pytest.mark.parametrize(
    ("method", "other"),
    [
        ("prefix", {"num_hidden_layers": 3}),
        ("prefix", {"num_hidden_layers": 1, "num_key_value_heads": 4}),  # Rows of the same width.
        ("p-tuning", {"hidden_size": 24}),
    ],
)
def test_a_peft_prompt_is_checked_against_the_base(tmp_path, method, other):
    _, adapter, _ = save_pair(tmp_path, tiny_model(), PROMPTS[method](task_type="CAUSAL_LM"))
    tiny_model(**other).save_pretrained(tmp_path / "other")
    with pytest.raises(adapterctl.InputError, match="does not fit"):
        adapterctl.load_prefix(adapter, base=tmp_path / "other", output=tmp_path / "out")


def test_merge_explains_and_points_here(cli, tmp_path):
    table = {"prompt_embeddings": random(4, 8)}
    prompt = files.write_adapter(tmp_path / "prompt", table, peft_type="P_TUNING")
    for source, base in (
        (prompt, files.write_base(tmp_path / "llama")),
        (small_run(tmp_path / "run"), small_base(tmp_path / "base")),
    ):
        refused = cli("merge", source, "--base", base, "-o", tmp_path / "out")
        assert refused.status == 1 and "no change of weights" in refused.err and "load-prefix" in refused.err
        assert cli("load-prefix", source, "--base", base, "-o", tmp_path / "out", "-n").status == 0
    assert not (tmp_path / "out").exists()


def words(tokens):
    return " ".join(f"w{token}" for token in tokens.tolist() if token)


def test_prompt_generates_with_a_peft_prefix(cli, tmp_path):
    base, adapter, live = save_pair(
        tmp_path, tiny_model(eos_token_id=None), PROMPTS["projected"](task_type="CAUSAL_LM")
    )
    save_tokenizer(base)
    inputs = {"input_ids": torch.tensor([[5, 6]]), "attention_mask": torch.ones(1, 2, dtype=torch.long)}
    expected = live.generate(**inputs, max_new_tokens=8)[0, 2:]
    assert not torch.equal(expected, live.get_base_model().generate(**inputs, max_new_tokens=8)[0, 2:])
    run = cli("load-prefix", adapter, "--base", base, "--prompt", "w5 w6", "--max-new-tokens", 8)
    assert run.status == 0 and run.out.splitlines()[-1].strip() == words(expected)


def test_a_models_own_code_runs_only_when_trusted(cli, tmp_path):
    base, run, live = save_chatglm_run(tmp_path, projection=True)
    with (base / "modeling_prefixed.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    line = ("load-prefix", run, "--prompt", "w5 w6", "--max-new-tokens", 8, "-o", tmp_path / "out", "--json")
    assert cli(*line).json["error"]["code"] == "remote-code"
    assert not (tmp_path / "ran").exists() and not (tmp_path / "out").exists()

    expected = live.generate(torch.tensor([[5, 6]]), max_new_tokens=8)[0, 2:]
    assert cli(*line, "--trust-remote-code").json["generation"] == words(expected)
    assert (tmp_path / "ran").exists() and (tmp_path / "out/config.json").exists()


_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 9)
    | st.floats()
    | st.sampled_from(["2", "x", "p_tuning", "PREFIX_TUNING"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("hidden_size"), inner),
    max_leaves=3,
)
_FIELDS = (
    *(
        "peft_type",
        "task_type",
        "token_dim",
        "num_virtual_tokens",
        "num_transformer_submodules",
        "model_type",
    ),
    *("num_attention_heads", "text_config", "_name_or_path", "prefix_projection", "quantization_bit", *SMALL),
)


@given(changes=st.dictionaries(st.sampled_from(_FIELDS), _VALUES, max_size=3), in_base=st.booleans())
def test_odd_configs_end_in_our_own_errors(tmp_path_factory, changes, in_base):
    folder = tmp_path_factory.mktemp("odd")
    base = small_base(folder / "base", **(changes if in_base else {}))
    config = {"peft_type": "PREFIX_TUNING"} | ({} if in_base else changes)
    prompt = files.write_adapter(folder / "prompt", {"prompt_embeddings": random(4, 16)}, **config)
    for source in (prompt, small_run(folder / "run", MLP)):
        with contextlib.suppress(adapterctl.AdapterctlError):
            assert adapterctl.load_prefix(source, base=base, output=folder / "out", dry_run=True).width == 16


def test_the_manual(tmp_path):
    base, run, _ = save_chatglm_run(tmp_path, projection=True)
    base.rename(tmp_path / "chatglm3-6b")
    run.rename(tmp_path / "checkpoint-3000")
    base, adapter, _ = save_pair(tmp_path, tiny_model(), PROMPTS["prefix"](task_type="CAUSAL_LM"))
    save_tokenizer(base.rename(tmp_path / "llama"))
    adapter.rename(tmp_path / "prefix")
    assert run_examples("docs/prefixes.md", tmp_path) == 7
