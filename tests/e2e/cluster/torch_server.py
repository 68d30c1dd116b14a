"""Compiles a transformer layer with torch.compile, and a small library with ninja. Prints what that took, as JSON."""

import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

# conda-forge's PyTorch has Sleef as a separate library, which Inductor does not link. Without it, Inductor's test for
# vector instructions fails, and is repeated at every start.
libraries = f"-L{sys.prefix}/lib -Wl,-rpath,{sys.prefix}/lib -lsleef"
# Each run of the compiler leaves a line in this file.
runs = Path("/tmp/compiler-runs")
runs.touch()
compiler = Path("/tmp/g++")
compiler.write_text(f"""#!/bin/sh
echo "$*" >> {runs}
case "$*" in *-shared*) exec g++ "$@" {libraries} ;; *) exec g++ "$@" ;; esac
""")
compiler.chmod(0o755)
os.environ["CXX"] = str(compiler)


def call_model():
    import torch
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, activation=torch.nn.functional.silu, batch_first=True).eval()
    tokens = torch.randn(2, 16, 128)
    model = torch.compile(layer)
    with torch.no_grad():
        started = time.monotonic()
        output = model(tokens)
        seconds = time.monotonic() - started
        torch.testing.assert_close(output, layer(tokens), rtol=1e-4, atol=1e-4)
    return {
        "version": torch.__version__,
        "seconds": seconds,
        "output": hashlib.sha256(repr(output.tolist()).encode()).hexdigest(),
        "counters": counters["inductor"],
    }


def build_library():
    """As FlashInfer does, it writes its sources once, and then leaves the decision to ninja."""
    folder = Path(os.environ["FLASHINFER_WORKSPACE_BASE"])
    if not folder.exists():
        folder.mkdir()
        (folder / "op.h").write_text("int op();\n")
        (folder / "op.cc").write_text('#include "op.h"\nint op() { return 1; }\n')
        rule = f"rule cxx\n  command = {compiler} -MMD -MF op.d -shared $in -o $out\n  depfile = op.d\n  deps = gcc\n"
        (folder / "build.ninja").write_text(rule + "build op.so: cxx op.cc\n")
    printed = subprocess.run(["ninja"], cwd=folder, check=True, capture_output=True, text=True).stdout
    return {"ninja": printed, "built_at": str((folder / "op.so").stat().st_mtime_ns)}


report = call_model() | build_library()
report["compilations"] = [line for line in runs.read_text().splitlines() if " -o " in line]
print(json.dumps(report), flush=True)
