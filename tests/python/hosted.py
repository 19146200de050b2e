"""Runs scripts in child processes, which may be capped, forked or killed without harm to pytest."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import anfora

MODEL = """
weight up: f32[64, 256] = normal(0, 0.1);
weight down: f32[256, 64] = normal(0, 0.1);
fn main(x: f32[n, 64]) { tanh(x @ up) @ down }
"""
PRELUDE = """
import os, re, resource, signal, sys
import numpy as np
import anfora

def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def cap(megabytes, seconds=60):
    "Leaves this much more address space, and so much processor time in all."
    size = (status("VmSize") << 10) + (megabytes << 20)
    for kind, most in (resource.RLIMIT_AS, size), (resource.RLIMIT_CPU, seconds):
        resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))

def start(**options):
    return anfora.Trainer(anfora.load("model.anf", **options), "mse")

x = np.ones((256, 64), np.float32)
"""


def run(folder, script, seconds=120, **environment):
    """Gives what the script prints. It runs in `folder`, which gets a `model.anf` if it has none."""
    if not (folder / "model.anf").exists():
        (folder / "model.anf").write_text(MODEL)
    environment = {**os.environ, "PYTHONPATH": str(Path(anfora.__file__).resolve().parents[1]), **environment}
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=seconds, check=False
    )
    assert result.returncode == 0, f"exit code {result.returncode}\n{result.stdout}{result.stderr}"
    return result.stdout
