"""Records in fixtures/folders.jsonl what transformers' AutoTokenizer makes of folders around the tiny tokenizers.

A folder's file is a JSON object, or the name of a fixture to copy. Run it with the packages in requirements.txt.
"""

import json
import random
import shutil
import struct
import tempfile
from pathlib import Path

from tokenizers import Tokenizer, models
from transformers import AutoTokenizer

FIXTURES = Path(__file__).parent / "fixtures"
TEXTS = [
    "The model",
    " the text",
    "  two  12 \n",
    "<s>the</s>text <s> is</s> cut",
    "Café Ünï 日本 e\u0301",
    "a<|endoftext|>b [MASK] <mask> c<extra_id_1> <extra_id_0>",
    "<new> the<pad> <tool> x<other> <eos>▁<EOT>",
    "-------",
]


def token(content, **flags):
    plain = dict.fromkeys(["lstrip", "rstrip", "normalized", "single_word"], False)
    return {"content": content} | plain | flags


def folder(vocabulary, model_type, tokenizer_class=None, more=None, **settings):
    files = {"config.json": {"model_type": model_type}}
    if vocabulary.endswith(".json"):
        files["tokenizer.json"] = vocabulary
    else:
        files |= {path.name: f"{vocabulary}/{path.name}" for path in sorted((FIXTURES / vocabulary).iterdir())}
    if tokenizer_class:
        settings["tokenizer_class"] = tokenizer_class
    return files | {"tokenizer_config.json": settings} | (more or {})


def llama2(name="LlamaTokenizer", **settings):
    return folder("llama2.json", "llama", name, **settings)


def decoder(**by_id):
    return {key[1:]: value for key, value in by_id.items()}


LLAMAS = decoder(_0=token("<unk>", special=True), _1=token("<s>", special=True), _2=token("</s>", special=True))
OLDER = {"__type": "AddedToken"} | token("</s>", normalized=True, rstrip=True)


def ties():
    """Cuts of dashes that tie but for the last bit, in which `tokenizers` and Python read these scores apart."""
    rng, spec = random.Random(0), json.loads((FIXTURES / "t5.json").read_text()) | {"normalizer": None}
    spec["added_tokens"].pop()
    while True:
        scores = [-struct.unpack("f", struct.pack("f", rng.uniform(3, 9)))[0] for _ in range(3)]
        vocab = list(zip(["<pad>", "</s>", "<unk>", "▁", "-", "---"], [0.0, 0.0, 0.0, *scores], strict=True))
        spec["model"]["vocab"] = vocab
        parsed = Tokenizer.from_str(json.dumps(spec))
        ids = parsed.encode("-" * 7).ids
        parsed.model = models.Unigram(vocab, 2)
        if parsed.encode("-" * 7).ids != ids:
            return {"tokenizer.json": spec}


