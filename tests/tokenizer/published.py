"""Compares our ids and decodings with AutoTokenizer's, `tokenizers`' and SentencePiece's, or with --speed our speed.

The tokenizers are published ones, which it downloads, and ones of every other kind, which it trains on the prose.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import unicodedata
from pathlib import Path

import cases
import pieces
from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

PUBLISHED = [
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
SENTENCEPIECE = {
    "google-t5/t5-small": "spiece.model",
    "FacebookAI/xlm-roberta-base": "sentencepiece.bpe.model",
    "albert/albert-base-v2": "spiece.model",
}
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "vocab.*", "merges.txt", "special_tokens_map.json"]
RUNS = ["a", " ", "\n", "7", ".", "é", "日", "😀", "\u0301"]


def documents(text, size=4000):
    return [text[i : i + size] for i in range(0, len(text), size)]


def read_all(*patterns):
    return "".join(path.read_text() for pattern in patterns for path in sorted(Path().glob(pattern)))


def characters():
    """The emoji, and every character whose category is that of Unicode 3.2, on which all tables agree."""
    old, new = unicodedata.ucd_3_2_0.category, unicodedata.category
    known = [c for c in map(chr, range(0x30000)) if old(c) == new(c) and new(c) not in ("Cn", "Cs", "Co")]
    known += map(chr, range(0x1F300, 0x1FB00))
    return [" ".join(f"a{c}1" for c in known[i : i + 16]) for i in range(0, len(known), 16)]


def compare(program, name, reference, paths, texts, folder):
    is_model = isinstance(reference, bytes)  # SentencePiece's
    expected = pieces.expect(reference, texts) if is_model else {"cases": cases.expect(reference, texts)}
    (folder / "cases.json").write_text(json.dumps({"texts": texts} | expected))
    passed = True
    for path in paths:
        run = subprocess.run([program, "run", "tests/tokenizer/published.lua", path, folder / "cases.json"])
        count = sum(len(case["ids"]) for case in expected["cases"])
        print(
            f"{'FAIL' if run.returncode else 'ok  '} {name}, {path.name}: {len(texts)} texts, {count} ids", flush=True
        )
        passed &= run.returncode == 0
    return passed


def check_pieces(args, prose, texts, folder):
    """The whole of the prose is one text too, since the library's sums lose precision as they grow."""
    models = {name: Path(hf_hub_download(name, file)).read_bytes() for name, file in SENTENCEPIECE.items()}
    trained = pieces.train_all(prose.splitlines() + cases.TEXTS[1:4], 2000, folder, nfkc=True)
    models |= {f"trained {name}": model for name, model in trained.items()}
    results, path = [], folder / "alone.model"
    for name, model in models.items():
        path.write_bytes(model)
        results.append(compare(args.program, name, model, [path], pieces.TEXTS + texts + [prose], folder))
    return results


def check_export(args, flags, texts, home):
    """Trains for a step. AutoTokenizer must then make of the export what we make of it."""
    sizes = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 32 --train-iters 1 --eval-iters 0"
    train = ["run", *flags, *sizes.split(), "--data-path", "docs/tokenizers.md", "--save", home / "save"]
    for command in train, ["convert", home / "save", home / "export", "--to", "hf"]:
        subprocess.run([args.program, *command], check=True, stdout=subprocess.DEVNULL)
    theirs = AutoTokenizer.from_pretrained(home / "export")
    if "user.model" in flags[-1]:  # `tokenizers` cannot keep a user-defined piece from the normalizer
        texts = [text for text in texts if "ﬁ" not in text]
    elif "suffix.model" in flags[-1]:  # nor put a suffix after a text that the normalizer has emptied
        texts = [text for text in texts if text != "\x07"]
    has_ties = flags[-1].endswith("yuan")  # Unigram's runs of spaces, which it sums in double precision
    expected = [{"ids": theirs.encode(text), "in_any_order": has_ties and "    " in text} for text in texts]
    (home / "cases.json").write_text(json.dumps({"texts": texts, "cases": expected}))
    run = subprocess.run([args.program, "run", "tests/tokenizer/published.lua", home / "export", home / "cases.json"])
    print(f"{'FAIL' if run.returncode else 'ok  '} export of {' '.join(flags)}: {len(texts)} texts", flush=True)
    return run.returncode == 0


