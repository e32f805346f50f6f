"""llama.cpp's converters, without the seconds that each start takes."""

import runpy
import sys


def run(script, *arguments):
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
