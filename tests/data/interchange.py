"""Checks that megatron-core opens Moonshard's .bin and .idx, and Moonshard megatron-core's, with 16- and 32-bit ids."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from megatron.core.datasets.indexed_dataset import DType, IndexedDataset, IndexedDatasetBuilder
from tokenizers import Tokenizer, models, pre_tokenizers

PROGRAM = sys.argv[1]
DUMP = """
local ms = require "moonshard"
local corpus, documents = ms.data.open(arg[1]), {}
for i = 1, corpus.documents do
  local start, ending = corpus.document(i - 1)
  documents[i] = ms.data.tensor(corpus, start, ending - start):totable()
end
print(ms.json.encode(documents))
"""


def moonshard(*words):
    return subprocess.run([PROGRAM, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def check(folder, size):
    words = ["[UNK]", *(f"é{i}" for i in range(size - 2)), "<|endoftext|>"]
    tokenizer = Tokenizer(models.WordPiece({word: i for i, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(words[-1:])
    tokenizer.save(str(folder / "tokenizer.json"))
    draw = random.Random(size)
    texts = [" ".join(draw.choices(words[1:-1], k=draw.randint(1, 200))) for _ in range(5000)]
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    documents = [encoding.ids + [size - 1] for encoding in tokenizer.encode_batch(texts)]

    flags = ["--input", folder / "in.jsonl", "--tokenizer", folder / "tokenizer.json", "--append-eod"]
    moonshard("tokenize", *flags, "--output-prefix", folder / "ours")
    ours = IndexedDataset(str(folder / "ours_text_document"))
    assert [ours[i].tolist() for i in range(len(ours))] == documents
    assert np.array_equal(ours.document_indices, np.arange(len(documents) + 1))

    builder = IndexedDatasetBuilder(str(folder / "theirs.bin"), dtype=DType.optimal_dtype(size))
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(str(folder / "theirs.idx"))
    (folder / "dump.lua").write_text(DUMP)
    assert json.loads(moonshard("run", folder / "dump.lua", folder / "theirs")) == documents
    for suffix in ["bin", "idx"]:
        assert (folder / f"theirs.{suffix}").read_bytes() == (folder / f"ours_text_document.{suffix}").read_bytes()
    print(f"vocabulary {size}: each reads the other's {len(documents)} documents, and the files are equal")


for vocabulary in [65499, 65500, 150000]:
    with tempfile.TemporaryDirectory() as scratch:
        check(Path(scratch), vocabulary)
