"""Runs a script, and then tells what was compiled, what ran in PyTorch and why, and the time in each."""

import argparse
import os
import runpy
import sys

from anfora.torch._account import Account


def main() -> None:
    parser = argparse.ArgumentParser("python -m anfora.torch", description=__doc__)
    parser.add_argument("script")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    script = parser.parse_args(sys.argv[1:2]).script
    if not os.path.exists(script):
        parser.error(f"there is no file {script}")
    sys.argv, sys.path[0] = sys.argv[1:], os.path.dirname(os.path.realpath(script))
    account = Account()
    try:
        with account:
            runpy.run_path(script, run_name="__main__")
    finally:
        print(account, file=sys.stderr)


if __name__ == "__main__":
    main()
