"""Trains the tiny tokenizers in fixtures/, and records what the `tokenizers` library gives with them.

Run it with the packages in requirements.txt. Training breaks ties at random, and other tests use these tokenizers, so
one that exists is kept. Remove its file to have it trained again.
"""

import json
import tempfile
from pathlib import Path

import cases
from tokenizers import Tokenizer

FIXTURES = Path(__file__).parent / "fixtures"
PROSE = """Moonshard trains neural networks across many processes from a Lua script. The model is written once, as if
for one device, and passes turn it into the program that one rank runs. A tokenizer cuts the text into words, and then
the words into tokens that the model knows... Nothing is lost: the same text gives the same ids on every rank."""


def line(value):
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n"


def main():
    with tempfile.TemporaryDirectory() as folder:
        trained = cases.train_all(PROSE.splitlines() * 3 + cases.TEXTS[1:4] + cases.TEXTS[6:7], 80, Path(folder))
    lines = [line(cases.TEXTS)]
    for name, tokenizer in trained.items():
        path = FIXTURES / f"{name}.json"
        if not path.exists():
            spec = json.loads(tokenizer.to_str())
            if name in ("gpt2", "llama2"):  # the older spelling
                spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
            path.write_text(line(spec))
        trained[name] = Tokenizer.from_file(str(path))
        lines.append(line({"name": name, "base": name, "cases": cases.expect(trained[name], cases.TEXTS)}))
    for name, (base, fields) in cases.variants().items():
        expected = cases.expect(cases.vary(trained[base], fields), cases.TEXTS)
        if "decoder" not in fields:
            expected = [{"ids": case["ids"]} for case in expected]
        lines.append(line({"name": name, "base": base, "fields": fields, "cases": expected}))
    (FIXTURES / "expected.jsonl").write_text("".join(lines))
    for name in "gpt2", "bert":
        (FIXTURES / name).mkdir(exist_ok=True)
        trained[name].model.save(str(FIXTURES / name))


if __name__ == "__main__":
    main()
