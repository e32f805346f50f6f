"""Real DeepSpeed, Trainer and FSDP runs. Each case's name lists its settings; see `sharded_training`."""

import pickle
import runpy
import shutil

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import adapterctl
from adapterctl.containers.sources import open_checkpoint
from tests.support.docs import run_examples, run_guide
from tests.support.files import P, modules_imported_by, read_json, read_tensors, snapshot
from tests.support.launching import launch
from tests.support.models import assert_same_logits, load, lora, trained

CASES = {
    2: (
        *("zero3-bf16-extras", "zero3-lean-twice", "zero2-groups", "zero1-bf16-lean-aligned", "zero0"),
        *("fsdp-columns", "trainer"),
    ),
    3: (
        *("zero3-bf16-lean-tied", "zero3-groups-extras-tied", "zero2-bf16-aligned-groups-extras"),
        *("zero2-robin-lean-tied-extras", "zero1-tied", "zero1-bf16-accumulate"),
        *("fsdp-extras", "fsdp-accelerate-extras", "fsdp-adapter", "fsdp-safetensors"),
        *("zero2-universal-groups", "zero3-universal-bf16"),
    ),
}
ALL = [case for cases in CASES.values() for case in cases]
NORM = f"{P}model.norm.weight"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for ranks, cases in CASES.items():
        done = launch("deepspeed", ranks, "tests.support.sharded_training", folder, *cases, folder=folder)
        assert done.status == 0, done.err
    return folder


def copy_of(runs, case, tmp_path):
    return shutil.copytree(runs / case / "run", tmp_path / "run")


def live_model(runs, case):
    config = peft.LoraConfig.from_pretrained(runs / case / "run")
    model = peft.get_peft_model(load(runs / case / "base"), config)
    model.load_state_dict(load_file(runs / case / "live.safetensors"))
    return model.eval()


@pytest.mark.parametrize("case", ALL)
def test_each_tensor_equals_the_live_models(runs, case, tmp_path):
    before = snapshot(runs / case / "run")
    dtype = "bfloat16" if "bf16" in case else None
    report = adapterctl.extract(runs / case / "run", output=tmp_path / "out", dtype=dtype)
    expected = load_file(runs / case / "peft.safetensors")
    if "extras" in case:  # peft's own save drops a trained tensor that it does not know of.
        expected[NORM] = load_file(runs / case / "live.safetensors")[NORM]
    torch.testing.assert_close(read_tensors(tmp_path / "out"), expected, rtol=0, atol=0)
    assert (report.mode, report.left_out, report.warnings) == ("shards", {}, [])
    assert snapshot(runs / case / "run") == before
    if "bf16" not in case:
        loaded = peft.PeftModel.from_pretrained(load(runs / case / "base"), tmp_path / "out")
        assert_same_logits(loaded, live_model(runs, case))


@pytest.mark.parametrize("case", ["zero3-bf16-extras", "zero2-bf16-aligned-groups-extras"])
def test_master_weights_equal_deepspeeds_own_conversion(runs, case):
    run = runs / case / "run"
    converted = runpy.run_path(run / "zero_to_fp32.py")["get_fp32_state_dict_from_zero_checkpoint"](str(run))
    checkpoint = open_checkpoint(run)
    assert checkpoint.trainable and checkpoint.tensors.keys() == converted.keys()
    for name in checkpoint.trainable:
        assert checkpoint.tensors[name].read() == converted[name].detach().numpy().tobytes()


@pytest.mark.parametrize(
    "case", ["zero3-groups-extras-tied", "zero3-lean-twice", "zero1-tied", "fsdp-extras", "fsdp-adapter"]
)
def test_merge_takes_the_shards_directly(runs, case, tmp_path):
    run = runs / case / "run"
    source = run / "global_step2" if "lean" in case else run
    adapterctl.merge(source, base=runs / case / "base", output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), live_model(runs, case))


def test_shards_with_frozen_weights_are_their_own_base(runs, tmp_path):
    run = copy_of(runs, "zero3-groups-extras-tied", tmp_path)
    shutil.copy(runs / "zero3-groups-extras-tied/base/config.json", run)
    adapterctl.merge(run, output=tmp_path / "merged")
    assert_same_logits(load(tmp_path / "merged"), live_model(runs, "zero3-groups-extras-tied"))


