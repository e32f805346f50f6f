"""Every family, in every spelling, through every job. diffusers says what each result means."""

import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
from diffusers.loaders import lora_pipeline
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import save_file

import adapterctl
from adapterctl.architectures.diffusion.registry import get_denoiser, list_denoisers
from tests.support import denoisers
from tests.support.files import read_tensors
from tests.support.trainers import RANK, SPELLINGS, save_lora, train

MANUAL = (Path(adapterctl.__file__).parents[1] / "docs/diffusion.md").read_text()
NATIVE_ROOT = "model.diffusion_model."


class Bases:
    def __init__(self, name, folder):
        self.name, self.pipeline, self.file = name, folder / "pipeline", folder / "model.safetensors"
        pipe = denoisers.pipeline(name)
        pipe.save_pretrained(self.pipeline)
        self.state = pipe.transformer.state_dict()
        save_file(
            {NATIVE_ROOT + key: tensor for key, tensor in denoisers.single_file(name).items()}, self.file
        )

    def merge_into_folder(self, lora, **flags):
        output = lora.with_name(f"{lora.stem}-merged")
        adapterctl.merge(lora, base=self.pipeline, output=output, **flags)
        return read_tensors(output / "transformer/diffusion_pytorch_model.safetensors")

    def merge_into_file(self, lora):
        output = lora.with_name(f"{lora.stem}-merged.safetensors")
        adapterctl.merge(lora, base=self.file, output=output)
        tensors = {key.removeprefix(NATIVE_ROOT): tensor for key, tensor in read_tensors(output).items()}
        return self.state | denoisers.convert(self.name, tensors)


@pytest.fixture(scope="module", params=denoisers.FAMILIES)
def bases(request, tmp_path_factory):
    return Bases(request.param, tmp_path_factory.mktemp("bases"))


def assert_close(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in found if not torch.allclose(found[key], expected[key], atol=2e-4)] == []


def list_spellings(name):
    # DiffSynth's rows are in another order for this one, which has a test of its own.
    return [spelling for spelling in SPELLINGS if (name, spelling) != ("minimax-h3", "diffsynth")]


def test_every_loader_of_diffusers_is_covered_or_named_in_the_manual():
    covered = {tiny.loader for tiny in denoisers.FAMILIES.values()}
    covered |= {"StableDiffusion", "StableDiffusionXL", "SkyReelsV2", "PikaH3Flex", "Ideogram4", ""}
    for name, loader in vars(lora_pipeline).items():
        if name.endswith("LoraLoaderMixin") and (stem := name.removesuffix("LoraLoaderMixin")) not in covered:
            assert "_convert_" not in inspect.getsource(loader), name
            assert stem in MANUAL
    for name in SINGLE_FILE_LOADABLE_CLASSES:
        if "Transformer" in name and hasattr(getattr(diffusers, name), "load_lora_adapter"):
            assert (
                any(family.has_class(name) for family in list_denoisers())
                or name.partition("Transformer")[0] in MANUAL
            )
    others = ("sd", "cog", "framepack", "hunyuan-video-15", "hunyuan-image")
    assert {family.name for family in list_denoisers()} == {*denoisers.FAMILIES, *others}
    assert all(f"`{family.name}`" in MANUAL for family in list_denoisers())


def test_every_spelling_merges(bases, tmp_path):
    for index, spelling in enumerate(list_spellings(bases.name)):
        lora, expected = save_lora(bases.name, spelling, tmp_path)
        report = adapterctl.inspect(lora)
        assert bases.name in report.families and all(f.severity == "note" for f in report.findings), spelling
        merge = bases.merge_into_file if index % 2 else bases.merge_into_folder
        assert_close(merge(lora), expected)


def test_conversions(bases, tmp_path):
    """From the makers' names through every dialect. diffusers loads the last."""
    lora, expected = save_lora(bases.name, "sd-scripts", tmp_path)
    assert adapterctl.check(lora, base=bases.pipeline).ok
    for to in ("peft", "comfy", "diffusers", "kohya"):
        output = tmp_path / (to if to == "peft" else f"{to}.safetensors")
        if to == "comfy" and get_denoiser(bases.name).comfy_reads is None:
            with pytest.raises(adapterctl.AdapterctlError, match="not known which names ComfyUI has"):
                adapterctl.remap_keys(lora, to=to, family=bases.name, output=output)
            adapterctl.remap_keys(lora, to=to, family=bases.name, base=bases.file, output=output)
        else:
            adapterctl.remap_keys(lora, to=to, family=bases.name, output=output)
        lora = output
    assert_close(bases.merge_into_file(lora), expected)
    assert_close(denoisers.fuse_with_diffusers(bases.name, tmp_path / "diffusers.safetensors"), expected)
    written = {
        re.sub(r"^diffusion_model\.|\.(lora_\w+\.weight|alpha)$", "", k)
        for k in read_tensors(tmp_path / "comfy.safetensors")
    }
    if bases.name != "hunyuan-video":  # ComfyUI has names of its own for the embedders.
        assert {f"{module}.weight" for module in written} <= denoisers.single_file(bases.name).keys()


