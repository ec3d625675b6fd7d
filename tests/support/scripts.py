"""Python programs in a process of their own."""

import os
import subprocess
import sys
import textwrap


def script(code, *arguments, prefix=(), **environment):
    """Returns what it printed. It must succeed, and leave standard error alone."""
    prelude = "import os, sys, threading, time, llamacore\npath = sys.argv[1]\n"
    command = [
        *prefix,
        sys.executable,
        "-W",
        "ignore",
        "-c",
        prelude + textwrap.dedent(code),
        *map(str, arguments),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)
    assert (done.returncode, done.stderr) == (0, ""), (done.returncode, done.stderr)
    return done.stdout
