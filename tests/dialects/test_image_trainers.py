"""Files of image and video trainers beyond plain LoRA, the names of blocks, and Tencent's newer families."""

import itertools
import shlex

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint
from safetensors.torch import save_file

import adapterctl
from adapterctl.errors import AdapterctlError
from tests.support import denoisers, diffusion
from tests.support.files import read_tensors
from tests.support.trainers import save_lora

PROJ = "double_blocks.0.img_attn.proj"
FLAT = f"lora_unet_{PROJ.replace('.', '_')}"


@pytest.fixture
def save(tmp_path):
    numbers = itertools.count()
    torch.manual_seed(0)

    def run(tensors, header=None):
        path = tmp_path / f"in{next(numbers)}.safetensors"
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path, header)
        return path

    return run


@pytest.fixture
def write(tmp_path):
    numbers = itertools.count()

    def run(function, *inputs, **flags):
        output = tmp_path / f"out{next(numbers)}.safetensors"
        function(*inputs, output=output, **flags)
        return read_tensors(output)

    return run


@pytest.fixture
def flux(save):
    return save(denoisers.single_file("flux"))


def factors(*stems, rows=16, columns=16, alpha=2.0):
    tensors = {}
    for stem in stems:
        tensors[f"{stem}.lora_down.weight"] = torch.randn(2, columns)
        tensors[f"{stem}.lora_up.weight"] = torch.randn(rows, 2)
        tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    return tensors


def product(tensors, stem):
    down, up = (tensors[f"{stem}.lora_{side}.weight"] for side in ("down", "up"))
    return up @ down * tensors[f"{stem}.alpha"] / len(down)


def stems(tensors):
    return {key.removesuffix(".alpha") for key in tensors if key.endswith(".alpha")}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


_QUERY = "transformer_blocks_0_attn1_to_q"
BLOCKS = {
    "IN04": (f"input_blocks_4_1_{_QUERY}", f"down_blocks_1_attentions_0_{_QUERY}"),
    "IN08": (f"input_blocks_8_1_{_QUERY}", f"down_blocks_2_attentions_1_{_QUERY}"),
    "MID": (f"middle_block_1_{_QUERY}", f"mid_block_attentions_0_{_QUERY}"),
    "OUT00": (f"output_blocks_0_1_{_QUERY}", f"up_blocks_0_attentions_0_{_QUERY}"),
    "OUT04": (f"output_blocks_4_1_{_QUERY}", f"up_blocks_1_attentions_1_{_QUERY}"),
}
CLIP = "lora_te1_text_model_encoder_layers_4_mlp_fc1"


@pytest.mark.parametrize("naming", [0, 1])
def test_the_blocks_of_a_unet_go_by_their_names(save, write, naming):
    names = {block: f"lora_unet_{own[naming]}" for block, own in BLOCKS.items()} | {"BASE": CLIP}
    tensors = factors(*names.values(), rows=640, columns=640)
    path = save(tensors)
    with pytest.raises(AdapterctlError, match="blocks of a UNet have names"):
        write(adapterctl.resize, path, rank=2, layers="4-8")
    kept = write(adapterctl.resize, path, rank=2, layers="in04-in08,M00")
    assert stems(kept) == {names[block] for block in ("IN04", "IN08", "MID")}
    scaled = write(adapterctl.remap_keys, path, scale=["OUT*=0.5", "IN00-IN04=2", "BASE=3"])
    for block, weight in {"IN04": 2, "IN08": 1, "MID": 1, "OUT00": 0.5, "OUT04": 0.5, "BASE": 3}.items():
        assert_close(product(scaled, names[block]), weight * product(tensors, names[block]))


def test_numbers_do_not_count_a_denoiser_and_its_text_encoder_at_once(save, write):
    path = save(factors(FLAT, FLAT.replace("_0_", "_1_"), CLIP), {"ss_base_model_version": "flux1"})
    with pytest.raises(AdapterctlError, match="both the denoiser and a text encoder"):
        write(adapterctl.resize, path, rank=2, layers="0")
    assert stems(write(adapterctl.resize, path, rank=2, layers="0,BASE")) == {FLAT, CLIP}
    assert stems(write(adapterctl.resize, path, rank=2, layers="DOUBLE00")) == {FLAT}


def test_a_header_that_names_an_unknown_model_is_not_overruled(save, write):
    path = save(
        factors("lora_unet_double_blocks_0_img_mlp_fc1", rows=64), {"modelspec.architecture": "nova-7/lora"}
    )
    assert not adapterctl.inspect(path).families
    with pytest.raises(AdapterctlError, match="nova-7"):
        write(adapterctl.remap_keys, path, to="comfy")
    assert write(adapterctl.remap_keys, path, to="comfy", family="hunyuan-video")
    assert write(adapterctl.merge, path, base=save(denoisers.single_file("hunyuan-video")))
    assert stems(write(adapterctl.resize, path, rank=1)) == stems(read_tensors(path))


