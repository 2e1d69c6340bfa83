"""Trains, goes back to a save and trains on at another rate, then asks a real TensorBoard what it shows.

python tensorboard_check.py PROGRAM
"""

import json
import re
import struct
import subprocess
import sys
import tempfile
import time
import urllib.request


def train(folder, flags):
    common = f"--num-layers 1 --seq-length 8 --sample-length 0 --eval-iters 1 --eval-interval 4 --metrics {folder}/m"
    words = f"run -n 2 pretrain_gpt --device cpu {common} --tensorboard-dir {folder}/tb {flags}".split()
    subprocess.run([sys.argv[1], *words], check=True, stdout=subprocess.DEVNULL)


def shown(port, tags):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        address = f"http://127.0.0.1:{port}/data/plugin/scalars/scalars?run=.&tag="
        return {tag: [(step, value) for _, step, value in json.load(opener.open(address + tag))] for tag in tags}
    except urllib.error.HTTPError:  # still loading
        return None


with tempfile.TemporaryDirectory() as folder:
    train(folder, f"--train-iters 12 --save {folder}/save --exit-interval 4")
    train(folder, f"--train-iters 12 --load {folder}/save")
    train(folder, f"--train-iters 9 --load {folder}/save --lr 0.01 --override-opt_param-scheduler")
    expected = {}
    with open(f"{folder}/m") as metrics:
        for record in map(json.loads, metrics):
            step = record.pop("step")
            for tag, value in record.items():
                expected.setdefault(tag, []).append((step, struct.unpack("f", struct.pack("f", value))[0]))
    assert [step for step, _ in expected["loss"]] == list(range(1, 10)), expected

    for fast in ("true", "false"):  # its loader in Rust, and the one in Python
        words = f"-m tensorboard.main --logdir {folder}/tb --host 127.0.0.1 --port 0 --load_fast {fast}".split()
        with subprocess.Popen([sys.executable, *words], stderr=subprocess.PIPE, text=True) as server:
            try:
                port = next(found[1] for line in server.stderr if (found := re.search(r"127.0.0.1:(\d+)/", line)))
                deadline = time.time() + 30
                while (got := shown(port, expected)) != expected and time.time() < deadline:
                    time.sleep(0.5)
            finally:
                server.terminate()
        assert got == expected, (got, expected)
        print(f"TensorBoard with --load_fast {fast} shows exactly the metrics file's {', '.join(expected)}")
