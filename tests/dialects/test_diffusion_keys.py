"""Spellings, names and faults of the diffusion dialects, on files written tensor by tensor."""

import contextlib
import itertools
import json
import random as seeded

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import save_file

import adapterctl
from adapterctl.containers.checkpoint import Checkpoint
from adapterctl.dialects.dialect import ReadOptions, WriteOptions
from adapterctl.dialects.registry import DIALECTS, detect
from adapterctl.errors import AdapterctlError
from adapterctl.tensors import F32, MemoryTensor
from tests.support.files import modules_imported_by, random, read_tensors, write_adapter

TO_Q = "transformer_blocks.0.attn.to_q"
ATTENTION = "down_blocks.1.attentions.0.transformer_blocks.0.attn1"
CLIP = "text_model.encoder.layers.0"
KOHYA = ("lora_down.weight", "lora_up.weight")
PEFT = ("lora_A.weight", "lora_B.weight")


def lora(stem, endings=KOHYA, rows=8, columns=8, rank=2, alpha=None, seed=0):
    tensors = {
        f"{stem}.{endings[0]}": random(rank, columns, seed=seed),
        f"{stem}.{endings[1]}": random(rows, rank, seed=seed + 1),
    }
    return tensors | ({} if alpha is None else {f"{stem}.alpha": torch.tensor(alpha)})


def product(tensors):
    a, b = list(tensors.values())[:2]
    return b @ a


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()

    def call(tensors, header=None):
        path = tmp_path / f"{next(numbers)}.safetensors"
        save_file(tensors, path, None if header is None else {"lora_adapter_metadata": json.dumps(header)})
        return path

    return call


def convert(path, to, **arguments):
    output = path.with_name(f"{path.stem}-{to}" + (".safetensors" if to != "peft" else ""))
    adapterctl.remap_keys(path, to=to, output=output, **arguments)
    return output


def updates(path, **arguments):
    """Each module's Δ under diffusers' names."""
    tensors = read_tensors(convert(path, "diffusers", fold_scale=True, **arguments))
    modules = [key.removesuffix(".lora_A.weight") for key in tensors if key.endswith(".lora_A.weight")]
    return {
        m: tensors[f"{m}.lora_B.weight"].flatten(1) @ tensors[f"{m}.lora_A.weight"].flatten(1)
        for m in modules
    }


def merged(path, base, save):
    """What a merge adds to each tensor of `base`."""
    output = path.with_name(f"{path.stem}-merged.safetensors")
    adapterctl.merge(path, base=save(base), output=output)
    return {name: tensor - base[name] for name, tensor in read_tensors(output).items()}


def refusal(function, *arguments, **keywords):
    with pytest.raises(AdapterctlError) as caught:
        function(*arguments, **keywords)
    return caught.value


OLD = ("down.weight", "up.weight")


@pytest.mark.parametrize(
    ("stem", "endings", "name", "module"),
    [
        (f"unet.{ATTENTION}.processor.to_out_lora", OLD, "diffusers", f"unet.{ATTENTION}.to_out.0"),
        (f"{ATTENTION}.processor.to_q_lora", OLD, "diffusers", f"unet.{ATTENTION}.to_q"),
        (
            f"text_encoder.{CLIP}.self_attn.to_out_lora",
            OLD,
            "diffusers",
            f"text_encoder.{CLIP}.self_attn.out_proj",
        ),
        (
            "text_encoder.encoder.layers.0.mlp.fc1.lora_linear_layer",
            OLD,
            "diffusers",
            f"text_encoder.{CLIP}.mlp.fc1",
        ),
        (f"transformer.base_model.model.single_{TO_Q}.lora", OLD, "diffusers", f"transformer.single_{TO_Q}"),
        (f"transformer._orig_mod.{TO_Q}", KOHYA, "diffusers", f"transformer.{TO_Q}"),
        (
            "lora_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q",
            KOHYA,
            "kohya",
            f"unet.{ATTENTION}.to_q",
        ),
        ("lora_unet_output_blocks_2_1_conv", KOHYA, "kohya", "unet.up_blocks.0.upsamplers.0.conv"),
        ("lycoris_transformer_blocks_0_attn_to_q", KOHYA, "kohya", f"transformer.{TO_Q}"),
        ("lora_te2_text_projection", KOHYA, "kohya", "text_encoder_2.text_projection"),
        (
            "diffusion_model.single_blocks.10.linear2",
            PEFT,
            "comfy",
            "transformer.single_transformer_blocks.10.proj_out",
        ),
        ("double_blocks.0.txt_attn.proj", PEFT, "comfy", "transformer.transformer_blocks.0.attn.to_add_out"),
        (
            f"text_encoders.clip_g.transformer.{CLIP}.mlp.fc2",
            KOHYA,
            "comfy",
            f"text_encoder_2.{CLIP}.mlp.fc2",
        ),
    ],
)
def test_spellings(save, stem, endings, name, module):
    tensors = lora(stem, endings)
    path = save(tensors)
    assert adapterctl.inspect(path).dialect == name
    torch.testing.assert_close(updates(path), {module: product(tensors)})