_SIZES = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_refiner_layers": 1}
TENCENT = {
    "hunyuan-image-2.1": (
        diffusers.HunyuanImageTransformer2DModel,
        {"num_single_layers": 1, "rope_axes_dim": (4, 4)},
    ),
    "hunyuan-video-1.5": (diffusers.HunyuanVideo15Transformer3DModel, {"rope_axes_dim": (2, 2, 4)}),
    "framepack": (diffusers.HunyuanVideoFramepackTransformer3DModel, {"num_single_layers": 1}),
}


@pytest.mark.parametrize(
    ("model", "key", "in_comfy"),
    [
        ("hunyuan-image-2.1", "double_blocks_0_img_mlp_fc1", "double_blocks.0.img_mlp.0"),
        ("hunyuan-video-1.5", "double_blocks_0_img_mlp_fc1", "double_blocks.0.img_mlp.fc1"),
        ("framepack", "transformer_blocks_0_ff_net_0_proj", "double_blocks.0.img_mlp.fc1"),
    ],
)
def test_tencents_newer_families(save, write, tmp_path, model, key, in_comfy):
    tensors = factors(f"lora_unet_{key}", rows=64)
    path = save(tensors, {"modelspec.architecture": f"{model}/lora"})
    assert not adapterctl.check(path, for_="comfy").ok
    assert stems(write(adapterctl.remap_keys, path, to="comfy")) == {f"diffusion_model.{in_comfy}"}
    build, sizes = TENCENT[model]
    base = build(**_SIZES, **sizes, text_embed_dim=12)
    base.save_pretrained(tmp_path / "base")
    adapterctl.merge(path, base=tmp_path / "base", output=tmp_path / "merged")
    expected = base.state_dict()
    expected["transformer_blocks.0.ff.net.0.proj.weight"] += product(tensors, f"lora_unet_{key}")
    assert_close(build.from_pretrained(tmp_path / "merged").state_dict(), expected)


def test_kohya_follows_the_names_of_the_trainers_model(save, write, tmp_path):
    path, _ = save_lora("z-image", "sd-scripts", tmp_path, only_blocks=True)
    state = denoisers.pipeline("z-image").transformer.state_dict()
    own = {f"lora_unet_{key.removesuffix('.weight').replace('.', '_')}" for key in state}
    assert stems(write(adapterctl.remap_keys, path, to="kohya", base=save(state))) <= own


@pytest.mark.parametrize("name", ["z-image", "lumina2"])
@pytest.mark.parametrize("spelling", ["sd-scripts", "diffusers"])
def test_two_single_files_give_a_lora_for_comfyui(save, write, tmp_path, name, spelling):
    base = save(denoisers.single_file(name))
    tuned = write(adapterctl.merge, save_lora(name, spelling, tmp_path, only_blocks=True)[0], base=base)
    lora = save(write(adapterctl.extract, save(tuned), base=base, rank=6))
    assert adapterctl.check(lora, for_="comfy", base=base).ok
    assert_close(write(adapterctl.merge, lora, base=base), tuned)


@pytest.mark.parametrize("alpha", [2.0, 1.0])
def test_the_dora_of_ai_toolkit(save, write, flux, alpha):
    tensors = factors(FLAT, alpha=alpha) | {f"{FLAT}.magnitude": torch.rand(16) + 1}
    weight, update = denoisers.single_file("flux")[f"{PROJ}.weight"], product(tensors, FLAT)
    whole = weight + update * 2 / alpha  # Its norm leaves the scale out.
    expected = weight + update + (tensors[f"{FLAT}.magnitude"] / whole.norm(dim=1) - 1)[:, None] * whole
    path = save(tensors)
    assert_close(write(adapterctl.merge, path, base=flux)[f"{PROJ}.weight"], expected)
    assert not adapterctl.check(path, for_="comfy").ok
    dotted = save({key.replace(FLAT, f"diffusion_model.{PROJ}"): one for key, one in tensors.items()})
    for file in (path, dotted):
        with pytest.raises(AdapterctlError, match=r"ComfyUI rescales|no way to store"):
            write(adapterctl.remap_keys, file, to="comfy")


def test_a_scalar_multiplies_the_update(save, write):
    tensors = factors(FLAT, alpha=1.0) | {f"{FLAT}.scalar": torch.tensor(0.3)}
    path = save(tensors, {"ss_base_model_version": "flux1"})
    assert not adapterctl.check(path, for_="comfy").ok
    for written in (write(adapterctl.remap_keys, path, to="kohya"), write(adapterctl.resize, path, rank=2)):
        assert f"{FLAT}.scalar" not in written
        assert_close(product(written, FLAT), 0.3 * product(tensors, FLAT))


