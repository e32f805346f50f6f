"""Renaming by hand."""

import copy
import json

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import adapterctl
from tests.support.files import (
    P,
    Q,
    factors,
    modules_imported_by,
    random,
    read_json,
    read_tensors,
    snapshot,
    write_adapter,
    write_base,
)
from tests.support.models import assert_same_logits, load, logits, lora, save_pair, tiny_model, trained
from tests.support.peft_loading import load_strictly, rewrite_keys

STEPS = [
    {"strip_prefix": "model", "add_prefix": "core"},
    {"rename": {r"(\w)_proj": r"w\1"}, "exclude": "*norm*"},
]
YAML = r"""
# A comment.
rules:
  - strip-prefix: model.
    ADD_PREFIX: core
  - rename: ['(\w)_proj=w\1']
    exclude: ['*norm*']
"""
SETTINGS = {
    "patterns": lora(
        target_modules=r"model\.layers\.\d\.self_attn\.[qv]_proj",
        rank_pattern={r"layers\.1\..*": 3},
        alpha_pattern={"^model.layers.0.self_attn.q_proj": 1.5, "v_proj": 9},
        modules_to_save=["layers.0.mlp", "lm_head"],
    ),
    "some-layers": lora(target_modules=["q_proj"], layers_to_transform=[1], layers_pattern="layers"),
    "tokens": lora(target_modules=["q_proj"], trainable_token_indices={"model.embed_tokens": [5, 3]}),
    "parameters": lora(target_modules=["q_proj"], target_parameters=["layers.0.mlp.up_proj.weight"]),
    "ia3": peft.IA3Config(target_modules=r".*(k|down)_proj", feedforward_modules=r"model\..*down_proj"),
    "oft": peft.OFTConfig(oft_block_size=4, target_modules=r"model\..*q_proj"),
}


class Renamed(torch.nn.Module):
    """The same model under other names."""

    def __init__(self, model):
        super().__init__()
        self.config, self.core, self.head = model.config, model.model, model.lm_head

    def forward(self, input_ids):
        output = self.core(input_ids)
        output.logits = self.head(output.last_hidden_state)
        return output


@pytest.mark.parametrize("case", SETTINGS)
def test_the_config_is_rewritten_with_the_keys(case, tmp_path):
    model = tiny_model()
    _, adapter, wrapped = save_pair(tmp_path, model, copy.deepcopy(SETTINGS[case]))
    rules = {
        "strip_prefix": f"{P}model",
        "add_prefix": f"{P}core",
        "rename": ["lm_head=head"] * (case == "patterns"),
    }
    report = adapterctl.remap_keys(adapter, output=tmp_path / "out", **rules)
    assert not report.warnings and not report.inputs[0].recomputed
    assert_same_logits(load_strictly(Renamed(model), tmp_path / "out"), wrapped)


def test_a_sharded_model_is_renamed_and_back(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "base", max_shard_size="8KB")
    before = snapshot(tmp_path / "base")
    adapterctl.remap_keys(tmp_path / "base", add_prefix="module.", output=tmp_path / "there")
    assert set(read_tensors(tmp_path / "there")) == {f"module.{key}" for key in model.state_dict()}
    adapterctl.remap_keys(tmp_path / "there", output=tmp_path / "back")
    assert torch.equal(logits(load(tmp_path / "back")), logits(model))
    assert snapshot(tmp_path / "back").keys() == before.keys() and snapshot(tmp_path / "base") == before


def test_a_prefix_is_whole_leading_segments(tmp_path):
    save_file(
        {key: random(2) for key in ("model.a.model.w", "models.w", "x.model.w")}, tmp_path / "m.safetensors"
    )
    adapterctl.remap_keys(tmp_path / "m.safetensors", strip_prefix="model", output=tmp_path / "o.safetensors")
    assert set(read_tensors(tmp_path / "o.safetensors")) == {"a.model.w", "models.w", "x.model.w"}