def test_a_conversion_to_the_names_of_a_pipeline_passes_the_check(bases, tmp_path):
    (lora, expected), output = save_lora(bases.name, "diffusers", tmp_path), tmp_path / "kohya.safetensors"
    adapterctl.remap_keys(lora, to="kohya", base=bases.pipeline, output=output)
    assert adapterctl.check(output, base=bases.pipeline).ok
    assert_close(bases.merge_into_folder(output), expected)


def test_two_spellings_combine(bases, tmp_path):
    (first, one), (second, two) = (
        save_lora(bases.name, spelling, tmp_path, seed)
        for seed, spelling in enumerate(["sd-scripts", "diffusers"])
    )
    output = tmp_path / "sum.safetensors"
    adapterctl.combine([first, (second, 0.5)], family=bases.name, output=output)
    expected = {key: one[key] + (two[key] - base) / 2 for key, base in bases.state.items()}
    assert_close(bases.merge_into_folder(output), expected)


@pytest.mark.parametrize("spelling", ["ai-toolkit", pytest.param("onetrainer", marks=pytest.mark.interop)])
def test_resizing_keeps_the_keys(bases, tmp_path, spelling):
    lora, expected = save_lora(bases.name, spelling, tmp_path)
    doubled, output = tmp_path / "doubled.safetensors", tmp_path / "resized.safetensors"
    adapterctl.combine([(lora, 0.25), (lora, 0.75)], output=doubled)
    adapterctl.resize(doubled, rank=RANK, output=output)
    before, after = read_tensors(lora), read_tensors(output)
    assert after.keys() == before.keys() and all(after[key].numel() <= before[key].numel() for key in before)
    assert_close(bases.merge_into_folder(output), expected)


@pytest.mark.interop
@pytest.mark.parametrize("only_blocks", [True, False])
def test_what_passes_the_check_for_diffusers_loads_there(bases, tmp_path, only_blocks):
    passed = []
    for spelling in list_spellings(bases.name):
        lora, expected = save_lora(bases.name, spelling, tmp_path, only_blocks=only_blocks)
        is_real_width_needed = bases.name in ("flux", "chroma") and SPELLINGS[spelling][0]
        if (
            adapterctl.check(lora, for_="diffusers", family=bases.name, headers_only=True).ok
            and not is_real_width_needed
        ):
            assert_close(denoisers.fuse_with_diffusers(bases.name, lora), expected)
            passed.append(spelling)
    assert "diffusers" in passed


def test_extracting_from_single_files(bases, tmp_path):
    """Every tensor has moved, the linear layers by a low rank."""
    base, factors = denoisers.single_file(bases.name), train(bases.name, True)[0]
    tuned = {
        key: tensor + 0.25
        for key, tensor in base.items()
        if key not in denoisers.FAMILIES[bases.name].only_native
    }
    tuned = (
        base | tuned | {f"{name}.weight": base[f"{name}.weight"] + b @ a for name, (a, b) in factors.items()}
    )
    save_file({NATIVE_ROOT + key: tensor for key, tensor in tuned.items()}, tmp_path / "tuned.safetensors")
    lora = tmp_path / "lora.safetensors"
    report = adapterctl.extract(
        tmp_path / "tuned.safetensors", base=bases.file, rank=RANK, to="comfy", output=lora
    )
    assert not report.left_out and max(report.adapters[0].ranks) <= RANK
    expected = denoisers.convert(bases.name, tuned)
    assert_close(bases.merge_into_file(lora), bases.state | expected)
    merged = bases.merge_into_folder(lora)
    assert_close({key: merged[key] for key in expected}, expected)


@pytest.mark.interop
@pytest.mark.parametrize("to", [None, "kohya", "peft"])
def test_extracting_from_pipelines(bases, tmp_path, to):
    pipe, expected = denoisers.pipeline(bases.name), train(bases.name, True)[1]
    pipe.transformer.load_state_dict(expected)
    pipe.save_pretrained(tmp_path / "tuned")
    lora = tmp_path / ("lora" if to == "peft" else "lora.safetensors")
    adapterctl.extract(tmp_path / "tuned", base=bases.pipeline, rank=RANK, to=to, output=lora)
    assert_close(
        bases.merge_into_folder(lora) if to else denoisers.fuse_with_diffusers(bases.name, lora), expected
    )
