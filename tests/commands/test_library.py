"""A folder of LoRA files, and their headers."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import adapterctl
from tests.support.files import random

SDXL, SD15 = "lora_unet_input_blocks_4_1", "lora_unet_down_blocks_1_attentions_0"


def write_lora(path, stem=f"{SDXL}_transformer_blocks_0_attn2_to_k", shape=(640, 2048), seed=0, **header):
    tensors = {
        "lora_down.weight": random(4, shape[1], seed=seed),
        "lora_up.weight": random(shape[0], 4, seed=seed + 1),
    }
    path.parent.mkdir(exist_ok=True)
    save_file(
        {f"{stem}.{key}": t for key, t in (tensors | {"alpha": torch.tensor(2.0)}).items()}, path, header
    )
    return path


def read_header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


@pytest.fixture
def library(tmp_path):
    folder, tags = tmp_path / "loras", json.dumps({"5_private": {"inkstyle": 40, "1girl": 12}})
    write_lora(
        folder / "ink.safetensors", ss_tag_frequency=tags, ss_sd_model_name="/data/pony.ckpt", ss_steps="900"
    )
    write_lora(folder / "ink (1).safetensors")
    write_lora(folder / "oil.safetensors", seed=5, **{"modelspec.trigger_phrase": "oil paint, impasto"})
    write_lora(folder / "old/fox.safetensors", f"{SD15}_transformer_blocks_0_attn2_to_k", (640, 768))
    write_lora(folder / "wan.safetensors", "lora_unet_blocks_0_self_attn_q", (1536, 1536))
    (folder / "cut.safetensors").write_bytes((folder / "oil.safetensors").read_bytes()[:-9])
    return folder


def test_inspect_gives_each_file_a_row(library, cli):
    done = cli("inspect", library, "--json")
    rows = {row["path"].removesuffix(".safetensors"): row for row in done.json["library"]}
    assert done.status == 3 and rows["cut"]["faults"] == ["truncated"]
    assert [rows[name]["model"] for name in ("ink", "old/fox", "wan")] == ["SDXL", "SD 1.5", "Wan 1.3B"]
    assert (rows["ink"]["trigger_words"], rows["oil"]["trigger_words"]) == (
        ["inkstyle"],
        ["oil paint", "impasto"],
    )
    assert (rows["ink"]["duplicates"], rows["oil"]["duplicates"]) == (["ink (1).safetensors"], [])
    assert "oil paint, impasto" in cli("inspect", library).out
    assert "on pony.ckpt for 900 steps" in cli("inspect", library / "ink.safetensors").out


@pytest.mark.parametrize("line", [["resize", "--rank", 2], ["remap-keys", "--to", "diffusers"]])
def test_one_bad_file_stops_no_other(line, library, cli, tmp_path):
    done = cli(*line, library, "-o", tmp_path / "out")
    assert done.status == 1 and "cut.safetensors is truncated" in done.err and "5 of 6 files" in done.out
    assert cli(*line, library / "old/fox.safetensors", "-o", tmp_path / "fox.safetensors").status == 0
    assert (tmp_path / "out/old/fox.safetensors").read_bytes() == (tmp_path / "fox.safetensors").read_bytes()
    assert cli(*line, library, "-o", library / "inside").status == 2
    checked = cli("check", library, "--json")
    assert checked.status == 3 and len(checked.json["checked"]) == 6
    assert cli("check", tmp_path / "out").status == 0


def test_a_header_is_edited_and_the_tensors_are_not(library, cli, tmp_path):
    line = ["remap-keys", library / "ink.safetensors", "-o", out := tmp_path / "out.safetensors"]
    assert cli(*line, "--drop-header", "nothing*").status == 1
    assert cli(*line, "--set-header", "lora_adapter_metadata={}").status == 1
    assert cli(*line, "--set-header", "modelspec.title=a=b /x/y", "--drop-header", "ss_tag*").status == 0
    assert read_header(out) == {"format": "pt", "modelspec.title": "a=b /x/y", "ss_steps": "900"}
    torch.testing.assert_close(load_file(out), load_file(library / "ink.safetensors"), rtol=0, atol=0)


def test_a_mix_keeps_all_trigger_words(library, tmp_path):
    adapterctl.combine(
        [library / "ink.safetensors", library / "oil.safetensors"], output=tmp_path / "mix.safetensors"
    )
    assert adapterctl.inspect(tmp_path / "mix.safetensors").trigger_words == [
        "inkstyle",
        "oil paint",
        "impasto",
    ]


def test_no_output_lands_on_another_input(library, tmp_path):
    inner = write_lora(library / "loras/oil.safetensors", seed=9)
    (tmp_path / "links").mkdir()
    for name in ("ink", "oil"):
        (tmp_path / f"links/{name}.safetensors").symlink_to(inner)
    before = (library / "oil.safetensors").read_bytes()
    for source, output in ((library, tmp_path), (tmp_path / "links", library)):
        with pytest.raises(adapterctl.UsageError, match="each gets a file of its own"):
            adapterctl.resize(source, rank=2, output=output, force=True)
    assert (library / "oil.safetensors").read_bytes() == before


def test_a_file_with_another_alpha_is_no_duplicate(cli, tmp_path):
    stem = "transformer.single_transformer_blocks.0.attn.to_q"
    tensors = {f"{stem}.lora_A.weight": random(4, 8), f"{stem}.lora_B.weight": random(8, 4)}
    for name, alpha in (("a", 4), ("b", 4), ("c", 16)):
        settings = json.dumps({"transformer.r": 4, "transformer.lora_alpha": alpha})
        save_file(tensors, tmp_path / f"{name}.safetensors", {"lora_adapter_metadata": settings})
    rows = adapterctl.inspect(tmp_path).library
    assert [row.duplicates for row in rows] == [["b.safetensors"], ["a.safetensors"], []]


def test_a_header_that_is_not_utf8_is_refused(library, tmp_path):
    with pytest.raises(adapterctl.UsageError, match="not UTF-8"):
        adapterctl.remap_keys(
            library / "ink.safetensors", output=tmp_path / "x.safetensors", set_header="title=caf\udce9"
        )
