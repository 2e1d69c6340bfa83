"""Reads a save as docs/checkpoints.md describes it, with safetensors and xxhash, and prints its parameters as Lua.

python tests/checkpoint/format_oracle.py tests/checkpoint/fixtures/format-1/save-0001-step-3 \
    > tests/checkpoint/format_1_expected.lua
"""

import json
import sys
import textwrap
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file

save = Path(sys.argv[1])
text = (save / "manifest.json").read_bytes()
manifest = json.loads(text)
assert manifest["checksum"] == xxhash.xxh64_hexdigest(text.split(b"\n", 1)[1])
shards = [load_file(save / name) for name in manifest["shards"]]


def assemble(key):
    entry, size = manifest["tensors"][key], manifest["block_bytes"]
    whole = torch.full(entry["shape"], torch.nan)
    for piece in entry["pieces"]:
        stored = shards[piece["shard"]][key].flatten()
        data = stored.view(torch.uint8).numpy().tobytes()
        blocks = [xxhash.xxh64_hexdigest(data[at : at + size]) for at in range(0, len(data), size)]
        assert piece["checksums"] == "".join(blocks)
        window = tuple(slice(at, at + n) for at, n in zip(piece["offset"], piece["shape"], strict=True))
        flat = whole[window].flatten()
        flat[piece["first"] : piece["first"] + piece["count"]] = stored
        whole[window] = flat.view(piece["shape"])
    assert not whole.isnan().any()
    return whole


print("-- Written by format_oracle.py.\nreturn {")
for param in manifest["trainers"]["trainer"]["params"]:
    print(f'  {{\n    name = "{param["name"]}",')
    for field in ("value", "master", "moment1", "moment2"):
        values = str(assemble(param[field]).tolist()).replace("[", "{").replace("]", "}")
        print(textwrap.fill(f"{field} = {values},", 120, initial_indent="    ", subsequent_indent="      "))
    print("  },")
print("}")