def check_exports(args, prose, folder):
    texts, home = pieces.TEXTS + documents(prose[:40000], 200), "tests/tokenizer/fixtures/pieces"
    jobs = [
        f"pretrain_gpt --tokenizer {home}/{name}.model" for name in ("llama", "unigram", "user", "suffix", "bare")
    ] + [
        f"pretrain_gpt --tokenizer-type Llama2Tokenizer --tokenizer-model {home}/llama.model",
        f"pretrain_gpt --tokenizer-type SentencePieceTokenizer --tokenizer-model {home}/user.model",
        f"pretrain_gpt --tokenizer-type YuanTokenizer --tokenizer-model-path {home}/yuan",
    ]
    return [check_export(args, job.split(), texts, Path(tempfile.mkdtemp(dir=folder))) for job in jobs]


def check(args, prose, published, folder):
    short = cases.TEXTS + cases.jumble(2000, seed=1)
    texts = short + documents(prose) + documents(read_all("vm/*/*.c", "stdlib/*.lua", "tests/*/*.py")) + characters()
    texts += [run * args.run for run in RUNS] + [c * n for c in "-.=0a!*_ " for n in range(1, 60)]
    results = check_pieces(args, prose, texts, folder) + check_exports(args, prose, folder)
    for name, home in published.items():
        paths = [home / file for file in ("tokenizer.json", "vocab.json", "vocab.txt") if (home / file).exists()]
        if name not in PUBLISHED[:2]:  # their plain files leave out which tokens are special
            paths = paths[:1]
        reference = AutoTokenizer.from_pretrained(home).backend_tokenizer
        results.append(compare(args.program, name, reference, paths, texts, folder))
    trained = cases.train_all(prose.splitlines(keepends=True) + cases.TEXTS[1:4], 2000, folder)
    others = [(name, tokenizer, texts) for name, tokenizer in trained.items()]
    others += [(name, cases.vary(trained[base], fields), short) for name, (base, fields) in cases.variants().items()]
    for name, tokenizer, its_texts in others:
        path = folder / "tokenizer.json"
        tokenizer.save(str(path))
        results.append(
            compare(args.program, f"trained {name}", Tokenizer.from_file(str(path)), [path], its_texts, folder)
        )
    return all(results)


def time_theirs(path, corpus):
    """In a process of its own, since the library reads its thread count once. Each try starts with an empty cache."""
    texts, best = Path(corpus).read_bytes().decode().split("\0"), float("inf")
    for _ in range(3):
        tokenizer = Tokenizer.from_file(path)
        start = time.perf_counter()
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        best = min(best, time.perf_counter() - start)
    print(best, sum(map(len, encodings)))


def speed(args, prose, published, folder):
    paths = {}
    for name, home in list(published.items())[:4]:  # saved again, since an older file does not name its model's type
        paths[name] = folder / f"published-{len(paths)}.json"
        Tokenizer.from_file(str(home / "tokenizer.json")).save(str(paths[name]))
    for make in cases.llama2, cases.llama3:
        paths[f"trained {make.__name__}"] = folder / f"{make.__name__}.json"
        make(prose.splitlines(keepends=True), 8000).save(str(folder / f"{make.__name__}.json"))
    corpus = folder / "corpus"
    corpus.write_text("\0".join(documents(prose + read_all("vm/*/*.c", "stdlib/*.lua"))))
    megabytes, passed = corpus.stat().st_size / 1e6, True
    print(f"{megabytes:.2f} MB in documents of 4,000 characters; MB/s, the best of 3 tries")
    print(f"{'tokenizer':38} threads  moonshard  tokenizers  ratio")
    for name, path in paths.items():
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            env = os.environ | {"OMP_NUM_THREADS": str(threads), "RAYON_NUM_THREADS": str(threads)}
            env["TOKENIZERS_PARALLELISM"] = "true"
            commands = [args.speed, path, corpus], [sys.executable, __file__, "--time", path, corpus]
            ours, theirs = (list(map(float, subprocess.check_output(c, env=env).split())) for c in commands)
            assert ours[1] == theirs[1], "the two made different numbers of tokens"
            rates = megabytes / ours[0], megabytes / theirs[0]
            print(f"{name:38} {threads:7} {rates[0]:10.1f} {rates[1]:11.1f} {rates[0] / rates[1]:6.1f}", flush=True)
            passed &= rates[0] >= rates[1]
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/moonshard")
    parser.add_argument("--text", type=Path, help="prose, such as Shakespeare (the docs)")
    parser.add_argument("--run", type=int, default=20000, help="the length of the runs of equal characters")
    parser.add_argument("--speed", metavar="PROGRAM", help="tests/tokenizer/speed_main.c, built")
    parser.add_argument("--time", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time:
        return time_theirs(*args.time)
    prose = args.text.read_text() if args.text else read_all("docs/*.md")
    published = {name: Path(snapshot_download(name, allow_patterns=FILES)) for name in PUBLISHED}
    with tempfile.TemporaryDirectory() as folder:
        return 0 if (speed if args.speed else check)(args, prose, published, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
