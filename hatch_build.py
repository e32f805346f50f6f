"""Compiles the kernel for a wheel or an editable install. `python hatch_build.py` does so in a checkout."""

import shutil
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from setuptools import Distribution, Extension
from setuptools.errors import BaseError, CCompilerError

KERNEL = Path("adapterctl/tensors/kernel")
SOURCES = Path(__file__).resolve().parent / KERNEL
# Python's own flags make signed overflow defined and add debugging tables, and the kernel needs neither.
FLAGS = ["-O3", "-g0", "-fno-wrapv", "-fno-math-errno", "-ffp-contract=fast", "-fvisibility=hidden"]


def compile_kernel(folder: Path, flags: Sequence[str] = FLAGS, link_flags: Sequence[str] = ()) -> Path:
    """Returns the library, which is built in `folder`."""
    sources = sorted(map(str, SOURCES.glob("*.c")))
    extension = Extension(
        "_compiled",
        sources,
        extra_compile_args=list(flags),
        extra_link_args=list(link_flags),
        py_limited_api=True,
    )
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    command.build_lib = command.build_temp = str(folder)
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath(extension.name))


def compile_in_place() -> None:
    with tempfile.TemporaryDirectory() as folder:
        library = compile_kernel(Path(folder))
        (SOURCES / library.name).unlink(missing_ok=True)  # A running process may have it mapped.
        shutil.copy(library, SOURCES)


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict) -> None:
        self._folder = tempfile.TemporaryDirectory()
        try:
            if version == "editable":
                compile_in_place()
                return
            library = compile_kernel(Path(self._folder.name))
        except (BaseError, CCompilerError) as error:
            self.app.display_warning(f"The kernel was not compiled, so adapterctl will use numpy: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
        build_data["force_include"][str(library)] = (KERNEL / library.name).as_posix()

    def finalize(self, version: str, build_data: dict, artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    compile_in_place()
