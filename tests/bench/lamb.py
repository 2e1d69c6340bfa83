"""Runs lamb.lua, then times timm's Lamb over the same tensors on the same number of threads."""

import argparse
import importlib
import importlib.util
import os
import re
import statistics
import subprocess
import sys
import time
import types
from pathlib import Path

import torch

WIDTH = 768


def import_lamb():
    """Loads the optimizer's module alone: timm's package imports its vision models, which need torchvision."""
    root = Path(importlib.util.find_spec("timm").origin).parent
    for name, path in (("timm", root), ("timm.optim", root / "optim")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(path)]
    return importlib.import_module("timm.optim.lamb").Lamb


def gpt2_shapes():
    shapes = [(50257, WIDTH), (1024, WIDTH), (WIDTH,), (WIDTH,)]
    for linear in 12 * [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]:
        shapes += [linear, linear[:1], (WIDTH,)]
    return shapes


def time_timm(lamb, rounds, foreach):
    """Returns the median step in milliseconds, with clipping, and with vectors undecayed as in Moonshard."""
    params = [torch.empty(shape).uniform_(-0.03, 0.03) for shape in gpt2_shapes()]
    groups = [
        {"params": [p for p in params if p.ndim > 1]},
        {"params": [p for p in params if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = lamb(groups, max_grad_norm=1.0, foreach=foreach)
    times = []
    for _ in range(1 + rounds):
        for p in params:
            p.grad = 2 * p  # anew, since timm clips in place
        start = time.perf_counter()
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/moonshard")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()

    script = Path(__file__).with_suffix(".lua")
    command = [args.program, "run", "--threads", str(args.threads), script, "--rounds", str(args.rounds)]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(table, end="", flush=True)
    ours = float(re.search(r"^lamb, clipped +([\d.]+)", table, re.MULTILINE)[1])
    torch.set_num_threads(args.threads)
    lamb = import_lamb()
    looped, foreach = time_timm(lamb, args.rounds, False), time_timm(lamb, args.rounds, True)
    print(f"timm's Lamb, clipped, on {args.threads} threads: {looped:.1f} ms looped, {foreach:.1f} ms with foreach")
    print(f"Moonshard is {min(looped, foreach) / ours:.2f}x as fast as the better of them; the target is 3x.")


if __name__ == "__main__":
    main()