def test_two_conventions_in_one_file(save):
    conv = "unet.down_blocks.0.resnets.0.conv1"
    tensors = {f"{conv}.lora_A.weight": random(2, 4, 3, 3), f"{conv}.lora_B.weight": random(8, 2, 1, 1)}
    tensors |= lora(f"unet.{ATTENTION}.to_q.lora", OLD) | lora("lora_unet_middle_block_1_proj_in")
    assert updates(save(tensors)).keys() == {
        conv,
        f"unet.{ATTENTION}.to_q",
        "unet.mid_block.attentions.0.proj_in",
    }


@pytest.mark.parametrize(
    "module", ["transformer.h.0.attn.c_attn", f"base_model.model.{TO_Q}", "blocks.0.attn.q"]
)
def test_peft_files_are_left_to_peft(save, module):
    assert adapterctl.inspect(save(lora(module, PEFT))).dialect == "peft"


def test_named_adapters(save):
    first, second = (
        lora(f"transformer.{TO_Q}", (f"lora_A.{name}.weight", f"lora_B.{name}.weight"), seed=len(name))
        for name in ("default", "lora")
    )
    path = save(first | second)
    assert sorted(refusal(updates, path).details) == ["default", "lora"]
    torch.testing.assert_close(updates(path, adapter_name="lora"), {f"transformer.{TO_Q}": product(second)})


@pytest.mark.parametrize(
    ("alpha", "header", "flag", "source", "scale"),
    [
        (None, None, None, "assumed", 1),
        (None, None, 8, "--alpha", 4),
        (8, None, None, ".alpha tensors", 4),
        (None, {"transformer.r": "2", "transformer.lora_alpha": "6"}, None, "header", 3),
        (None, {"transformer.r": 2}, None, "default", 4),
    ],
)
def test_alpha_is_found_named_and_carried(save, alpha, header, flag, source, scale):
    tensors = lora("transformer.single_transformer_blocks.0.proj_out", PEFT, alpha=alpha)
    path = save(tensors, header)
    report = adapterctl.inspect(path, alpha=flag)
    assert source in report.alpha_source
    assert any("assumed" in note for note in report.notes) == (source == "assumed")
    for to in ("peft", "kohya", "comfy", "diffusers"):
        assert [group.scale for group in adapterctl.inspect(convert(path, to, alpha=flag)).groups] == [scale]


def test_a_config_beside_the_file_gives_alpha(tmp_path):
    folder = write_adapter(tmp_path / "lora", lora(f"transformer.{TO_Q}", PEFT), lora_alpha=8)
    (folder / "adapter_model.safetensors").rename(folder / "pytorch_lora_weights.safetensors")
    report = adapterctl.inspect(folder)
    assert (report.dialect, report.groups[0].scale) == ("diffusers", 4)
    assert refusal(adapterctl.inspect, folder, alpha=3).code == "usage"