TIES = ties()
FOLDERS = {
    "Llama 2": llama2(legacy=False, add_bos_token=True, add_eos_token=False, added_tokens_decoder=LLAMAS),
    "Llama 2, silent on legacy": llama2("LlamaTokenizerFast", eos_token=OLDER, pad_token=None),
    "Llama 2, legacy": llama2(legacy=True),
    "Llama 2, no space": llama2(add_prefix_space=False),
    "Llama 2, whose template holds over its settings": llama2(add_bos_token=False, add_eos_token=True),
    "Llama 2, split": llama2(split_special_tokens=True, added_tokens_decoder=LLAMAS | decoder(_400=token("<new>"))),
    "Llama 2 as it stands": llama2("PreTrainedTokenizerFast", legacy=False, add_prefix_space=False),
    "Llama 2 with no class": llama2(None),
    "new tokens take the next ids": llama2(
        added_tokens_decoder=LLAMAS | decoder(_407=token("<tool>", lstrip=True), _401=token("<other>", rstrip=True)),
        pad_token="<pad>",
        additional_special_tokens=["<new>"],
    ),
    "special_tokens_map.json holds over an older config": llama2(
        eos_token="</s>",
        more={
            "special_tokens_map.json": {"eos_token": "<s>", "pad_token": token("<pad>", rstrip=True)},
            "added_tokens.json": {"<tool>": 400},
        },
    ),
    "but not over a newer": llama2(
        added_tokens_decoder=LLAMAS,
        more={"special_tokens_map.json": {"eos_token": "<s>"}, "added_tokens.json": {"<tool>": 400}},
    ),
    "Code Llama": llama2("CodeLlamaTokenizer"),
    "Gemma": llama2("GemmaTokenizer", eos_token="</s>"),
    "bytes under Llama's class": folder("llama3.json", "llama", "LlamaTokenizerFast", eos_token="</s>"),
    "Llama 3 with more tokens": folder(
        "llama3.json",
        "llama",
        "PreTrainedTokenizerFast",
        added_tokens_decoder=decoder(_338=token("<mask>", special=True, rstrip=True), _341=token("<other>")),
        extra_special_tokens={"image_token": "<new>"},
        pad_token="<pad>",
    ),
    "GPT-2's class drops a pattern": folder("llama3.json", "llama", "GPT2Tokenizer", eos_token="</s>"),
    "Qwen 2": folder("llama3.json", "llama", "Qwen2Tokenizer", eos_token="<mask>", unk_token=None),
    "GPT-NeoX": folder("llama3.json", "llama", "GPTNeoXTokenizer", eos_token="</s>"),
    "RoBERTa": folder("llama3.json", "roberta", "RobertaTokenizer", add_prefix_space=True),
    "GPT-2 with a space": folder("gpt2.json", "gpt2", add_prefix_space=True),
    "GPT-2's files with a beginning": folder(
        "gpt2", "gpt2", "GPT2Tokenizer", add_bos_token=True, eos_token="the", more={"added_tokens.json": {"<new>": 336}}
    ),
    "BERT, cased": folder("bert.json", "bert", do_lower_case=False, strip_accents=True),
    "BERT's class": folder("bert.json", "bert", "BertTokenizerFast", tokenize_chinese_chars=False, cls_token="[MASK]"),
    "BERT's file": folder("bert", "bert", "DistilBertTokenizer", do_lower_case=False, extra_special_tokens=["<new>"]),
    "T5": folder("t5.json", "t5", "T5Tokenizer", extra_ids=2),
    "T5, whose ties go by exact scores": folder("t5.json", "t5", "T5Tokenizer", extra_ids=0, more=TIES),
    "T5 with no class": folder("t5.json", "t5", extra_ids=0, more=TIES),
    "Unigram as it stands": folder("t5.json", "t5", "PreTrainedTokenizerFast", more=TIES),
    "XLM-RoBERTa": folder("t5.json", "xlm-roberta", "XLMRobertaTokenizer", add_prefix_space=False),
}


def record(files):
    with tempfile.TemporaryDirectory() as path:
        for name, content in files.items():
            if isinstance(content, str):
                shutil.copy(FIXTURES / content, Path(path, name))
            else:
                Path(path, name).write_text(json.dumps(content))
        tokenizer = AutoTokenizer.from_pretrained(path)
    ids = [tokenizer.encode(text) for text in TEXTS]
    decoded = tokenizer.decode(ids[1] + ids[3], skip_special_tokens=True)
    return {"files": files, "size": len(tokenizer), "eos": tokenizer.eos_token_id, "ids": ids, "decoded": decoded}


def main():
    lines = [TEXTS] + [{"name": name} | record(files) for name, files in FOLDERS.items()]
    text = "".join(json.dumps(line, ensure_ascii=False, separators=(",", ":")) + "\n" for line in lines)
    (FIXTURES / "folders.jsonl").write_text(text)


if __name__ == "__main__":
    main()