@pytest.mark.parametrize(
    ("arguments", "status", "code"),
    [
        (["--strip-prefix", "mod"], 1, "unused-pattern"),
        (["--rename", "q_proj=wq", "--rename", "absent=x"], 1, "unused-pattern"),
        (["--exclude", "absent"], 1, "unused-pattern"),
        (["--exclude", "*"], 1, "no-tensors"),
        (["--unwrap"], 1, "unused-pattern"),
        (["--rename", "[qk]_proj=w"], 1, "collision"),
        (["--rename", "(=x"], 1, "bad-pattern"),
        (["--rename", r"q_proj=\3"], 1, "bad-pattern"),
        (["--rename", "^lm_head.weight$="], 1, "bad-rule"),
        (["--rename", "self_attn="], 1, "bad-rule"),
        (["--rename", "q_proj= wq"], 1, "bad-rule"),
        (["--rename", "q_proj"], 2, "usage"),
        (["--wrap"], 2, "usage"),
        (["--wrap", "--unwrap"], 2, "usage"),
        (["--peft-version", "0.10"], 2, "usage"),
        (["--to", "peft"], 1, "not-an-adapter"),
    ],
)
def test_bad_rules_write_nothing(arguments, status, code, cli, tmp_path):
    run = cli("remap-keys", write_base(tmp_path / "base"), *arguments, "-o", tmp_path / "out", "--json")
    assert (run.status, run.json["error"]["code"]) == (status, code)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rules.json", json.dumps(STEPS).encode()),
        ("rules.json", json.dumps({"rules": STEPS}).encode("utf-16")),
        ("rules.yaml", YAML.encode()),
        ("rules.txt", YAML.replace("\n", "\r\n").encode("utf-8-sig")),
    ],
)
def test_a_rules_file_is_json_or_yaml(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    adapterctl.remap_keys(write_base(tmp_path / "base"), rules=tmp_path / name, output=tmp_path / "out")
    keys = set(read_tensors(tmp_path / "out"))
    assert {"core.layers.0.self_attn.wq.weight", "lm_head.weight"} <= keys and len(keys) == 9


_PIECES = ["rename", "exclude", "strip_prefix", "- ", ": ", "  ", "&a ", "*a", "!!x ", *"\n[]{}'q=(\0é"]


@given(st.lists(st.sampled_from(_PIECES), max_size=12).map("".join))
def test_no_rules_file_gives_a_traceback(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp() / "fuzzed-rules"
    base = folder if folder.exists() else write_base(folder)
    (folder / "rules.yaml").write_text(text, encoding="utf-8")
    try:
        report = adapterctl.remap_keys(
            base, rules=folder / "rules.yaml", output=f"{folder}-out", dry_run=True
        )
    except adapterctl.AdapterctlError as error:
        assert error.hint or error.code == "limit"
    else:
        assert report.inputs[0].tensors_written


def test_a_key_given_twice_in_yaml_is_not_dropped(tmp_path):
    (tmp_path / "rules.yaml").write_text("rename: q_proj=wq\nrename: k_proj=wk\n")
    with pytest.raises(adapterctl.InputError, match="twice"):
        adapterctl.remap_keys(
            write_base(tmp_path / "b"), rules=tmp_path / "rules.yaml", output=tmp_path / "o"
        )


def test_unwrap_and_wrap_undo_each_other(tmp_path):
    model = tiny_model("qwen2")
    wrapped = trained(model, lora(target_modules=["q_proj", "up_proj"]))
    whole, flat, clean, back = (
        tmp_path / f"{name}.safetensors" for name in ("whole", "flat", "clean", "back")
    )
    save_file(wrapped.state_dict(), whole)
    adapterctl.remap_keys(whole, unwrap=True, output=flat)
    adapterctl.remap_keys(flat, wrap=True, output=back)
    torch.testing.assert_close(read_tensors(back), wrapped.state_dict())

    adapterctl.remap_keys(whole, unwrap=True, strip_prefix=P, exclude="*.lora_*", output=clean)
    torch.testing.assert_close(read_tensors(clean), model.state_dict())
    wrapped.save_pretrained(tmp_path / "adapter")
    adapterctl.remap_keys(
        clean, wrap=True, add_prefix=P, config=tmp_path / "adapter", output=back, force=True
    )
    assert set(read_tensors(back)) == {key for key in wrapped.state_dict() if ".lora_" not in key}


def test_unwrap_leaves_the_levels_that_tell_expert_parameters_apart(tmp_path):
    experts = factors("mlp.experts.base_layer") | factors("mlp.experts", seed=4)
    source = write_adapter(tmp_path / "in", experts | {f"{P}lm_head.base_layer.weight": random(16, 8)})
    adapterctl.remap_keys(source, unwrap=True, output=tmp_path / "out")
    assert set(read_tensors(tmp_path / "out")) == {*experts, f"{P}lm_head.weight"}


def test_a_lone_file_has_its_scale_folded_in_and_keeps_the_keys_asked_for(tmp_path):
    output = tmp_path / "out.safetensors"
    adapterctl.remap_keys(write_adapter(tmp_path / "in"), strip_prefix=P, output=output)
    expected = factors(prefix="")
    expected[f"{Q}.lora_B.weight"] *= 2
    torch.testing.assert_close(read_tensors(output), expected)
    assert adapterctl.inspect(output).groups[0].scale == 1


def test_rules_that_break_an_adapter_are_followed_with_a_warning(tmp_path):
    report = adapterctl.remap_keys(write_adapter(tmp_path / "in"), strip_prefix=P, output=tmp_path / "out")
    assert "peft would skip them" in report.warnings[0]


def test_a_rename_does_not_hide_that_tensors_are_empty(tmp_path):
    source = write_adapter(tmp_path / "in", factors() | {f"{P}{Q}.lora_B.weight": torch.zeros(0)})
    with pytest.raises(adapterctl.InputError, match="1 of 2 tensors are empty"):
        adapterctl.remap_keys(source, rename="q_proj=wq", output=tmp_path / "out")


def test_rules_reach_the_companions(tmp_path):
    source = write_adapter(tmp_path / "in")
    save_file({f"{P}visual.merger.weight": random(8, 8)}, source / "vit.safetensors")
    for name, to in (("literal", None), ("converted", "peft")):
        adapterctl.remap_keys(source, rename="visual=model.visual", to=to, output=tmp_path / name)
        assert list(read_tensors(tmp_path / name / "vit.safetensors")) == [f"{P}model.visual.merger.weight"]


def test_rules_come_before_a_conversion(tmp_path):
    source = write_adapter(tmp_path / "in", alpha_pattern={"q_proj": 10})
    rewrite_keys(source, lambda key: key.replace("lora_A", "down").replace("lora_B", "up"))
    rules = {r"\.down\.": ".lora_A.", r"\.up\.": ".lora_B."}
    adapterctl.remap_keys(
        source, rename=rules, to="mlx", allow=["unsupported-architecture"], output=tmp_path / "out"
    )
    assert read_json(tmp_path / "out/adapter_config.json")["lora_parameters"]["scale"] == 5


def test_a_dry_run_groups_by_pattern_and_writes_nothing(cli, tmp_path):
    source = write_adapter(tmp_path / "in", factors() | factors(Q.replace("0", "1")))
    run = cli("remap-keys", source, "--rename", "q_proj=wq", "-o", tmp_path / "out", "-n")
    stem = f"{P}model.layers.*.self_attn"
    assert f"{stem}.q_proj.lora_A.weight → {stem}.wq.lora_A.weight  (2)" in run.out
    assert 'target_modules: ["q_proj"] → ["wq"]' in run.out and not (tmp_path / "out").exists()


def test_renaming_and_repair_import_no_numeric_library(tmp_path):
    base, adapter = write_base(tmp_path / "base"), write_adapter(tmp_path / "in", factors(prefix="module."))
    imported = modules_imported_by("remap-keys", base, "--rename", "mlp=ffn", "-o", tmp_path / "a")
    imported |= modules_imported_by("remap-keys", adapter, "--base", base, "-o", tmp_path / "b")
    assert imported.isdisjoint({"torch", "numpy", "transformers", "peft"})
