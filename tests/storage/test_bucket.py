"""Inputs and outputs in a real S3 server. The oracle is the same command on local folders."""

import collections
import json
import sys
import time
import uuid

import pytest
import torch
import transformers

import adapterctl
from adapterctl.storage import bucket as bucket_module
from adapterctl.storage import obstore, registry
from adapterctl.storage.bucket import BucketOutput
from tests.support import buckets
from tests.support.files import (
    Q,
    factors,
    modules_imported_by,
    random,
    read_tensors,
    snapshot,
    write_adapter,
    write_base,
)

IN = "s3://models/in"
LARGE = "model.layers.0.large"
SHARDS = {"max_shard_size": "1KB"}


@pytest.fixture(autouse=True)
def accounted_writers():
    """The suite's own accounting looks at local folders."""


@pytest.fixture(scope="module")
def local(s3, tmp_path_factory):
    """`large` takes three parts, and its updated weight several tiles."""
    folder = tmp_path_factory.mktemp("inputs")
    (write_base(folder / "base") / "merges.txt").touch()
    write_adapter(folder / "adapter")
    write_base(folder / "large", {f"{LARGE}.weight": random(3000, 1000), "model.rest": random(1500, 1001)})
    write_adapter(folder / "wide", factors() | factors(LARGE, 3000, 1000), target_modules=["q_proj", "large"])
    s3.put_folder("in", folder)
    for name, adapter, base, options in (("small", "adapter", "base", SHARDS), ("big", "wide", "large", {})):
        adapterctl.merge(folder / adapter, base=folder / base, output=folder / name, **options)
    return folder