def test_a_bundled_embedding_is_carried(save, write, flux):
    key, header = "bundle_emb.ink.clip_l", {"ss_base_model_version": "flux1"}
    plain, path, other = (
        save(factors(FLAT) | extra, header)
        for extra in ({}, {key: torch.randn(2, 8)}, {key: torch.randn(2, 8)})
    )
    for written in (
        write(adapterctl.remap_keys, path, to="comfy"),
        write(adapterctl.resize, path, rank=1),
        write(adapterctl.combine, [plain, path]),
    ):
        assert written[key].equal(read_tensors(path)[key])
    with pytest.raises(AdapterctlError, match="the same tensor"):
        write(adapterctl.combine, [path, other])
    with pytest.raises(AdapterctlError, match="no room for them"):
        write(adapterctl.remap_keys, path, to="diffusers")
    with pytest.raises(AdapterctlError, match="no room for them"):
        write(adapterctl.merge, path, base=flux)
    assert write(adapterctl.merge, path, base=flux, exclude="bundle_emb.*")


@pytest.mark.parametrize(("module", "alpha"), [(PROJ, 0.0), ("double_blocks.0.img_attn.qkv", 0.01)])
def test_oft_rotates_blocks_of_rows(save, write, flux, module, alpha):
    weight = denoisers.single_file("flux")[f"{module}.weight"]
    size, stem = len(weight) // 4, f"oft_unet_{module.replace('.', '_')}"
    blocks, one = torch.randn(4, size, size), torch.eye(size)
    skew = blocks - blocks.mT
    skew *= alpha * len(weight) / skew.norm() if alpha else 1
    rotated = (((one + skew) @ (one - skew).inverse()).mT @ weight.view(4, size, -1)).flatten(0, 1)
    path = save({f"{stem}.oft_blocks": blocks, f"{stem}.alpha": torch.tensor(alpha)})
    assert_close(write(adapterctl.merge, (path, 0.5), base=flux)[f"{module}.weight"], (weight + rotated) / 2)
    converted = save(write(adapterctl.remap_keys, path, to="comfy", base=flux))
    assert_close(write(adapterctl.merge, converted, base=flux)[f"{module}.weight"], rotated)
    general = save({key.replace("oft_unet", "lora_unet"): one for key, one in read_tensors(path).items()})
    assert adapterctl.check(general, for_="comfy").ok == (not alpha)
    assert adapterctl.check(converted, for_="comfy").ok


@pytest.mark.parametrize(
    ("kind", "shapes"),
    [
        ("BOFT", {"oft_blocks": (2, 4, 4, 4)}),
        ("T-LoRA", {"q_layer.weight": (2, 16), "p_layer.weight": (16, 2), "lambda_layer": (1, 2)}),
    ],
)
def test_a_kind_that_is_not_read_is_named(save, write, kind, shapes):
    path = save({f"{FLAT}.{ending}": torch.randn(shape) for ending, shape in shapes.items()})
    with pytest.raises(AdapterctlError, match=kind):
        write(adapterctl.remap_keys, path, to="comfy")


def test_the_text_projection_of_open_clip_is_stored_transposed(save, write):
    root, stem = "conditioner.embedders.1.model.", "lora_te2_text_projection"
    weights = {f"{root}text_projection": torch.randn(24, 24), f"{root}ln_final.weight": torch.randn(24)}
    tensors, clip = factors(stem, rows=24, columns=24), diffusion.pipeline("sdxl").text_encoder_2
    merged = write(adapterctl.merge, save(tensors), base=save(weights))
    before, after = (convert_open_clip_checkpoint(clip, dict(one), root) for one in (weights, merged))
    assert_close(after["text_projection.weight"], before["text_projection.weight"] + product(tensors, stem))


def test_check_counts_the_parts_of_fused_weights_and_repairs_into_a_file(flux, tmp_path):
    path, _ = save_lora("flux", "diffsynth", tmp_path)
    report = adapterctl.check(path, base=flux, for_="comfy")
    assert report.checked[0].bound == report.checked[0].modules
    (command,) = (finding.command for finding in report.findings if finding.command)
    assert shlex.split(command)[-1].endswith(".safetensors")


def test_the_shapes_say_where_a_narrow_key_lies_in_a_fused_weight(save, write):
    name, stem = "layers.0.attention.qkv.weight", "transformer.layers.0.attn.to_k"
    weights, tensors = (
        denoisers.single_file("lumina2") | {name: torch.randn(48, 24)},
        factors(stem, rows=12, columns=24),
    )
    merged = write(adapterctl.merge, save(tensors), base=save(weights))[name]
    weights[name][24:36] += product(tensors, stem)
    assert_close(merged, weights[name])


@pytest.mark.parametrize("rows", [72, 40])
def test_the_lora_settles_the_family_of_a_file_whose_names_do_not(save, write, rows):
    name, stem = "layers.0.attention.qkv.weight", "lora_unet_layers_0_attention_qkv"
    weight, tensors = torch.randn(rows, 24), factors(stem, rows=rows, columns=24)
    merged = write(adapterctl.merge, save(tensors), base=save({name: weight}))
    assert_close(merged[name], weight + product(tensors, stem))
