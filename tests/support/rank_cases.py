"""One rank of a test's launch: runs each case of `cases.json`, and records what it saw in `records/`.

A case has `line`, a command line, in which `{case}` is its name. It may have:
- `apart`: each rank runs in its own folder `nodeN`, as if on a machine of its own;
- `full_disk`: the rank whose writes fail;
- `killed`: the rank that dies as it writes, while the others write slowly. This ends the launch;
- `stalls`: each rank that writes leaves a file `stalled-N` and goes on slowly, for the test to end it;
- `after`: a file to wait for first;
- `python`: keywords with which to call the command's function, in place of the command line;
- `train`: in place of all that, which model to train under ZeRO-3.
"""

import contextlib
import errno
import io
import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import adapterctl
from adapterctl.cli.main import main, run
from adapterctl.storage.bucket import PartWriter
from adapterctl.storage.local import LocalWriter

RANK = int(os.environ["RANK"])
STALLED = Path(f"stalled-{RANK}").absolute()


def train(name, kind):
    """Leaves the whole run in `name`, and in `nodeN/name` what rank N saves to a disk of its own."""
    import torch.distributed as dist

    from adapterctl.integrations.tensors import start_deepspeed
    from tests.support import multimodal, sharded_training

    start_deepspeed()
    if kind == "llava":
        model = multimodal.tuned(multimodal.tiny_multimodal("llava")).train()
        # Text alone never reaches the tower, and ZeRO-3 needs a gradient for all that it trains.
        inputs = multimodal.image_inputs("llava")
        batch = lambda step: inputs | {"labels": inputs["input_ids"]}  # noqa: E731
    else:
        (_, model), batch = sharded_training.adapted(["extras"]), sharded_training.batch
    with mock.patch.object(sharded_training, "batch", batch):
        sharded_training.train_zero(Path(name), model, ["zero3"])
    if RANK == 0:
        model.peft_config["default"].save_pretrained(name)
    dist.barrier()
    others = [f"*zero_pp_rank_{rank}_*" for rank in range(dist.get_world_size()) if rank != RANK]
    others += ["latest", "adapter_config.json"] if RANK else []
    shutil.copytree(name, f"node{RANK}/{name}", ignore=shutil.ignore_patterns(*others))
    dist.barrier()


def stalled(write):
    def write_slowly(*arguments):
        STALLED.touch()
        time.sleep(2)
        write(*arguments)

    return write_slowly


def spied(record, case):
    """Notes this rank's own writes and each gather, and brings about the case's failure."""
    write = LocalWriter.write

    def watched_write(writer, name, offset, data):
        record["written"] += len(data)
        if case.get("full_disk") == RANK:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if "killed" in case:
            time.sleep(1 if case["killed"] == RANK else 2)
        if case.get("killed") == RANK:
            Path("killed-at").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        write(writer, name, offset, data)

    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.object(LocalWriter, "write", watched_write))
    for writer in (LocalWriter, PartWriter) if "stalls" in case else ():
        stack.enter_context(mock.patch.object(writer, "write", stalled(writer.write)))
    if "--engine model" in case["line"]:
        from deepspeed.runtime.zero import GatheredParameters

        enter = GatheredParameters.__enter__

        def watched_gather(gather):
            record["gathered"] += [(p.numel(), p.ds_tensor.numel(), p.ds_numel) for p in gather.params]
            return enter(gather)

        stack.enter_context(mock.patch.object(GatheredParameters, "__enter__", watched_gather))
    return stack


def call(arguments, case, record):
    if "python" not in case:
        return run(arguments)
    try:
        record["report"] = getattr(adapterctl, arguments[0])(arguments[1], **case["python"]).to_dict()
    except adapterctl.AdapterctlError as error:
        record["error"] = error.code
    return None


def run_case(name, case, root):
    arguments = case["line"].format(case=name).split()
    record = {"written": 0, "gathered": []}
    out, err = io.StringIO(), io.StringIO()
    while "after" in case and not (root / case["after"]).exists():
        time.sleep(0.05)
    os.chdir(root / f"node{RANK}" if case.get("apart") else root)
    with spied(record, case):
        if "killed" in case or "stalls" in case:
            sys.argv[1:] = arguments
            main()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            record["status"] = call(arguments, case, record)
    os.chdir(root)
    record |= {"out": out.getvalue(), "err": err.getvalue()}
    Path("records").mkdir(exist_ok=True)
    Path(f"records/{name}-{RANK}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    for name, case in json.loads(Path("cases.json").read_text()).items():
        if "train" in case:
            train(name, case["train"])
        else:
            run_case(name, case, Path.cwd())
