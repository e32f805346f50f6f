import pytest
import torch

import adapterctl
from tests.support.broken import BROKEN, GOOD
from tests.support.files import P, Q, factors, modules_imported_by, random, write_adapter, write_base
from tests.support.models import lora, save_pair, tiny_model


def test_groups_show_the_scale_that_peft_applies(cli, tmp_path):
    config = lora(target_modules=["q_proj", "up_proj"], r=4, use_rslora=True, modules_to_save=["lm_head"])
    config.rank_pattern, config.alpha_pattern = {"layers.1.mlp.up_proj": 3}, {"q_proj": 1}
    base, adapter, wrapped = save_pair(tmp_path, tiny_model(), config)
    report = cli("inspect", adapter, "--base", base, "--stats", "--keys", "--json").json
    assert (report["schema"], report["command"], report["ok"], report["findings"]) == (1, "inspect", True, [])
    assert [(g["count"], g["layers"], g["rank"]) for g in report["groups"]] == [
        (1, "0", 4),
        (1, "1", 3),
        (2, "0-1", 4),
    ]
    for group in report["groups"]:
        layer = wrapped.get_submodule(P + group["pattern"].replace("*", group["layers"][0]))
        assert group["scale"] == pytest.approx(layer.scaling["default"])
    for size in report["stats"]:
        delta = wrapped.get_submodule(P + size["module"]).get_delta_weight("default").detach()
        assert size["norm"] == pytest.approx(float(delta.norm()), rel=1e-5)
    assert (report["base"]["bound"], len(report["stats"]), len(report["keys"])) == (4, 4, 9)
    assert [tensor["name"] for tensor in report["extra_tensors"]] == ["lm_head.weight"]
    text = cli("inspect", adapter, "--base", base, "--stats").out
    assert "4 of 4 modules" in text and "█" in text and "\x1b" not in text


def test_full_model(tmp_path):
    model = tiny_model(dtype=torch.bfloat16)
    model.save_pretrained(tmp_path, max_shard_size="4KB")
    report = adapterctl.inspect(tmp_path)
    assert (report.content, report.model_type, report.layers) == ("model", "llama", "0-1")
    assert (report.parameters, report.size_bytes) == (model.num_parameters(), 2 * model.num_parameters())


@pytest.mark.parametrize(
    "case", ["no tensors", "ungathered", "flat", "partial", "unpaired", "other layer", "nan"]
)
def test_faults_are_shown(case, cli, tmp_path):
    tensors, config, code = BROKEN[case]
    adapter = write_adapter(tmp_path / "a", tensors, **config)
    done = cli("inspect", adapter, "--base", write_base(tmp_path / "base"), "--stats")
    assert done.status == 0 and f"error[{code}]" in done.out


def test_no_alpha_is_not_invented(tmp_path):
    (write_adapter(tmp_path / "a") / "adapter_config.json").unlink()
    report = adapterctl.inspect(tmp_path / "a")
    assert (report.groups[0].rank, report.groups[0].scale, report.findings[0].code) == (2, None, "no-alpha")


def test_names_stay_text_and_whole(cli, tmp_path):
    name = "[red]\x1b[2J\u202e" + "x" * 300
    adapter = write_adapter(tmp_path / "a", GOOD | factors(name) | {f"{P}a\nb.weight": random(2)})
    text = cli("inspect", adapter, "--keys", "--stats").out
    assert "[red]\\x1b[2J\\u202e" + "x" * 300 in text and "a\\nb" in text and "\x1b" not in text
    assert Q in cli("inspect", adapter, "--keys", "--json").json["keys"][-1]["name"]


def test_headers_need_no_numeric_library(tmp_path):
    adapter, base = write_adapter(tmp_path / "a"), write_base(tmp_path / "base")
    for arguments in (
        ["--help"],
        ["inspect", adapter, "--base", base],
        ["merge", adapter, "--base", base, "-o", tmp_path / "o.safetensors", "-n"],
    ):
        modules = modules_imported_by(*arguments)
        assert "adapterctl" in modules and modules.isdisjoint({"torch", "numpy", "huggingface_hub"})
    # A folder's model card takes huggingface_hub's card data, but not its client.
    modules = modules_imported_by("merge", adapter, "--base", base, "-o", tmp_path / "o", "-n")
    assert modules.isdisjoint({"torch", "numpy", "httpx", "httpx2"})
    assert "torch" not in modules_imported_by("merge", adapter, "--base", base, "-o", tmp_path / "o")
