"""Measure Julia's optimisers on a device, and print each figure beside its peer's.

Rows that need Optimisers.jl are left out if it is not in JULIA_PROJECT.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

import torch

from benchmarks import children


class Part(NamedTuple):
    """Each has a process of its own."""

    module: str = "parts"
    needs_optimisers: bool = False
    variables: Mapping[str, str] = {}


STEADY = children.steady_heap()
PARTS = {
    "rules": Part(needs_optimisers=True),
    "speed": Part(needs_optimisers=True),
    "users_adamw": Part("many_tensors"),
    "scaling": Part("many_tensors"),
    "temporaries": Part("parts", True, STEADY),
    "eager_temporaries": Part("parts", True, STEADY | {"TORCH_COMPILE_DISABLE": "1"}),
    "in_backward": Part(variables=STEADY),
    "vit_peak": Part(),
    "small_step": Part(),
    "host_adam": Part("offload", True),
    "backward_peak": Part("offload"),
    "copies": Part("offload"),
    "clipping": Part("offload", True),
    "few_bits_memory": Part("few_bits"),
    "few_bits_speed": Part("few_bits"),
    "matrix_rules": Part("matrix_rules"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="by default the accelerator, or else the CPU")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="the share of the full size to run")
    options = parser.parse_args()
    if not 0 < options.scale <= 1:
        parser.error("--scale must be above 0, and at most 1")
    has_one = torch.accelerator.is_available()
    device = options.device or str(torch.accelerator.current_accelerator() if has_one else "cpu")
    card = torch.cuda.get_device_name(device) if device.startswith("cuda") else device
    print(f"On {card}, with torch {torch.__version__}\n")
    print("| Work | pybridge | Peer | Result |\n|---|---|---|---|", flush=True)
    for name in options.parts:
        module, needs_optimisers, variables = PARTS[name]
        if name == "vit_peak" and options.scale < 1:
            print(f"Left out {name}, which has only its full size.", file=sys.stderr)
            continue
        if needs_optimisers and children.missing_packages("Optimisers"):
            print(f"Left out {name}: the Julia project lacks Optimisers.", file=sys.stderr)
            continue
        arguments = f"{module}.{name}", device, options.scale
        command = children.python("-m", "benchmarks.device.parts", *arguments)
        environment = children.environment(torch.get_num_threads()) | dict(variables)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
        if not done.stdout:
            print(f"Left out {name}: {done.stderr.splitlines()[-1]}", file=sys.stderr)
        if "run unfused" in done.stderr and module != "offload" and name != "few_bits_memory":
            print(f"torch.compile failed, so {name} ran unfused.", file=sys.stderr)
        for work, ours, peer, result in map(json.loads, done.stdout.splitlines()):
            print(f"| {work} | {ours} | {peer} | {result:.3g} |", flush=True)


if __name__ == "__main__":
    main()
