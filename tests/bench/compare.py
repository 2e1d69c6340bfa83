"""Times whole training steps of a GPT or a Llama in Moonshard and in PyTorch, in alternating runs.

Shapes, in fp32 on the CPU: tiny, small and 124m; tiny-dp2, small-tp2 and small-pp2, on two ranks; llama-2048. The
default is all of those. gpu is GPT-2 124M in bf16 on one GPU.
A Llama has the same sizes, a third as many key heads (half, if 3 does not divide them) and an MLP 8/3 as wide.
"""

import argparse
import contextlib
import os
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIZES = ("layers", "heads", "width", "context", "batch", "micro_batch", "vocabulary")
FAMILY = ("model", "kv_heads", "hidden")
CPU = {"device": "cpu", "dtype": "float32", "sides": "moonshard,eager,compiled", "rounds": 5}
GPU = {"device": "cuda", "dtype": "bfloat16", "sides": "moonshard,compiled", "rounds": 3}


def shape(machine, steps, *sizes, model="gpt", parallel="none"):
    return {**machine, "steps": steps, "model": model, "parallel": parallel, **dict(zip(SIZES, sizes, strict=True))}


def family(model, settings):
    heads, width = settings["heads"], settings["width"]
    if model == "gpt":
        return {"model": model, "kv_heads": heads, "hidden": 4 * width}
    group = next(size for size in (3, 2, 1) if heads % size == 0)
    return {"model": model, "kv_heads": heads // group, "hidden": 64 * max(1, 8 * width // 3 // 64)}


SHAPES = {
    "tiny": shape(CPU, 15, 4, 4, 128, 64, 12, 12, 256),
    "small": shape(CPU, 3, 6, 6, 384, 256, 4, 4, 256),
    "124m": shape(CPU, 2, 12, 12, 768, 64, 4, 4, 50257),
    "tiny-dp2": shape(CPU, 15, 4, 4, 128, 64, 12, 6, 256, parallel="dp"),
    "small-tp2": shape(CPU, 3, 6, 6, 384, 256, 4, 4, 256, parallel="tp"),
    "small-pp2": shape(CPU, 3, 6, 6, 384, 256, 4, 1, 256, parallel="pp"),
    "llama-2048": shape(CPU, 2, 6, 6, 384, 2048, 1, 1, 256, model="llama"),
    "gpu": shape(GPU, 4, 12, 12, 768, 1024, 128, 32, 50257),
}
WARM_UP_STEPS = 2


class Worker:
    """A process that keeps its model between runs, so that building and compiling happen once."""

    def __init__(self, command, threads):
        self.command = [str(word) for word in command]
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(self.command, stdin=pipe, stdout=pipe, text=True, env=environment)

    def read(self):
        line = self.process.stdout.readline()
        if not line:
            sys.exit(f"this ended with status {self.process.wait()}: {shlex.join(self.command)}")
        return line.strip()

    def run(self, side, steps):
        """Returns the last loss and each step's milliseconds."""
        print(side, steps, file=self.process.stdin, flush=True)
        loss, *times = map(float, self.read().split())
        return loss, times


def measure(settings, program, threads, attention):
    """Returns each side's median step in milliseconds."""
    sides = settings["sides"].split(",")
    flags = [f"--{key.replace('_', '-')}={settings[key]}" for key in (*SIZES, *FAMILY, "device", "dtype", "parallel")]
    ranks = 1 if settings["parallel"] == "none" else 2
    threads = max(1, threads // ranks)
    launch = [program, "run", "-n", ranks, "--threads", threads]
    commands = {
        "moonshard": [*launch, HERE / "step.lua", "--attention", attention, *flags],
        "pytorch": [sys.executable, HERE / "step.py", "--threads", threads, *flags],
    }
    owner = {side: "moonshard" if side == "moonshard" else "pytorch" for side in sides}
    with contextlib.ExitStack() as stack:
        workers = {name: Worker(commands[name], threads) for name in commands if name in owner.values()}
        for worker in workers.values():
            stack.enter_context(worker.process)  # on the way out, closing its input ends it
        for worker in workers.values():
            print(f"  {worker.read()}", flush=True)
        for side in sides:
            workers[owner[side]].run(side, WARM_UP_STEPS)
        times = {side: [] for side in sides}
        for _ in range(settings["rounds"]):
            for side in sides:
                loss, run = workers[owner[side]].run(side, settings["steps"])
                times[side] += run
                print(f"  {side:<10}{statistics.median(run):10.1f} ms   loss {loss:.3f}", flush=True)
    return {side: statistics.median(times[side]) for side in sides}


def summary(name, settings, medians):
    tokens = settings["batch"] * settings["context"]
    cells = [f"{side} {ms:.1f} ms ({1000 * tokens / ms:,.0f} tokens/s)" for side, ms in medians.items()]
    peers = [ms for side, ms in medians.items() if side != "moonshard"]
    if peers and "moonshard" in medians:
        cells.append(f"ratio {min(peers) / medians['moonshard']:.2f}x")
    return f"{name:<11}" + "   ".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=[name for name in SHAPES if name != "gpu"], metavar="SHAPE")
    parser.add_argument("--program", default="build/moonshard")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--attention", choices=("auto", "plain", "fused"), default="auto", help="Moonshard's, on a GPU")
    overrides = parser.add_argument_group("to override a shape")
    overrides.add_argument("--sides", help="some of moonshard,eager,compiled")
    overrides.add_argument("--model", choices=("gpt", "llama"))
    overrides.add_argument("--device", choices=("cpu", "cuda"))
    overrides.add_argument("--dtype", choices=("float32", "bfloat16"))
    for key in ("rounds", "steps", *SIZES):
        overrides.add_argument(f"--{key.replace('_', '-')}", type=int)
    args = parser.parse_args()
    if not set(args.shapes) <= set(SHAPES):
        parser.error(f"the shapes are {', '.join(SHAPES)}")
    if args.sides and not set(args.sides.split(",")) <= set(CPU["sides"].split(",")):
        parser.error(f"--sides takes some of {CPU['sides']}")

    lines = []
    for name in args.shapes:
        settings = {key: getattr(args, key, None) or value for key, value in SHAPES[name].items()}
        settings |= family(settings["model"], settings)
        sizes = ", ".join(f"{key.replace('_', ' ')} {settings[key]}" for key in (*FAMILY, *SIZES))
        print(f"{name}: {sizes}, {settings['dtype']}, {args.threads} threads", flush=True)
        lines.append(summary(name, settings, measure(settings, args.program, args.threads, args.attention)))
    print("\nMedian training step. The ratio is PyTorch's faster time over Moonshard's: above 1, Moonshard is ahead.")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
