"""Writes tests/data/fixtures with megatron-core and NumPy. Run it from the repository's root."""

import json
from pathlib import Path

import numpy as np
import torch
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

FOLDER = Path("tests/data/fixtures")


def write_indexed(name, dtype, documents, multimodal=False):
    builder = IndexedDatasetBuilder(str(FOLDER / f"{name}.bin"), dtype=dtype, multimodal=multimodal)
    for sequences in documents:
        for sequence in sequences:
            builder.add_item(torch.tensor(sequence))
        builder.end_document()
    builder.finalize(str(FOLDER / f"{name}.idx"))
    return [sum(sequences, []) for sequences in documents]


def packed(eod, length):
    tokens = [5, 1, eod, 2, 3, eod, eod, 4, 6, 7, 8, eod, eod, 9, 3, 2, 1, 4, 5]
    rows = []
    for start in range(0, len(tokens) - length, length):
        window = torch.tensor(tokens[start : start + length + 1])
        hidden, scored, positions = _get_ltor_masks_and_position_ids(window[:-1], eod, True, True, True, True)
        labels = torch.where(scored > 0, window[1:], -100)
        rows.append({"labels": labels, "positions": positions, "key_start": (~hidden[0]).int().argmax(1)})
    feeds = {name: [row[name].tolist() for row in rows] for name in rows[0]}
    return {"tokens": tokens, "eod": eod, "length": length, "feeds": feeds}


def write_arrays():
    block = np.arange(-7, 17).reshape(4, 2, 3)
    arrays = {name: (block / 4).astype(name) for name in ["float16", "float32", "float64"]}
    for name in ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]:
        limits = np.iinfo(name)
        arrays[name] = np.array([limits.min, 1, limits.max], name)
    arrays["bool"] = block % 3 == 0
    arrays["big_endian"] = (block * 1000).astype(">i4")
    arrays["column_major"] = np.asfortranarray(block / 4)
    arrays["no_rows"] = np.zeros((0, 3), "float32")
    for name, array in arrays.items():
        np.save(FOLDER / f"{name}.npy", array)
    for version in [2, 3]:
        arrays[f"version{version}"] = block
        with open(FOLDER / f"version{version}.npy", "wb") as file:
            np.lib.format.write_array(file, block, version=(version, 0))
    np.save(FOLDER / "strings.npy", np.array(["a", "bc"]))
    np.save(FOLDER / "objects.npy", np.array([{}]))
    np.save(FOLDER / "records.npy", np.zeros(2, [("x", "f4"), ("y", "i4")]))
    return {name: array.tolist() for name, array in arrays.items()}


FOLDER.mkdir(exist_ok=True)
expected = {
    "indexed": {
        "wide": write_indexed("wide", np.int32, [[[70000, 1, 65536]], [], [[2], [131071, 3]], [[65535, 0]]]),
        "narrow": write_indexed("narrow", np.uint16, [[list(b"one")], [list("é!".encode())], [list(b"three")]]),
        "modes": write_indexed("modes", np.int64, [[[7, 8]], [[9]]], multimodal=True),
    },
    "packed": packed(eod=0, length=6),
    "arrays": write_arrays(),
}
(FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")