@pytest.fixture
def out(local, proxy, monkeypatch, tmp_path):
    """A new key. Retries do not pause."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    return f"out-{uuid.uuid4().hex}"


def merge_small(key, adapter=f"{IN}/adapter", base=f"{IN}/base", **options):
    return adapterctl.merge(adapter, base=base, output=f"s3://models/{key}", **(SHARDS | options))


def merge_big(key):
    return adapterctl.merge(f"{IN}/wide", base=f"{IN}/large", output=f"s3://models/{key}")


def is_ours(key):
    return key.endswith(".adapterctl-part")


def list_visible(s3, key):
    names = [name for name in s3.list_keys(f"{key}/") if not is_ours(name)]
    return {name.removeprefix(f"{key}/"): s3.get(name) for name in names}


def catch(function, *arguments, **options):
    with pytest.raises(adapterctl.AdapterctlError) as caught:
        function(*arguments, **options)
    return caught.value


def test_a_merge_between_buckets_equals_a_local_one(s3, proxy, local, out, tmp_path):
    merge_big(out)
    assert s3.snapshot(out) == snapshot(local / "big")
    assert proxy.list_keys("part").count(f"{out}/model.safetensors") == 3
    reads = [size for key, size in proxy.sent if key == "in/large/model.safetensors"]
    assert max(reads) == 3000 * 1000 * 4, "all tiles of a tensor come in one reply"
    assert sum(reads) < 1.02 * (local / "large/model.safetensors").stat().st_size
    assert not s3.list_uploads(out) and not list(tmp_path.iterdir())


def test_parts_that_do_not_fit_in_memory_wait_on_disk(s3, local, out, monkeypatch):
    monkeypatch.setattr(bucket_module, "_MOST_BYTES_IN_MEMORY", bucket_module.PART_BYTES)
    merge_big(out)
    assert s3.snapshot(out) == snapshot(local / "big")


def test_a_file_of_any_size_has_few_enough_parts():
    for size in (0, 1, bucket_module.PART_BYTES, 10_000 * bucket_module.PART_BYTES + 1, 10**12):
        sizes = [
            upload.measure_part(index) for upload, index in bucket_module.Upload("key", "id", size).parts
        ]
        assert sum(sizes) == size and 1 <= len(sizes) <= 10_000


def test_shards_arrive_before_the_index_and_the_config(s3, proxy, local, out):
    merge_small(f"{out}/with space/", adapter=f"{IN}/adapter:1")
    assert s3.snapshot(f"{out}/with space") == snapshot(local / "small")
    *_, index, config = (key.rpartition("/")[2] for key in proxy.list_keys("complete"))
    assert (index, config) == ("model.safetensors.index.json", "config.json")


def test_one_file_is_read_and_written(s3, local, out):
    options = {"config": f"{IN}/adapter/adapter_config.json", "max_shard_size": None}
    s3.put(f"{out}.safetensors.old", b"a neighbour")
    merge_small(f"{out}.safetensors", f"{IN}/adapter/adapter_model.safetensors", **options)
    assert catch(merge_small, f"{out}.safetensors", **options).code == "output-exists"
    merge_small(f"{out}.safetensors", force=True, **options)
    adapterctl.merge(
        local / "adapter",
        base=local / "base",
        output="lone.safetensors",
        config=local / "adapter/adapter_config.json",
    )
    with open("lone.safetensors", "rb") as file:
        assert s3.get(f"{out}.safetensors") == file.read()
    assert s3.get(f"{out}.safetensors.old") == b"a neighbour"


@pytest.mark.parametrize(
    "line",
    [
        "remap-keys {0}/adapter --to mlx --allow unsupported-architecture",
        "combine {0}/adapter {0}/adapter:0.5",
        "resize {0}/wide --rank 1",
        "extract {0}/small --base {0}/base --rank 2",
        "merge {0}/adapter --base {0}/base --engine model",
    ],
)
def test_other_writers_give_the_same_weights(s3, local, out, cli, tmp_path, line):
    s3.put_folder("in/small", local / "small")
    for place, output in ((IN, f"s3://models/{out}"), (local, "local")):
        done = cli(*line.format(place).split(), "-o", output)
        assert done.status == 0, done.err
    uploaded, expected = s3.snapshot(out), snapshot(tmp_path / "local")
    assert uploaded.keys() == expected.keys()
    assert all(uploaded[name] == expected[name] for name in expected if name.endswith(".safetensors"))


def test_extract_leaves_the_moments_of_zero_shards_in_the_bucket(s3, proxy, out, tmp_path):
    tensors, run = factors(), write_adapter(tmp_path / "run")
    (run / "adapter_model.safetensors").unlink()
    model = {"module": dict.fromkeys(tensors, torch.zeros(0)), "dp_world_size": 1, "shared_params": {}}
    model["param_shapes"] = [{name: tensor.shape for name, tensor in tensors.items()}]
    optimizer = {
        "zero_stage": 3,
        "partition_count": 1,
        "optimizer_state_dict": {"exp_avg": random(2_000_000)},
    }
    optimizer["fp32_flat_groups"] = [torch.cat([tensor.flatten() for tensor in tensors.values()])]
    (run / "global_step1").mkdir()
    for kind, state in (("model", model), ("optim", {"optimizer_state_dict": optimizer})):
        torch.save(state, run / f"global_step1/zero_pp_rank_0_mp_rank_00_{kind}_states.pt")
    s3.put_folder(out, run)
    adapterctl.extract(f"s3://models/{out}/global_step1", output="adapter")
    torch.testing.assert_close(read_tensors(tmp_path / "adapter"), tensors, atol=0, rtol=0)
    assert sum(size for _, size in proxy.sent) < 200_000


def test_the_commands_that_only_read(out, cli):
    merge_small(out)
    merged = f"s3://models/{out}"
    for line in (
        f"inspect {IN}/adapter --stats",
        f"check {IN}/adapter --base {IN}/base --merged {merged}",
        f"diff {IN}/adapter {IN}/adapter/adapter_model.safetensors",
    ):
        done = cli(*line.split())
        assert done.status == 0, done.out + done.err


def test_a_trial_run_says_that_it_needs_local_models(s3, out, cli):
    merge_small(out)
    s3.put(f"{out}/tokenizer.json", b"{}")
    done = cli("check", f"{IN}/adapter", "--base", f"{IN}/base", "--merged", f"s3://models/{out}", "--run")
    assert done.status != 0 and "transformers cannot load from a bucket" in done.out + done.err


def test_a_step_is_judged_by_the_files_of_its_run(s3, local, out):
    s3.put_folder(f"{out}/checkpoint-5", local / "adapter")
    assert adapterctl.inspect(f"s3://models/{out}").to_dict()["checkpoints"]
    merge_small(f"{out}-a", f"s3://models/{out}", checkpoint="last")
    s3.put(f"{out}/non_lora_trainables.bin", b"")
    assert catch(merge_small, f"{out}-b", f"s3://models/{out}/checkpoint-5").code == "trained-tensors-lost"


@pytest.mark.parametrize("fault", [503, "drop", "cut", "mute", "slow"])
def test_passing_faults_are_overcome(s3, proxy, local, out, fault):
    """Each kind of request fails once for each object, and every read of the weights does."""
    seen = collections.Counter()

    def spoil(request):
        kind = request.action, request.key, request.range and request.range.partition("-")[2]
        seen[kind] += 1
        is_spoiled = seen[kind] == 1 and (fault != "slow" or request.action == "part")
        return fault if is_spoiled else None

    proxy.spoil = spoil
    merge_big(out)
    assert s3.snapshot(out) == snapshot(local / "big")
    assert not s3.list_uploads(out)


@pytest.mark.parametrize(("action", "fault"), [("part", 503), ("part", "drop"), ("read", "cut")])
def test_a_lasting_fault_leaves_the_old_output_and_no_upload(s3, proxy, local, out, action, fault):
    s3.put_folder(out, local / "small")

    def spoil(request):
        is_late = request.key.endswith(".safetensors") and proxy.list_keys("begin")
        if action == "read" and is_late and request.key == "in/large/model.safetensors":
            return "cut"
        return fault if is_late and request.action == action == "part" else None

    proxy.spoil = spoil
    error = catch(adapterctl.merge, f"{IN}/wide", base=f"{IN}/large", output=f"s3://models/{out}", force=True)
    assert error.code == "bucket-unreachable"
    assert s3.snapshot(out) == snapshot(local / "small") and not s3.list_uploads(out)


def test_no_moment_of_a_replacement_loads_as_another_model(s3, proxy, local, out, tmp_path):
    merge_small(out, adapter=f"{IN}/adapter:2", max_shard_size="600B")
    old, states = s3.snapshot(out), []

    def look(request):
        if find_commit_step(request, out):
            states.append(list_visible(s3, out))

    proxy.requests.clear()
    proxy.spoil = look
    merge_small(out, force=True)
    new = s3.snapshot(out)
    assert new == snapshot(local / "small") and len(states) > len(old) + len(new) - 1
    changes = [
        one.action for one in proxy.requests if one.action in ("part", "delete") and not is_ours(one.key)
    ]
    assert changes == sorted(changes, reverse=True), "every part is uploaded before anything is deleted"
    for number, state in enumerate(state for state in states if state != old):
        assert state.items() <= old.items() or state.items() <= new.items()
        (folder := tmp_path / str(number)).mkdir()
        for name, data in state.items():
            (folder / name).write_bytes(data)
        with pytest.raises((OSError, ValueError)):
            transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_force_finishes_what_a_broken_commit_left(s3, proxy, local, out):
    proxy.spoil = lambda request: 503 if request.action == "complete" and "index" in request.key else None
    assert catch(merge_small, out).code == "bucket-unreachable"
    assert "config.json" not in s3.snapshot(out) and not s3.list_uploads(out)
    proxy.spoil = lambda request: None
    merge_small(out, force=True)
    assert s3.snapshot(out) == snapshot(local / "small")


def test_of_two_runs_to_one_output_the_first_to_commit_wins(s3, proxy, local, out):
    def start_rival(request):
        if request.action == "part" and request.key.endswith(".safetensors"):
            proxy.spoil = lambda request: None
            merge_small(out)

    proxy.spoil = start_rival
    assert catch(merge_small, out, adapter=f"{IN}/adapter:2", force=True, jobs=1).code == "output-busy"
    assert s3.snapshot(out) == snapshot(local / "small") and not s3.list_uploads(out)


def find_commit_step(request, out):
    """`delete` for an old object, and `arrive` for a new one, by either library."""
    if request.key.startswith(f"{out}/") and not is_ours(request.key):
        return {"delete": "delete", "complete": "arrive", "put": "arrive"}.get(request.action)
    return None


@pytest.mark.parametrize("is_suspended", [False, True])
@pytest.mark.parametrize("step", ["delete", "arrive"])
def test_a_run_that_stalls_in_its_commit_wins_whole_or_not_at_all(
    s3, proxy, local, out, monkeypatch, step, is_suspended
):
    """A run that only waits for the server keeps its lock. One whose process is suspended loses it."""
    merge_small(out, adapter=f"{IN}/adapter:3", max_shard_size="500B")
    monkeypatch.setattr(bucket_module, "LEASE_SECONDS", 1)
    if is_suspended:
        monkeypatch.setattr(bucket_module.BucketLock, "_keep_renewing", lambda self: None)
    runs = [{}, {"adapter": f"{IN}/adapter:2", "max_shard_size": "600B"}]
    stalled, loser = (runs[1], runs[0]) if is_suspended else runs
    codes, steps = [], []

    def attempt(options):
        try:
            merge_small(out, force=True, **options)
        except adapterctl.AdapterctlError as error:
            codes.append(error.code)

    def start_rival(request):
        steps.append(find_commit_step(request, out))
        is_due = "delete" in steps and request.action == "read" if step == "look" else steps.count(step) == 2
        if is_due:
            proxy.spoil = lambda request: None
            attempt(loser)

    proxy.spoil = start_rival
    attempt(stalled)
    assert len(codes) == 1 and codes[0] in ("output-busy", "bucket-unreachable")
    assert s3.snapshot(out) == snapshot(local / "small") and not s3.list_uploads(out)


@pytest.mark.parametrize("step", ["delete", "arrive"])
def test_force_finishes_what_a_killed_commit_left(s3, proxy, local, out, monkeypatch, step):
    s3.put_folder(out, local / "adapter")
    s3.put(f"{out}/LICENSE", b"terms")
    monkeypatch.setattr(bucket_module, "LEASE_SECONDS", 0.3)

    def cut_off(request):
        steps = [find_commit_step(one, out) for one in proxy.requests]
        return 403 if steps.count(step) >= 3 else None

    proxy.spoil = cut_off
    catch(merge_small, out, force=True, max_shard_size="600B")
    left = list_visible(s3, out)
    assert left.keys() == {"LICENSE"} if step == "delete" else len(left) == 2
    assert json.loads(s3.get(f"{out}/.lock.adapterctl-part"))["holder"]
    proxy.spoil = lambda request: None
    s3.put(f"{out}/notes.txt", b"mine")
    assert catch(merge_small, out, force=True).details == ["notes.txt"]
    s3.client.delete_object(Bucket=buckets.BUCKET, Key=f"{out}/notes.txt")
    merge_small(out, force=True)
    assert s3.snapshot(out) == snapshot(local / "small") and not s3.list_uploads(out)


def test_the_lock_is_written_only_over_the_version_that_was_read(out):
    bucket = registry.open_output(f"s3://models/{out}", is_file=False).bucket
    assert bucket.fetch_small(out) == (b"", None)
    first = bucket.put_if(out, b"1", None)
    assert bucket.put_if(out, b"2", None) is None and bucket.put_if(out, b"3", first)
    assert bucket.put_if(out, b"4", first) is None and bucket.fetch_small(out)[0] == b"3"


def test_an_object_that_arrives_during_the_commit_stays(s3, out, monkeypatch):
    merge_small(out)
    commit = BucketOutput.commit

    def arrive_first(*arguments):
        s3.put(f"{out}/notes.txt", b"new")
        commit(*arguments)

    monkeypatch.setattr(BucketOutput, "commit", arrive_first)
    merge_small(out, force=True)
    assert s3.get(f"{out}/notes.txt") == b"new"


@pytest.mark.parametrize("name", ["/x", "../x", "._x", "__MACOSX/x", "a\\..\\b"])
def test_a_key_that_inputs_hide_counts_as_existing(s3, proxy, out, name):
    """This server would tidy such a key, so only its listings show one."""
    s3.put(f"{out}/odd", b"the only copy")
    proxy.edit = lambda data: data.replace(f"{out}/odd<".encode(), f"{out}/{name}<".encode())
    assert catch(merge_small, out).code == "output-exists"
    assert catch(merge_small, out, force=True).code == "output-protected"
    assert all(map(is_ours, proxy.list_keys("delete")))


def test_credentials_that_only_add_objects_fill_an_empty_place(s3, proxy, local, out):
    proxy.spoil = lambda one: 403 if one.action in ("delete", "read") and out in one.key else None
    merge_small(out)
    assert s3.snapshot(out) == snapshot(local / "small")
    assert proxy.list_keys("begin").count(f"{out}/.adapterctl-probe") == 1


def test_a_server_without_conditional_writes_is_written_to(s3, proxy, local, out):
    proxy.spoil = lambda one: 501 if one.action == "put" and len(proxy.list_keys("put")) % 2 else None
    merge_small(out)
    assert s3.snapshot(out) == snapshot(local / "small")


def test_what_flags_and_configs_name_in_a_bucket_is_an_input(s3, local, out, tmp_path):
    s3.put_folder(out, local / "adapter")
    config = f"s3://models/{out}/adapter_config.json"
    assert catch(merge_small, out, config=config, force=True).code == "output-is-input"
    named = write_adapter(tmp_path / "named", base_model_name_or_path=f"s3://models/{out}")
    assert catch(merge_small, out, named, force=True).code == "output-is-input"


def test_only_abandoned_uploads_to_the_same_keys_are_cleared(s3, out):
    for name in ("config.json", "config.json.theirs"):
        s3.client.create_multipart_upload(Bucket=buckets.BUCKET, Key=f"{out}/{name}")
    merge_small(out)
    assert s3.list_uploads(out) == [f"{out}/config.json.theirs"]


@pytest.mark.parametrize("moment", ["begin", "head"])
def test_an_input_that_changes_is_an_error(s3, proxy, local, out, tmp_path, moment):
    s3.put_folder(f"{out}-base", local / "base")
    other = write_base(tmp_path / "other", {f"{Q}.weight": random(8, 8, dtype=torch.bfloat16)})

    def change(request):
        if request.action == moment:
            s3.put(f"{out}-base/model.safetensors", (other / "model.safetensors").read_bytes())

    proxy.spoil = change
    assert catch(merge_small, out, base=f"s3://models/{out}-base").code == "input-changed"
    assert not s3.snapshot(out) and not s3.list_uploads(out)


def test_the_guards_on_an_output_hold(s3, proxy, local, out):
    s3.put_folder(out, local / "small")
    s3.put(f"{out}/notes/thesis.txt", b"the only copy")
    assert catch(merge_small, out).code == "output-exists"
    assert catch(merge_small, out, force=True).code == "output-protected"
    for key in ("in/base", "in/base/", "in", ""):
        assert catch(merge_small, key, force=True).code == "output-is-input"
    assert all("probe" in key for key in proxy.list_keys("delete") + proxy.list_keys("begin"))
    proxy.requests.clear()
    merge_small(f"{out}-dry", dry_run=True)
    assert {request.action for request in proxy.requests} <= {"list", "read", "head"}


@pytest.mark.parametrize(
    ("action", "permission"),
    [
        ("begin", "PutObject"),
        ("list parts", "ListMultipartUploadParts"),
        ("list uploads", "ListBucketMultipartUploads"),
        ("abort", "AbortMultipartUpload"),
        ("delete", "DeleteObject"),
    ],
)
def test_a_missing_permission_is_named_before_any_upload(s3, proxy, local, out, action, permission):
    s3.put_folder(out, local / "small")
    proxy.spoil = lambda request: 403 if request.action == action else None
    error = catch(merge_small, out, force=True)
    assert error.code == "bucket-denied" and f"s3:{permission}." in error.hint
    assert not proxy.list_keys("part")


@pytest.mark.parametrize(
    ("settings", "output", "code", "text"),
    [
        ({"AWS_ACCESS_KEY_ID": buckets.READING_KEY}, "s3://models/x", "bucket-denied", "s3:PutObject"),
        ({"AWS_SECRET_ACCESS_KEY": "made-up-wrong"}, "s3://models/x", "bucket-denied", "were refused"),
        ({"AWS_SECRET_ACCESS_KEY": ""}, "s3://models/x", "bucket-denied", "AWS_SECRET_ACCESS_KEY"),
        ({}, "s3://absent/x", "not-found", "the bucket absent does not exist"),
        ({}, "s3://made-up-key:made-up-secret@models/x", "usage", "no credentials"),
        ({}, "s3://models/x?X-Amz-Signature=made-up", "usage", "no credentials"),
        ({}, "s3://models/x/../in/base", "usage", "s3://BUCKET/PATH"),
        ({}, "gs://made-up-key@models/x", "usage", "gs://BUCKET/PATH, with no credentials"),
        ({}, "ftp://made-up-key@models/x", "cannot-write", "start with ftp://"),
    ],
)
def test_refusals_quote_no_credential(out, cli, monkeypatch, tmp_path, settings, output, code, text):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    done = cli("merge", f"{IN}/adapter", "--base", f"{IN}/base", "-o", output, "--json")
    assert done.json["error"]["code"] == code and text in json.dumps(done.json)
    assert "made-up" not in done.out + done.err and not list(tmp_path.iterdir())


def test_a_denied_output_is_named_before_any_weight_is_read(proxy, out):
    proxy.spoil = lambda request: 403 if request.action == "begin" else None
    assert catch(merge_big, out).code == "bucket-denied"
    assert sum(size for key, size in proxy.sent if key == "in/large/model.safetensors") < 100_000


def test_a_report_and_an_output_hold_no_credential(s3, out):
    report = merge_small(out)
    assert b"made-up" not in b"".join([json.dumps(report.to_dict()).encode(), *s3.snapshot(out).values()])


def test_what_is_not_there_is_named(out, monkeypatch):
    assert f"{IN}/adapt does not exist" in str(catch(adapterctl.inspect, f"{IN}/adapt"))
    assert "start with ftp://" in str(catch(adapterctl.inspect, "ftp://models/adapter"))
    monkeypatch.setitem(sys.modules, "botocore", None)
    monkeypatch.setitem(sys.modules, "obstore", None)
    for scheme in ("s3", "gs", "az"):
        assert catch(adapterctl.inspect, f"{scheme}://models/in/adapter").code == "missing-extra"


def test_a_local_command_does_not_import_the_library(local, tmp_path):
    imported = modules_imported_by(
        "merge", local / "adapter", "--base", local / "base", "-o", tmp_path / "out"
    )
    assert "botocore" not in imported and "obstore" not in imported


class TestThroughObstore:
    """The path of gs:// and az://. obstore treats all services alike, and can also reach this server."""

    @pytest.fixture(autouse=True)
    def obstore_for_s3(self, proxy, monkeypatch):
        monkeypatch.setitem(registry._BY_SCHEME, "s3", registry._BY_SCHEME["gs"])
        monkeypatch.setenv("AWS_DISABLE_BULK_DELETE", "true")
        monkeypatch.setattr("adapterctl.storage.obstore.ATTEMPTS", 2)

    @pytest.mark.parametrize("fault", [None, 503, "cut"])
    def test_a_merge_equals_a_local_one(self, s3, proxy, local, out, fault):
        seen = collections.Counter()

        def spoil(request):
            kind = request.action, request.key, request.range and request.range.partition("-")[2]
            seen[kind] += 1
            is_weights = request.action == "part" or (request.action == "read" and "large" in request.key)
            return fault if seen[kind] == 1 and is_weights else None

        proxy.spoil = spoil
        merge_big(out)
        assert s3.snapshot(out) == snapshot(local / "big") and not s3.list_uploads(out)

    def test_parts_wait_for_those_before_them(self, s3, out):
        data = random(5_000_000).numpy().tobytes()
        stage = registry.open_output(f"s3://models/{out}", is_file=False)
        stage.claim()
        stage.create_files({"sub/data": len(data)})
        for start in reversed(range(0, len(data), 3_000_000)):
            stage.open_writer().write("sub/data", start, data[start : start + 3_000_000])
        stage.commit([])
        stage.close()
        assert s3.snapshot(out) == {"sub/data": data}

    test_one_file_is_read_and_written = staticmethod(test_one_file_is_read_and_written)
    test_the_commands_that_only_read = staticmethod(test_the_commands_that_only_read)

    @pytest.mark.parametrize(("step", "is_suspended"), [("delete", False), ("look", True), ("arrive", True)])
    def test_a_run_that_stalls(self, s3, proxy, local, out, monkeypatch, step, is_suspended):
        """obstore cannot delete by version, so a suspended run is stopped only by its `look` at the lock."""
        test_a_run_that_stalls_in_its_commit_wins_whole_or_not_at_all(
            s3, proxy, local, out, monkeypatch, step, is_suspended
        )

    test_a_killed_commit = staticmethod(test_force_finishes_what_a_killed_commit_left)
    test_the_lock = staticmethod(test_the_lock_is_written_only_over_the_version_that_was_read)

    @pytest.mark.parametrize("ends", [True, False])
    def test_a_pending_copy_is_waited_for_and_its_source_kept(self, s3, proxy, local, out, monkeypatch, ends):
        """As on Azure, a pending copy's target is empty, and is filled only if the source is there."""
        merge_small(out, adapter=f"{IN}/adapter:2")
        monkeypatch.setattr(obstore, "COPY_SECONDS", 60 if ends else 0.1)
        copied, looks = {}, collections.Counter()

        def keep_pending(request):
            if request.action == "head" and request.key.startswith(out) and not is_ours(request.key):
                data = copied.setdefault(request.key, s3.get(request.key))
                looks[request.key] += 1
                is_done = ends and looks[request.key] == 3 and data in list_staged()
                s3.put(request.key, data if is_done else b"")

        def list_staged():
            return [s3.get(key) for key in s3.list_keys(f"{out}/") if is_ours(key) and ".lock" not in key]

        proxy.spoil = keep_pending
        expected = snapshot(local / "small")
        if not ends:
            error = catch(merge_small, out, force=True)
            kept = dict(line.replace("s3://models/", "").split(" as ") for line in error.details)
            assert {name.removeprefix(f"{out}/"): s3.get(key) for name, key in kept.items()} == expected
            proxy.spoil = lambda request: None
        merge_small(out, force=True)
        assert s3.snapshot(out) == expected and copied

    def test_no_moment_of_a_replacement_mixes_old_and_new(self, s3, proxy, local, out):
        merge_small(out, adapter=f"{IN}/adapter:2", max_shard_size="600B")
        old, states = s3.snapshot(out), []
        proxy.spoil = lambda request: states.append(s3.snapshot(out)) if request.action == "delete" else None
        merge_small(out, force=True, jobs=1)
        new = s3.snapshot(out)
        assert new == snapshot(local / "small") and len(states) > len(old) + len(new)
        for state in states:
            named = {name: data for name, data in state.items() if not name.endswith(".adapterctl-part")}
            assert named.items() <= old.items() or named.items() <= new.items()
            assert named in (old, new) or "config.json" not in named
            assert named == old or set(new.values()) <= set(state.values()), "all new bytes come first"

    @pytest.mark.parametrize("action", ["part", "read"])
    def test_a_lasting_fault_leaves_the_old_output(self, s3, proxy, local, out, action, monkeypatch):
        monkeypatch.setattr("adapterctl.storage.obstore.OUTAGE_SECONDS", 1)
        s3.put_folder(out, local / "small")
        proxy.spoil = lambda request: (
            503
            if request.action == action
            and proxy.list_keys("put")
            and (action == "part" or "large" in request.key)
            else None
        )
        error = catch(
            adapterctl.merge, f"{IN}/wide", base=f"{IN}/large", output=f"s3://models/{out}", force=True
        )
        assert error.code == "bucket-unreachable" and s3.snapshot(out) == snapshot(local / "small")

    def test_what_a_killed_run_left_is_cleared(self, s3, local, out):
        s3.put(f"{out}/.{uuid.uuid4().hex}.adapterctl-part", b"abandoned")
        merge_small(out)
        assert s3.snapshot(out) == snapshot(local / "small")

    def test_an_input_that_changes_is_an_error(self, s3, proxy, local, out):
        s3.put_folder(f"{out}-base", local / "base")
        key = f"{out}-base/model.safetensors"
        other = s3.get(key)[:-1] + b"?"
        proxy.spoil = lambda request: s3.put(key, other) if request.action == "put" else None
        assert catch(merge_small, out, base=f"s3://models/{out}-base").code == "input-changed"
        assert not s3.snapshot(out)

    def test_refusals_come_early_and_quote_no_credential(self, proxy, out, monkeypatch):
        assert catch(merge_small, "in/base", force=True).code == "output-is-input"
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", buckets.READING_KEY)
        error = catch(merge_small, out)
        assert error.code == "bucket-denied" and "made-up" not in f"{error} {error.hint}"
        assert len(proxy.list_keys("put")) == 1
