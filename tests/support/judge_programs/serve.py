"""Calls the functions of one program, in a runtime's own environment. Each line of JSON gets one back."""

import json
import os
import runpy
import sys
import traceback

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)  # The runtimes log to standard output.
functions = runpy.run_path(sys.argv.pop())
for line in sys.stdin:
    name, arguments, keywords = json.loads(line)
    try:
        reply = [functions[name](*arguments, **keywords), None]
    except (Exception, SystemExit):
        reply = [None, traceback.format_exc(-2)]
    print(json.dumps(reply), file=replies, flush=True)
