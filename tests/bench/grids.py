"""Times training steps of models on grids, in Moonshard and in eager and compiled PyTorch.

A row is a line of ROWS and two files in grids/, which both take its sizes. NAME.lua returns a function that gives the
model, and a batch unless that is random fields. NAME.py has build(**sizes), which gives the module and a function of it
that computes the loss.
"""

import argparse
import os
import statistics
import sys

import compare

SIDES = ("moonshard", "eager", "compiled")


def row(model, target, steps, sides=SIDES, **sizes):
    return {"model": model, "target": target, "steps": steps, "sides": sides, "sizes": sizes}


ROWS = {
    "unet": row("unet", 1.0, 5, axes=2, batch=8, channels=3, size=64, width=32, levels=3),
    "unet-3d": row("unet", 1.0, 3, axes=3, batch=2, channels=4, size=32, width=16, levels=2),
    "burgers": row("burgers", 2.0, 100, points=1024, width=32, depth=4),
    "fno": row("fno", 1.0, 5, axes=2, batch=16, channels=3, size=64, width=32, modes=12),
    # torch.compile fails on the complex gradients of this one.
    "fno-1d": row("fno", 1.0, 5, SIDES[:2], axes=1, batch=16, channels=2, size=1024, width=64, modes=16),
    "fno-3d": row("fno", 1.0, 3, axes=3, batch=2, channels=4, size=32, width=20, modes=8),
}


def start(side, settings, args):
    words = [settings["model"], *(f"{key}={value}" for key, value in settings["sizes"].items())]
    if side == "moonshard":
        launch = [args.program, "run", "--threads", args.threads, compare.HERE / "grids_step.lua"]
    else:
        launch = [sys.executable, compare.HERE / "grids_step.py", side]
    return compare.Worker([*launch, *words], args.threads)


def summary(name, target, times):
    medians = {side: statistics.median(run) for side, run in times.items()}
    cells = [f"{side} {ms:.4g} ms" for side, ms in medians.items()]
    ours = medians.pop("moonshard", None)
    if ours and medians:
        cells.append(f"{min(medians.values()) / ours:.2f}x (target {target}x)")
    return f"{name:<10}" + "   ".join(cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--program", default="build/moonshard")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--sides", default=",".join(SIDES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--set", action="append", default=[], metavar="SIZE=N", help="changes a size of the rows")
    parser.set_defaults(gpu_peak=None)
    args = parser.parse_args()
    for given, known in ((args.rows, ROWS), (args.sides.split(","), SIDES)):
        if not set(given) <= set(known):
            parser.error(f"choose among {', '.join(known)}, not {', '.join(given)}")
    changes = dict(word.partition("=")[::2] for word in args.set)
    for name in args.rows:
        if not set(changes) <= set(ROWS[name]["sizes"]) or not all(map(str.isdigit, changes.values())):
            parser.error(f"--set takes SIZE=N, and {name} has the sizes {', '.join(ROWS[name]['sizes'])}")

    lines = []
    for name in args.rows:
        settings = ROWS[name] | {"sizes": ROWS[name]["sizes"] | changes, "rounds": args.rounds, "warm_up": 2}
        print(f"{name}: {', '.join(f'{key} {n}' for key, n in settings['sizes'].items())}; {args.threads} threads")
        workers = {side: start(side, settings, args) for side in args.sides.split(",") if side in settings["sides"]}
        lines.append(summary(name, settings["target"], compare.take_turns(workers, settings, args)))
        for worker in workers.values():
            worker.end()
    print("\nMedian time. The ratio is the faster PyTorch's time over Moonshard's.", *lines, sep="\n")


if __name__ == "__main__":
    main()
