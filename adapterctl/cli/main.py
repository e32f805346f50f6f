"""The entry point."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from adapterctl.cli.app import build_parser
from adapterctl.cli.commands import COMMANDS
from adapterctl.cli.session import Terminated, report_usage_error
from adapterctl.cli.streams import guard_streams
from adapterctl.execution.processes import commits_are_final, find_launch

# Modules, headers and plans live until the end, so frequent collections would take time and free nothing.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> NoReturn:
    # Workers use one BLAS thread each, and idle pools would only cost memory and start-up time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # typer parses with pydantic, which would search every installed package for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    signal.signal(signal.SIGTERM, _terminate)
    commits_are_final.set(True)
    try:
        guard_streams()
        status = run(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 130
    except Terminated:
        status = 143
    if status and find_launch():
        # Threads may still wait inside torch.distributed for a lost process, which would hang the exit.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()  # Otherwise the interpreter walks all objects several times on its way out.
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    launch = None if "--no-distributed" in arguments else find_launch()
    # A launcher's processes share one log. Without LOCAL_RANK, the other variables are not from one.
    if not (launch and launch.process and "LOCAL_RANK" in os.environ):
        return _run(arguments)
    with contextlib.redirect_stdout(io.StringIO()) as held:
        status = _run(arguments)
    if status:  # The launcher may now stop process 0 before it has said why.
        sys.stdout.write(held.getvalue())
    return status


def _run(arguments: Sequence[str]) -> int:
    known = {"-h": None, "--help": None} | {command.name: command for command in COMMANDS}
    name = next((word for word in arguments if word in known), None)
    parser = build_parser(known.get(name or ""))
    try:
        return int(parser.main(list(arguments or ["--help"]), "adapterctl", standalone_mode=False) or 0)
    except Exception as error:
        # typer has moved its usage errors between packages, but they have always carried this code.
        if getattr(error, "exit_code", None) != 2 or not hasattr(error, "format_message"):
            raise
        return report_usage_error(error.format_message(), name, arguments)


def _terminate(*_: object) -> NoReturn:
    raise Terminated
