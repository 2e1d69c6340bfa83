"""Texts and tokenizers for the comparisons, and what the `tokenizers` library makes of them."""

import base64
import io
import json
import random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

TEXTS = [
    "",
    "To be, or not to be: that's the question. I'LL do not think 'tis nobler , isn't it ?\n",
    "static int f(char *p) {\r\n\treturn p[0] == '\\n' ? 1234567 : -3.5e10; /* a_b */\n}\n\n\n"
    'def g():\n    x = "y"\n',
    "Ça déjà vu, naïve Ångström; STRASSE straße İstanbul ΟΔΥΣΣΕΥΣ Tiếng Việt e\u0301 a\u0323\u0302 o\u0302\u0323",
    "日本語のテキスト、中文。한국어 \u1112\u1161\u11ab ｶﾞＡＢ１２ ㍿ ﬁ ½ x² नमस्ते مرحبا ١٢٣ 𠀀",
    "😀 👩\u200d👩\u200d👧 👍🏽🇫🇷🇯🇵 ❤\ufe0f 1\ufe0f\u20e3!",
    "  two  spaces   \t\ttabs \n \n\n\u00a0\u3000\u2028\u180e\u0085 end    ",
    "nul\x00 bell\x07 soft\u00adhyphen \ufeffmark \ufffd ▁ Ġ ## ##ing <0x41>",
    "<s>a</s> <s> b </s>c<|endoftext|> <|endoftext|d [CLS][SEP] [cls] x <mask> y<unk><extra_id_0>",
    "the Newword newword, newwords <tool>  <tool>x</tool> ",
    "." * 37 + " " + "a" * 120 + " " + "=" * 11,
]

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def jumble(count, seed):
    """Short texts made of random bits of TEXTS."""
    rng, source = random.Random(seed), "".join(TEXTS[:-1])
    bits = [source[i : i + n] for i in range(len(source)) for n in (1, 1, 3)] + source.split() + [" "] * 200
    return ["".join(rng.choices(bits, k=rng.randint(1, 12))) for _ in range(count)]


def expect(tokenizer, texts):
    """For each text: its ids with the template, and their text. Other results are listed where they differ."""
    cases = []
    for text in texts:
        ids = tokenizer.encode(text).ids
        case = {"ids": ids, "decoded": tokenizer.decode(ids, skip_special_tokens=False)}
        if tokenizer.decode(ids) != case["decoded"]:
            case["without_special"] = tokenizer.decode(ids)
        if "<" in text or "[" in text:
            tokenizer.encode_special_tokens = True
            case["as_text"] = tokenizer.encode(text, add_special_tokens=False).ids
            tokenizer.encode_special_tokens = False
        cases.append(case)
    return cases


def edited(tokenizer, edit):
    spec = json.loads(tokenizer.to_str())
    edit(spec)
    return Tokenizer.from_str(json.dumps(spec))