@pytest.mark.parametrize("case", ["zero1-tied", "fsdp-columns", "zero3-bf16-extras"])
def test_base_out_gives_the_frozen_weights_back(runs, case, tmp_path):
    base = runs / case / "base"
    adapterctl.extract(runs / case / "run", output=tmp_path / "out", base_out=tmp_path / "base", base=base)
    written, original = read_tensors(tmp_path / "base"), read_tensors(base)
    trained_in_place = [
        name for name in original if "extras" in case and name.endswith(("bias", ".norm.weight"))
    ]
    live = {n.replace("base_layer.", ""): t for n, t in load_file(runs / case / "live.safetensors").items()}
    torch.testing.assert_close(written, original | {n: live[P + n] for n in trained_in_place}, rtol=0, atol=0)
    load(tmp_path / "base")


def test_base_out_needs_the_frozen_weights(runs, tmp_path, cli):
    done = cli(
        "extract", runs / "zero3-lean-twice/run", "-o", tmp_path / "out", "--base-out", tmp_path / "base"
    )
    assert done.status == 1 and "frozen weights were not saved" in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("case", "lost"),
    [("zero3-universal-bf16", "*/zero/*up_proj.lora_A*/fp32.pt"), ("fsdp-safetensors", "shard-00002-*")],
)
def test_a_lost_piece_is_noticed(runs, case, lost, tmp_path):
    run = copy_of(runs, case, tmp_path)
    for path in run.glob(lost):
        path.unlink()
    with pytest.raises(adapterctl.AdapterctlError) as caught:
        adapterctl.extract(run, output=tmp_path / "out")
    assert caught.value.code == "missing-shard"


def test_an_empty_adapter_file_leads_to_a_command_that_works(runs, tmp_path, cli):
    run = copy_of(runs, "zero3-lean-twice", tmp_path)
    done = cli("merge", run, "--base", runs / "zero3-lean-twice/base", "-o", tmp_path / "merged")
    assert done.status == 1 and "28 of 28 tensors are empty" in done.err
    program, *arguments = done.err.splitlines()[-1].split()
    assert (program, arguments[0]) == ("adapterctl", "extract")
    assert cli(*arguments).status == 0
    assert len(read_tensors(tmp_path / "run-adapter")) == 28


def test_a_sound_adapter_file_wins_but_for_extract(runs, cli):
    run = runs / "trainer/run"
    assert cli("inspect", run, "--json").json["format"] == "safetensors"
    for path, kind in ((run / "global_step1", "zero"), (runs / "fsdp-accelerate-extras/run", "dcp")):
        found = cli("inspect", path, "--json").json
        assert (found["format"], found["alpha_source"].endswith("adapter_config.json")) == (kind, True)


def test_steps_are_picked_by_latest_tag_or_path(runs, tmp_path, cli):
    run = copy_of(runs, "zero3-lean-twice", tmp_path)

    def extracted(*arguments):
        assert cli("extract", *arguments, "-o", tmp_path / "out", "-f").status == 0
        return snapshot(tmp_path / "out")

    first, last = extracted(run, "--tag", "global_step1"), extracted(run)
    assert first != last
    assert extracted(run / "global_step1") == first
    assert extracted(run / "global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt") == first
    (run / "latest").write_bytes("global_step1\r\n".encode("utf-16"))
    assert extracted(run) == first
    (run / "latest").write_text("../elsewhere")
    assert "which `latest` names" in cli("extract", run, "-o", tmp_path / "x").err
    (run / "latest").unlink()
    assert "Pick one with --tag" in cli("extract", run, "-o", tmp_path / "x").err
    assert "global_step2" in cli("extract", run, "--tag", "global_step9", "-o", tmp_path / "x").err


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("zero3-bf16-lean-tied", "global_step2/bf16_zero_pp_rank_2_mp_rank_00_optim_states.pt"),
        ("zero3-bf16-lean-tied", "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("zero3-bf16-lean-tied", "global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("zero1-tied", "global_step2/zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("zero1-tied", "global_step2/mp_rank_00_model_states.pt"),
        ("fsdp-extras", "__2_0.distcp"),
        ("fsdp-extras", ".metadata"),
    ],
)
def test_a_missing_file_is_named(runs, case, name, tmp_path, cli):
    run = copy_of(runs, case, tmp_path)
    (run / name).unlink()
    error = cli("extract", run, "-o", tmp_path / "out", "--json").json["error"]
    assert error["code"] == "missing-shard" and name.rpartition("/")[2] in error["message"]
    assert not (tmp_path / "out").exists()


def test_files_of_another_run_are_refused(runs, tmp_path, cli):
    run, name = copy_of(runs, "zero3-lean-twice", tmp_path), "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(runs / "zero3-groups-extras-tied/run/global_step2" / name, run / "global_step2")
    error = cli("extract", run, "-o", tmp_path / "out", "--json").json["error"]
    assert error["code"] == "bad-shards" and name in error["message"]


