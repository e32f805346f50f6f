"""Programs from conda-forge. Each is installed once, in the user's cache, and later runs reuse it."""

import asyncio
import os
import re
import shutil
from pathlib import Path

import rattler
from filelock import FileLock

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "adapterctl-tests")


def find_program(name, package=None):
    """Where the program `name` is. If it is not on the PATH, it comes from `package`, a conda match spec."""
    if found := shutil.which(name):
        return Path(found)
    package = package or name
    prefix = CACHE / re.sub(r"[^\w.]+", "-", package)
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):  # Tests run in several processes.
        if not (prefix / ".ready").exists():
            asyncio.run(_install(package, prefix))
            (prefix / ".ready").touch()
    return prefix / "bin" / name


async def _install(package, prefix):
    gateway = rattler.Gateway(cache_dir=CACHE / "repodata")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [package], gateway=gateway, virtual_packages=machine)
    await rattler.install(records, prefix, cache_dir=CACHE / "packages", show_progress=False)
