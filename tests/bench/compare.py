"""Times whole training steps in Moonshard and in PyTorch, in alternating runs.

Shapes, in fp32 on the CPU: tiny, small and 124m; tiny-dp2, small-tp2 and small-pp2, on two ranks; llama-2048;
bert; lstm; mlp, stepped from C; start, from a new process to the end of tiny's first step. The default is all of those.
gpu is GPT-2 124M in bf16 on one GPU.
A Llama has the same sizes, a third as many key heads (half, if 3 does not divide them) and an MLP 8/3 as wide.
"""

import argparse
import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIZES = ("layers", "heads", "width", "context", "batch", "micro_batch", "vocabulary")
FAMILY = ("model", "kv_heads", "hidden")
CPU = {"device": "cpu", "dtype": "float32", "sides": "moonshard,eager,compiled", "rounds": 5}
GPU = {"device": "cuda", "dtype": "bfloat16", "sides": "moonshard,compiled", "rounds": 3}


def shape(machine, steps, *sizes, model="gpt", parallel="none"):
    named = dict(zip(SIZES, sizes, strict=True))
    return {**machine, "steps": steps, "model": model, "parallel": parallel, "scored": 7, **named}


def family(model, settings):
    heads, width = settings["heads"], settings["width"]
    if model != "llama":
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
    "bert": shape(CPU, 2, 6, 8, 512, 128, 8, 8, 30522, model="bert"),
    "lstm": shape(CPU, 3, 2, 1, 512, 128, 32, 32, 256, model="lstm"),
    "mlp": shape(CPU, 1000, 3, 1, 64, 1, 32, 32, 1, model="mlp"),
    "start": shape({**CPU, "sides": "moonshard,eager"}, 1, 4, 4, 128, 64, 12, 12, 256),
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

    def end(self):
        """Returns the peak resident bytes of its largest process."""
        self.process.stdin.close()
        _, status, usage = os.wait4(self.process.pid, 0)
        self.process.returncode = os.waitstatus_to_exitcode(status)
        return 1024 * usage.ru_maxrss


def start(side, settings, args):
    keys = (*SIZES, *FAMILY, "scored", "device", "dtype", "parallel")
    flags = [f"--{key.replace('_', '-')}={settings[key]}" for key in keys]
    ranks = 1 if settings["parallel"] == "none" else 2
    threads = args.threads // ranks
    if side != "moonshard":
        return Worker([sys.executable, HERE / "step.py", "--side", side, "--threads", threads, *flags], threads)
    if settings["model"] == "mlp":
        return Worker([helper(args, "mlp"), settings["layers"], settings["width"], settings["batch"]], threads)
    launch = [args.program, "run", "-n", ranks, "--threads", threads]
    return Worker([*launch, HERE / "step.lua", "--attention", args.attention, *flags], threads)


def helper(args, name):
    return Path(args.program).parent / "tests" / f"bench_{name}"


def time_steps(settings, args):
    """Returns each side's milliseconds for every step, and its peak bytes."""
    workers = {side: start(side, settings, args) for side in settings["sides"].split(",")}
    for worker in workers.values():
        print(f"  {worker.read()}", flush=True)
    for side, worker in workers.items():
        worker.run(side, WARM_UP_STEPS)
    times = {side: [] for side in workers}
    for _ in range(settings["rounds"]):
        for side, worker in workers.items():
            loss, run = worker.run(side, settings["steps"])
            times[side] += run
            print(f"  {side:<10}{statistics.median(run):10.4g} ms   loss {loss:.3f}", flush=True)
    return times, {side: worker.end() for side, worker in workers.items()}


def time_starts(settings, args):
    """The same for new processes, up to the end of their first step."""
    times, peaks = {side: [] for side in settings["sides"].split(",")}, {}
    for _ in range(settings["rounds"]):
        for side, run in times.items():
            begun = time.perf_counter()
            worker = start(side, settings, args)
            worker.read()
            worker.run(side, 1)
            run.append(1000 * (time.perf_counter() - begun))
            peaks[side] = worker.end()
            print(f"  {side:<10}{run[-1]:10.4g} ms", flush=True)
    return times, peaks