@pytest.mark.parametrize("name", ["mp_rank_01_model_states.pt", "expp_rank_0_mp_rank_00_optim_states.pt"])
def test_other_parallelism_is_refused(runs, name, tmp_path, cli):
    run = copy_of(runs, "zero2-groups", tmp_path)
    (run / "global_step2" / name).touch()
    assert cli("extract", run, "-o", tmp_path / "out", "--json").json["error"]["code"] == "unsupported-layout"


def test_frozen_weights_are_never_read(runs, tmp_path):
    run = copy_of(runs, "zero3-bf16-extras", tmp_path)
    (run / "global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt").write_bytes(b"not read")
    assert adapterctl.extract(run, output=tmp_path / "out").base_tensors == 20


def test_neither_torch_nor_deepspeed_is_imported(runs, tmp_path):
    for case in ("zero3-bf16-extras", "fsdp-extras"):
        imported = modules_imported_by("extract", runs / case / "run", "-o", tmp_path / case)
        assert imported.isdisjoint({"torch", "deepspeed", "transformers", "peft"})


def test_leaving_out_trained_biases_warns(runs, tmp_path):
    report = adapterctl.extract(runs / "fsdp-extras/run", output=tmp_path / "out", bias="none")
    assert len(report.left_out) == 6 and "6 trained tensors" in report.warnings[0]
    assert read_json(tmp_path / "out/adapter_config.json")["bias"] == "none"


def test_a_callable_in_the_shards_pickles_is_not_run(runs, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    run = copy_of(runs, "zero2-groups", tmp_path)
    file = run / "global_step2/mp_rank_00_model_states.pt"
    torch.save(torch.load(file, weights_only=False) | {"client": Trap()}, file)
    assert adapterctl.extract(run, output=tmp_path / "out").adapters[0].modules == 14
    (tmp_path / "dcp").mkdir()
    (tmp_path / "dcp/.metadata").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(adapterctl.InputError, match="is not laid out"):
        adapterctl.extract(tmp_path / "dcp", output=tmp_path / "none")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("zero3-bf16-extras", "global_step2/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("zero2-bf16-aligned-groups-extras", "global_step2/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("fsdp-adapter", "pytorch_model_fsdp_0/.metadata"),
    ],
)
def test_damaged_structure_gives_our_errors(runs, case, name, tmp_path):
    """Values are swapped inside the pickle, since a flipped byte would only fail the archive's checksum."""
    run = copy_of(runs, case, tmp_path)
    whole = (run / name).read_bytes()
    odd = st.sampled_from([None, -1, 2**62, "x", [], {}, (2**40, 2**40), [[1]], {1: 2}, torch.ones(3)])

    @given(st.randoms(use_true_random=False), odd)
    def check(random, value):
        (run / name).write_bytes(whole)
        is_index = name.endswith(".metadata")
        state = holder = pickle.loads(whole) if is_index else torch.load(run / name, weights_only=False)
        while True:
            inner = holder if isinstance(holder, (dict, list)) else vars(holder)
            key = random.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
            holder = inner[key]
            is_container = isinstance(holder, (dict, list)) or hasattr(holder, "__dataclass_fields__")
            if not is_container or not holder or random.random() < 0.3:
                break
        inner[key] = value
        (run / name).write_bytes(pickle.dumps(state)) if is_index else torch.save(state, run / name)
        try:
            report = adapterctl.extract(run, output=tmp_path / "out", force=True)
        except adapterctl.AdapterctlError as error:
            assert error.hint or error.code == "limit"
        else:
            assert report.adapters[0].modules

    check()


def test_the_manuals_examples(runs, tmp_path):
    case = runs / "zero3-lean-twice"
    shutil.copytree(case / "run", tmp_path / "run/checkpoint-500")
    shutil.copytree(case / "base", tmp_path / "llama")
    wrapped = trained(load(case / "base"), lora())
    torch.save({"state_dict": wrapped.state_dict()}, tmp_path / "last.ckpt")
    wrapped.merge_and_unload().save_pretrained(tmp_path / "tuned")
    run_guide("zero", tmp_path)
    assert run_examples("docs/extract.md", tmp_path) == 6


@pytest.mark.parametrize("case", ["zero2-robin-lean-tied-extras", "zero2-groups"])
def test_check_finds_a_trained_tensor_that_only_the_shards_hold(runs, case, tmp_path):
    run = copy_of(runs, case, tmp_path)
    shutil.copy(runs / case / "peft.safetensors", run / "adapter_model.safetensors")
    lost = [f.details for f in adapterctl.check(run).findings if f.code == "trained-tensors-lost"]
    assert lost == ([["1 of shape [14]"]] if "extras" in case else [])