def byte_level(corpus, size, pre_tokenizer, special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=256 + size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens(special)
    return tokenizer


def gpt2(corpus, size):
    return byte_level(corpus, size, pre_tokenizers.ByteLevel(add_prefix_space=False), ["<|endoftext|>"])


def llama3(corpus, size):
    words = pre_tokenizers.Split(Regex(LLAMA3_WORDS), "isolated")
    steps = [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    tokenizer = byte_level(
        corpus, size, pre_tokenizers.Sequence(steps), ["<s>", "</s>", AddedToken("<mask>", lstrip=True)]
    )
    tokenizer.add_tokens([AddedToken("<tool>", rstrip=True), AddedToken("newword", single_word=True)])
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])

    def edit(spec):  # without its last merges, some words are reached only by ignore_merges
        spec["model"].update(ignore_merges=True, merges=spec["model"]["merges"][: -size // 4])

    return edited(tokenizer, edit)


def llama2(corpus, size):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *BYTE_TOKENS]
    trainer = trainers.BpeTrainer(vocab_size=320 + size, limit_alphabet=60, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return edited(tokenizer, lambda spec: spec.update(added_tokens=spec["added_tokens"][:3]))


def bert(corpus, size):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    trainer = trainers.WordPieceTrainer(vocab_size=200 + size, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def charsmap(folder):
    """A small precompiled normalizer, made by SentencePiece from rules of our own."""
    import sentencepiece
    from sentencepiece import sentencepiece_model_pb2

    rules = {"\t": " ", "\n": " ", "\u00a0": " ", "\x07": "", "ﬁ": "fi", "Ａ": "A", "e\u0301": "é", "ｶﾞ": "ガ", "²": "2"}
    path, model = folder / "rules.tsv", io.BytesIO()
    path.write_text("".join("\t".join(" ".join(f"{ord(c):X}" for c in s) for s in r) + "\n" for r in rules.items()))
    options = {"model_type": "char", "vocab_size": 8, "normalization_rule_tsv": str(path), "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS[1:2]), model_writer=model, **options)
    table = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue()).normalizer_spec.precompiled_charsmap
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}


def t5(corpus, size, normalizer):
    tokenizer = edited(Tokenizer(models.Unigram()), lambda spec: spec.update(normalizer=normalizer))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    special = ["<pad>", "</s>", "<unk>"]
    trainer = trainers.UnigramTrainer(
        vocab_size=150 + size, unk_token="<unk>", special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_special_tokens(["<extra_id_0>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def variants():
    """name -> (base, the fields of its tokenizer.json to replace). Between them they use every component."""

    def sequence(key, *steps):
        return {"type": "Sequence", key: [{"type": s} if isinstance(s, str) else s for s in steps]}

    def split(pattern, behavior, invert=False):
        return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": invert}

    def metaspace(scheme, cut):
        return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": cut}

    def before_bytes(*steps, prefix=True, regex=False):  # the prefix shows where each piece starts
        last = {"type": "ByteLevel", "add_prefix_space": prefix, "use_regex": regex, "trim_offsets": True}
        return "gpt2", {"pre_tokenizer": sequence("pretokenizers", *steps, last)}

    def normalized(*steps):
        return "gpt2", {"normalizer": sequence("normalizers", *steps)}

    strip = {"type": "Strip", "strip_left": True, "strip_right": True}
    squeeze = {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "_"}
    dropping = sequence("normalizers", "Nmt", strip, {"type": "Replace", "pattern": {"String": "T"}, "content": ""})
    scores = {"▁": -2.0, "=": -5.129043102264404, "===": -12.130167007446289}  # the library misreads the last by a bit
    ties = [[token, scores.get(token, 0.0)] for token in ("<pad>", "</s>", "<unk>", *scores)]
    cased = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": False, "lowercase": False}
    roberta = {
        "type": "RobertaProcessing",
        "sep": ["a", 5],
        "cls": ["b", 7],
        "trim_offsets": True,
        "add_prefix_space": False,
    }
    found = {
        "smollm": before_bytes({"type": "Digits", "individual_digits": True}, prefix=False, regex=True),
        "bloom": before_bytes(split(r" ?[^(\s|[.,!?…。，、।۔،])]+", "Isolated")),
        "numbers": before_bytes({"type": "Digits", "individual_digits": False}, "Punctuation"),
        "words": before_bytes("Whitespace"),
        "delimiter": before_bytes({"type": "CharDelimiterSplit", "delimiter": "e"}),
        "empty matches": before_bytes(split(r"(?=[A-Z])|\d*$", "Isolated")),
        "roberta": ("gpt2", {"post_processor": roberta, "decoder": None}),
        "nfc": normalized("NFC", strip),
        "nfkc": normalized("Nmt", "NFKC", squeeze),
        "nfd": normalized("NFD", "Lowercase"),
        "nfkd": normalized("NFKD", "StripAccents"),
        "bytes first": ("gpt2", {"normalizer": {"type": "ByteLevel"}, "pre_tokenizer": None}),
        "mistral": ("llama2", {"normalizer": None, "pre_tokenizer": metaspace("first", False)}),
        "stripped first": ("llama2", {"normalizer": dropping, "pre_tokenizer": metaspace("first", True)}),
        "near ties": ("t5", {"added_tokens": [], "model": {"vocab": ties}}),
        "unprefixed": ("t5", {"pre_tokenizer": metaspace("never", True), "decoder": metaspace("never", True)}),
        "fused unknowns": ("llama2", {"model": {"byte_fallback": False}}),
        "unknowns": ("llama2", {"model": {"byte_fallback": False, "fuse_unk": False}}),
        "cased": ("bert", {"normalizer": cased, "decoder": {"type": "BPEDecoder", "suffix": "##"}}),
    }
    for behavior in "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous":
        found[behavior] = before_bytes(split(r"[\se]", behavior))
        found["inverted " + behavior] = before_bytes(split(r"\w", behavior, True))
    return found


def vary(tokenizer, fields):
    return edited(tokenizer, lambda spec: spec.update(fields, model=spec["model"] | fields.get("model", {})))


def affixed(corpus, size):
    """BPE that marks the later tokens of a word and its end, with an added token that is matched once normalized."""
    marks = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", **marks))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.WhitespaceSplit()
    trainer = trainers.BpeTrainer(
        vocab_size=200 + size, limit_alphabet=40, special_tokens=["<unk>"], show_progress=False, **marks
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_tokens(["newword"])
    tokenizer.decoder = decoders.BPEDecoder()
    return tokenizer


def unigram_with_bytes(unigram):
    def edit(spec):
        spec["added_tokens"] = spec["added_tokens"][:3]
        spec["model"]["vocab"] += [[token, 0.0] for token in BYTE_TOKENS]
        spec["model"]["byte_fallback"] = True

    return edited(unigram, edit)


def train_all(corpus, size, folder):
    """One tokenizer of each family. `size` is about how many tokens of several characters each has."""
    found = {make.__name__: make(corpus, size) for make in (gpt2, llama3, llama2, bert, affixed)}
    found["t5"] = t5(corpus, size, charsmap(folder))
    found["unigram"] = unigram_with_bytes(found["t5"])
    return found
