"""The `anfora` command that installing the package provides."""

import signal
import sys

from anfora import _native


def main() -> int:
    # Python would hold an interrupt back until the native command had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.command_line(["anfora", *sys.argv[1:]])