def operations(settings):
    """Of a step's products, forward and backward. Attention counts the half that is not masked, and no recomputing."""
    layers, width, context = settings["layers"], settings["width"], settings["context"]
    if settings["model"] == "mlp":
        return 2 * (3 * layers - 1) * width**2 * settings["batch"]  # the input has no gradient
    tokens, head = settings["batch"] * context, width * settings["vocabulary"]
    if settings["model"] == "lstm":
        return 6 * (layers * 8 * width**2 + head) * tokens
    if settings["model"] == "bert":
        body, head = layers * width * (4 * width + 2 * settings["hidden"] + 2 * context), width**2 + head
        return (6 * body + 2 * head + 4 * head / settings["scored"]) * tokens  # backward skips the others
    kv_width = width // settings["heads"] * settings["kv_heads"]
    mlp = (3 if settings["model"] == "llama" else 2) * settings["hidden"]
    layer = width * (2 * width + 2 * kv_width + mlp + context + 1)
    return 6 * (layers * layer + head) * tokens


def summary(name, settings, times, peaks, gflops):
    medians = {side: statistics.median(run) for side, run in times.items()}
    cells = [f"{side} {ms:.4g} ms, {peaks[side] / 2**20:,.0f} MiB" for side, ms in medians.items()]
    ours, peers = medians.get("moonshard"), [ms for side, ms in medians.items() if side != "moonshard"]
    if ours and peers:
        cells.append(f"ratio {min(peers) / ours:.2f}x")
    if ours and name != "start":
        speed = operations(settings) / ours / 1e6
        has_peak = gflops and (settings["device"], settings["dtype"]) == ("cpu", "float32")
        cells.append(f"{speed:,.0f} GFLOP/s" + (f", {speed / gflops:.0%} of peak" if has_peak else ""))
    return f"{name:<11}" + "   ".join(cells)


def measure_peak(settings, args):
    """GFLOP/s of the CPU's multiply-adds, or 0. A virtual machine's cores may share one for a while: take the best."""
    if settings["device"] != "cpu" or not helper(args, "peak").exists():
        return 0
    worker = Worker([helper(args, "peak")], args.threads)
    gflops = float(worker.read())
    worker.end()
    return gflops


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
    overrides.add_argument("--scored", type=int, metavar="N", help="bert scores one token in N; 7 by default")
    for key in ("rounds", "steps", *SIZES):
        overrides.add_argument(f"--{key.replace('_', '-')}", type=int)
    args = parser.parse_args()
    if not set(args.shapes) <= set(SHAPES):
        parser.error(f"the shapes are {', '.join(SHAPES)}")
    if args.sides and not set(args.sides.split(",")) <= set(CPU["sides"].split(",")):
        parser.error(f"--sides takes some of {CPU['sides']}")
    if "mlp" in args.shapes and any((args.model, args.device, args.dtype, args.batch, args.micro_batch)):
        parser.error("the mlp shape takes only --layers and --width; name the shapes to run")
    if args.threads < 2 and any(SHAPES[name]["parallel"] != "none" for name in args.shapes):
        parser.error("two ranks need --threads 2 or more; give that, or name the shapes to run")

    results, peak_gflops = [], 0
    for name in args.shapes:
        settings = {key: getattr(args, key, None) or value for key, value in SHAPES[name].items()}
        settings |= family(settings["model"], settings)
        sizes = ", ".join(f"{key.replace('_', ' ')} {settings[key]}" for key in (*FAMILY, *SIZES))
        print(f"{name}: {sizes}, {settings['dtype']}, {args.threads} threads", flush=True)
        before = measure_peak(settings, args)
        results.append((name, settings, *(time_starts if name == "start" else time_steps)(settings, args)))
        peak_gflops = max(peak_gflops, before, measure_peak(settings, args))
    print("\nMedian time, and peak memory on the host. The ratio is PyTorch's faster time over Moonshard's.")
    if peak_gflops:
        print(f"The multiply-add peak in fp32 is {peak_gflops:.0f} GFLOP/s.")
    for result in results:
        print(summary(*result, peak_gflops))


if __name__ == "__main__":
    main()