def test_fused_weights_split_by_rows_and_fuse_back_to_their_bytes(save):
    qkv = lora("lora_unet_double_blocks_0_img_attn_qkv", rows=24, alpha=1.0)
    linear1 = lora("lora_unet_single_blocks_0_linear1", rows=56, alpha=1.0, seed=3)
    path = save(qkv | linear1)
    names = [f"transformer_blocks.0.attn.to_{part}" for part in "qkv"]
    names += [f"single_{name}" for name in names] + ["single_transformer_blocks.0.proj_mlp"]
    parts = [*product(qkv).split(8), *product(linear1).split([8, 8, 8, 32])]
    torch.testing.assert_close(
        updates(path), {f"transformer.{n}": p / 2 for n, p in zip(names, parts, strict=True)}
    )
    again = read_tensors(convert(convert(path, "peft"), "kohya"))
    torch.testing.assert_close(again, qkv | linear1, atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_every_pair_of_dialects_keeps_each_update(save, seed):
    draw = seeded.Random(seed)
    flux = [
        f"transformer.{kind}transformer_blocks.{i}.attn.to_{p}"
        for kind in ("", "single_")
        for i in (0, 11)
        for p in "qkv"
    ]
    unet = [f"unet.{ATTENTION}.to_{p}" for p in "qkv"] + [
        "unet.up_blocks.0.attentions.2.proj_in",
        "unet.conv_out",
    ]
    modules = draw.sample([*flux, "transformer.norm_out.linear"] if seed else unet, 4)
    modules += [f"text_encoder.{CLIP}.self_attn.v_proj", f"text_encoder.{CLIP}.mlp.fc1"]
    tensors, expected = {}, {}
    for index, module in enumerate(modules):
        rank, alpha = draw.randint(1, 4), draw.choice([-2.0, 0.5, 3.0, 16.0])
        own = lora(module, PEFT, rank=rank, alpha=alpha, seed=seed + index)
        tensors |= own
        expected[module] = product(own) * alpha / rank
    path = save(tensors)
    for first in ("peft", "diffusers", "kohya", "comfy"):
        start = convert(path, first)
        for second in {"peft", "diffusers", "kohya", "comfy"} - {first}:
            torch.testing.assert_close(updates(convert(convert(start, second), first)), expected)


@pytest.mark.parametrize(
    ("stem", "weight"),
    [
        ("custom_lora_double_blocks_0_img_attn_proj", "double_blocks.0.img_attn.proj.weight"),
        ("lora_unet_blocks_0_self_attn_q", "model.diffusion_model.blocks.0.self_attn.q.weight"),
        ("lora_unet_double_blocks_0_img_attn_proj", "double_blocks.0.img_attn_proj.weight"),
        ("diffusion_model.blocks.0.self_attn.q", "blocks.0.self_attn.q.weight"),
    ],
)
def test_a_base_gives_back_the_dots(save, stem, weight):
    tensors, base = lora(stem, alpha=1), {weight: random(8, 8), "proj.weight": random(8, 8, seed=1)}
    path = save(tensors)
    expected = {weight: product(tensors) / 2, "proj.weight": torch.zeros(8, 8)}
    torch.testing.assert_close(merged(path, base, save), expected)
    module = weight.removeprefix("model.diffusion_model.").removesuffix(".weight")
    assert f"base_model.model.{module}.lora_A.weight" in read_tensors(convert(path, "peft", base=save(base)))


def test_flattened_names_are_never_guessed(save):
    path = save(lora("lora_unet_stages_0_self_mix_q", alpha=1.0))
    assert all("--base" in refusal(convert, path, to).hint for to in ("peft", "diffusers"))
    torch.testing.assert_close(read_tensors(convert(path, "kohya")), read_tensors(path))
    twins = {"stages.0.self_mix.q.weight": random(8, 8), "stages.0.self.mix_q.weight": random(8, 8)}
    assert refusal(merged, path, twins, save).code == "ambiguous-binding"
    assert refusal(merged, path, {"q.weight": random(8, 8)}, save).code == "unmatched"


@pytest.mark.parametrize("stem", ["blocks.0.self_attn.q", TO_Q, "layers.0.attention.to_q"])
def test_diffsynths_keys_are_at_scale_1(save, stem):
    tensors = lora(stem, ("lora_A.default.weight", "lora_B.default.weight"))
    result = merged(save(tensors), {f"{stem}.weight": torch.zeros(8, 8)}, save)
    torch.testing.assert_close(result[f"{stem}.weight"], product(tensors))


def test_differences_and_whole_weights(save):
    names = [f"{block}.{leaf}" for block in ("img_attn.qkv", "img_attn.proj") for leaf in ("weight", "bias")]
    shapes = dict(zip(names, [(24, 8), (24,), (8, 8), (8,)], strict=True)) | {"img_mod.lin.weight": (48, 8)}
    base = {f"double_blocks.0.{name}": random(*shape) for name, shape in shapes.items()}
    wanted = {name: random(*tensor.shape, seed=5) for name, tensor in base.items()}
    qkv, qkv_bias, proj, proj_bias, whole = base
    wanted[proj] = torch.zeros(8, 8)
    root = "diffusion_model.double_blocks.0"
    tensors = {
        f"{root}.img_attn.qkv.diff": wanted[qkv],
        f"{root}.img_attn.qkv.diff_b": wanted[qkv_bias],
        f"{root}.img_attn.proj.diff_b": wanted[proj_bias],
        f"{root}.img_mod.lin.set_weight": base[whole] + wanted[whole],
    }
    path = save(tensors)
    torch.testing.assert_close(merged(path, base, save), wanted)
    torch.testing.assert_close(read_tensors(convert(path, "comfy")), tensors)


def test_a_control_lora_keeps_its_biases_and_norms(save):
    block = "double_blocks.0.img_attn"
    tensors = lora(f"{block}.qkv", PEFT, rows=24)
    tensors |= {f"{block}.qkv.lora_B.bias": random(24), f"{block}.norm.key_norm.scale": random(4)}
    path = save(tensors)
    written = read_tensors(convert(path, "diffusers"))
    assert torch.equal(written["transformer.transformer_blocks.0.attn.norm_k.weight"], random(4))
    assert torch.equal(written["transformer.transformer_blocks.0.attn.to_k.lora_B.bias"], random(24)[8:16])
    base = {f"{block}.qkv.weight": random(24, 8), f"{block}.qkv.bias": random(24, seed=1)}
    base[f"{block}.norm.key_norm.scale"] = torch.zeros(4)
    expected = dict(zip(base, [product(tensors), random(24), random(4)], strict=True))
    torch.testing.assert_close(merged(path, base, save), expected)


@pytest.mark.parametrize("endings", [("lokr_w1", "lokr_w2"), ("lokr_w1", "lokr_w2", "dora_scale")])
def test_a_lokr_on_a_fused_weight(save, endings):
    stem, shapes = "lora_unet_double_blocks_0_img_attn_qkv", [(4, 2), (6, 4), (24, 1)]
    tensors = {f"{stem}.{ending}": random(*shape) for ending, shape in zip(endings, shapes, strict=False)}
    path = save(tensors | {f"{stem}.alpha": torch.tensor(torch.inf)})
    base = {
        f"transformer_blocks.0.attn.to_{part}.weight": random(8, 8, seed=i) for i, part in enumerate("qkv")
    }
    before = torch.cat(list(base.values()))
    after = before + torch.kron(random(4, 2), random(6, 4))
    if "dora_scale" in endings:
        after = after * random(24, 1) / after.norm(dim=1, keepdim=True)
    torch.testing.assert_close(
        merged(path, base, save), dict(zip(base, (after - before).split(8), strict=True))
    )
    assert (
        tensors.keys()
        <= read_tensors(convert(convert(path, "comfy", allow="loaders-differ"), "kohya")).keys()
    )
    assert refusal(convert, path, "peft").code == "lossy-conversion"


STEM = "lora_unet_mid_block_attentions_0_proj_in"


@pytest.mark.parametrize(
    ("tensors", "to", "reason"),
    [
        (lora(STEM) | {f"{STEM}.dora_scale": random(1, 8)}, "diffusers", "dora on inputs"),
        (lora(STEM) | {f"{STEM}.dora_scale": random(1, 8)}, "peft", "dora on inputs"),
        (lora(STEM) | {f"{STEM}.diff_b": random(8)}, "kohya", "bias"),
        (lora("lora_te3_encoder_block_0_layer_0_SelfAttention_q"), "diffusers", "T5"),
        (lora("lora_unet_up_blocks_0_upsamplers_0_conv"), "comfy", "not known"),
        (lora(STEM), "mlx", "language models"),
    ],
)
def test_a_conversion_that_would_lose_something_says_what(save, tmp_path, tensors, to, reason):
    error = refusal(adapterctl.remap_keys, save(tensors), to=to, output=tmp_path / "out")
    assert error.code == "lossy-conversion" and reason in error.message


def test_a_language_models_adapter_is_refused(tmp_path):
    assert refusal(convert, write_adapter(tmp_path / "llama"), "kohya").code == "lossy-conversion"


@pytest.mark.parametrize(
    ("tensors", "code"),
    [
        (lora(STEM) | {"lora_unet_conv_in.alpha": torch.tensor(1.0)}, "unpaired-tensor"),
        (lora(STEM) | {f"{STEM}.hada_w1_a": random(8, 2)}, "unpaired-tensor"),
        (lora(STEM) | {f"{STEM}.gate": random(2, 4, 4)}, "unknown-tensor"),
        (lora(STEM) | {f"{STEM}.lora_up.weight": random(8, 3)}, "mismatched-factors"),
        (lora(STEM) | {f"{STEM}.lora_up.weight": torch.zeros(0)}, "empty-tensor"),
        (lora(STEM) | {f"{STEM}.dora_scale": random(5, 1)}, "mismatched-factors"),
        (lora(STEM) | lora("lora_unet_middle_block_1_proj_in"), "collision"),
        (lora(STEM, alpha=torch.nan), "not-finite"),
    ],
)
def test_faults(save, tensors, code):
    path = save(tensors)
    assert [f.code for f in adapterctl.inspect(path).findings if f.severity != "note"] == [code]
    assert refusal(convert, path, "diffusers").code == code


def test_private_and_stale_header_entries_stay_behind(tmp_path):
    header = {"modelspec.title": "Ink", "modelspec.hash_sha256": "0x1", "ss_dataset_dirs": "/home/me"}
    save_file(lora("diffusion_model.middle_block.1.proj_in", alpha=1.0), tmp_path / "a.safetensors", header)
    with safe_open(convert(tmp_path / "a.safetensors", "kohya"), "pt") as file:
        assert file.metadata().keys() & header.keys() == {"modelspec.title"}


def test_a_conversion_imports_no_torch(save, tmp_path):
    path = save(lora("lora_unet_double_blocks_0_img_attn_qkv", rows=24, alpha=1.0))
    assert "torch" not in modules_imported_by("remap-keys", path, "--to", "diffusers", "-o", tmp_path / "out")


_STEMS = [
    STEM,
    "lora_unet_double_blocks_0_img_attn_qkv",
    "final_layer.adaLN_modulation.1",
    f"transformer.{TO_Q}",
]
_STEMS += [
    f"transformer.{TO_Q[:-1]}k",
    "lora_te_text_model_encoder_layers_0_self_attn_q_proj",
    "unet.",
    "a_b",
]
_SHAPES = st.lists(st.sampled_from([0, 1, 2, 2, 2, 6]), max_size=4) | st.sampled_from(
    [[2, 2], [6, 2], [6], []]
)
_KINDS = [
    KOHYA,
    PEFT,
    ("diff",),
    ("lokr_w1", "lokr_w2"),
    ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"),
    (),
]
_EXTRAS = [
    "alpha",
    "dora_scale",
    "diff_b",
    "lora_mid.weight",
    "lora_B.bias",
    "set_weight",
    "hada_t1",
    "weight",
]


@given(st.data())
def test_any_file_is_read_and_written_or_refused(data):
    tensors = {}
    for stem in data.draw(st.lists(st.sampled_from(_STEMS) | st.text(max_size=6), min_size=1, max_size=2)):
        for ending in (
            *data.draw(st.sampled_from(_KINDS)),
            *data.draw(st.sets(st.sampled_from(_EXTRAS), max_size=2)),
        ):
            shape = data.draw(_SHAPES)
            tensors[f"{stem}.{ending}"] = MemoryTensor(F32, shape, torch.ones(shape).numpy().tobytes())
    fields = st.dictionaries(
        st.sampled_from(["transformer.r", "lora_alpha", "."]), st.none() | st.integers(-1, 3)
    )
    header = data.draw(st.none() | st.text(max_size=4) | fields.map(json.dumps))
    checkpoint = Checkpoint(
        "fuzz", "", tensors, metadata={} if header is None else {"lora_adapter_metadata": header}
    )
    with contextlib.suppress(AdapterctlError):
        detect(checkpoint)
        adapter = DIALECTS["kohya"].read(checkpoint, ReadOptions())
        if not adapter.faults:
            used = {source for update in adapter.updates.values() for source in update.sources}
            assert used | {saved.source for saved in adapter.saved.values()} == tensors.keys()
            for to in ("comfy", "kohya", "diffusers"):
                with contextlib.suppress(AdapterctlError):
                    spelled = DIALECTS[to].write(adapter, WriteOptions())
                    assert all(len(tensor.read()) == tensor.nbytes for tensor in spelled.tensors.values())


def test_two_names_for_one_weight_are_refused_on_the_way_out_too(save):
    tensors = lora("lora_unet_blocks_0_attn_q") | lora("diffusion_model.blocks.0.attn.q")
    twice = save({"blocks.0.attn.q.weight": random(8, 8)})
    with pytest.raises(AdapterctlError, match="same tensor"):
        convert(save(tensors), "kohya", base=twice)
    tensors |= lora(f"transformer.{TO_Q[:-1]}out.0") | lora("diffusion_model.double_blocks.0.img_attn.proj")
    base = {f"{name}.weight": random(8, 8) for name in ("blocks.0.attn.q", "double_blocks.0.img_attn.proj")}
    assert len(refusal(merged, save(tensors), base, save).details) == 2


def test_dora_on_inputs_over_several_tiles_and_at_half_weight(save, tmp_path):
    module, weight = "down_blocks.0.resnets.0.conv1", random(600, 50, 3, 3)
    a, b, magnitude = random(2, 50, 3, 3), random(600, 2, 1, 1), random(1, 50, 1, 1) * 70
    stem = f"lora_unet_{module.replace('.', '_')}"
    path = save({f"{stem}.lora_down.weight": a, f"{stem}.lora_up.weight": b, f"{stem}.dora_scale": magnitude})
    output = tmp_path / "merged.safetensors"
    adapterctl.merge((path, 0.5), base=save({f"{module}.weight": weight}), output=output)
    direction = weight + (b.flatten(1) @ a.flatten(1)).view_as(weight)
    trained = direction * magnitude / direction.square().sum((0, 2, 3), keepdim=True).sqrt()
    torch.testing.assert_close(read_tensors(output)[f"{module}.weight"], (weight + trained) / 2)


@pytest.mark.parametrize("ending", ["lokr", "dora_scale"])
def test_the_last_modulation_has_its_halves_swapped_for_any_kind(save, ending):
    stem, weight = "lora_unet_final_layer_adaLN_modulation_1", random(16, 8)
    if ending == "lokr":
        tensors = {f"{stem}.lokr_w1": random(4, 2), f"{stem}.lokr_w2": random(4, 4)}
    else:
        tensors = lora(stem, rows=16) | {f"{stem}.dora_scale": random(1, 8)}
    in_bfl = merged(save(tensors), {"final_layer.adaLN_modulation.1.weight": weight}, save)
    in_diffusers = merged(save(tensors), {"norm_out.linear.weight": weight.roll(8, 0)}, save)
    change = in_bfl["final_layer.adaLN_modulation.1.weight"]
    torch.testing.assert_close(in_diffusers["norm_out.linear.weight"], change.roll(8, 0))
    if ending == "lokr":
        torch.testing.assert_close(change, torch.kron(random(4, 2), random(4, 4)))
    written = read_tensors(convert(save(tensors), "kohya"))
    torch.testing.assert_close({key: written[key] for key in tensors}, tensors)
