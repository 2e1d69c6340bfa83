"""Checks published models, exports and the converter's memory against transformers. Run it as `make test-published`."""

import json
import pathlib
import shutil
import subprocess
import sys
import tempfile

import hf_families
import huggingface_hub
import megatron_oracle
import peft
import safetensors.torch
import torch
import transformers

HERE = pathlib.Path(__file__).parent
PROGRAM = sys.argv[1]
MODELS = {"openai-community/gpt2": (1, 2), "HuggingFaceTB/SmolLM2-135M-Instruct": (1, 3)}
# The class that takes all of each one's weights.
ENCODERS = {
    "google-bert/bert-base-uncased": "BertForPreTraining",
    "sentence-transformers/all-MiniLM-L6-v2": "BertModel",
    "google-t5/t5-small": "T5ForConditionalGeneration",
    "google/flan-t5-small": "T5ForConditionalGeneration",
}
FILES = ["config.json", "generation_config.json", "model.safetensors", "*token*.json", "vocab.*", "merges.txt"]
SENTENCE = "The moon has no light of its own, and yet 3,474 km of it shine on every café in Zürich. "
TEXT = SENTENCE + (
    "Sailors once read the tides from its face, and farmers sowed by it. When the first probes went round the far "
    "side, they found highlands where everyone had expected seas. Why should one half differ so much from the other? "
    "The crust is thicker there, so less lava ever reached the surface, but nobody is certain how it came to be so."
)
SEQUEL = (
    " Twelve people have walked there, the last of them in December 1972. They left mirrors behind, and observatories "
    "still bounce lasers off them. The round trip takes two and a half seconds, and grows a little longer each year."
)
GERMAN = (
    "Der Mond hat kein eigenes Licht, und doch scheint er auf jedes Café in Zürich. Seeleute lasen einst die Gezeiten "
    "an ihm ab, und Bauern säten nach ihm. Als die ersten Sonden seine Rückseite umflogen, fanden sie Hochland, wo "
    "alle Meere erwartet hatten. Warum sollte sich eine Hälfte so sehr von der anderen unterscheiden? Die Kruste ist "
    "dort dicker, also erreichte weniger Lava die Oberfläche, aber niemand weiß sicher, wie es dazu kam. Zwölf "
    "Menschen sind dort gewesen, die letzten im Dezember 1972. Sie ließen Spiegel zurück, auf die Sternwarten noch "
    "heute Laser richten. Der Weg hin und zurück dauert zweieinhalb Sekunden und wird jedes Jahr etwas länger."
)
TOLERANCE = 1e-3


def compare(label, got, expected):
    error = (got - expected).abs().max().item() if got.shape == expected.shape else float("nan")
    print(f"{label}: differ by {error:.1e}", flush=True)
    assert error <= TOLERANCE


def logits_of(folder, tokens, dtype=torch.float32):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model(tokens).logits


def peak_bytes(*words):
    """By way of GNU time, since a child of this process would start with this one's peak."""
    done = subprocess.run(["time", "-f", "%M", PROGRAM, *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return 1024 * int(done.stderr.split()[-1])


def convert(label, source, folder, kind, largest, *options):
    extra = peak_bytes("convert", source, folder, "--to", kind, *options) - peak_bytes("convert", "--help")
    print(f"{label} to {kind}: {extra / 2**20:.0f} MiB extra; the largest tensor has {largest / 2**20:.0f}", flush=True)
    assert extra <= largest
    return folder


def check_published(name, layouts, work):
    folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(TEXT).input_ids
    tokens = torch.tensor([ids, tokenizer(SENTENCE * 8).input_ids[: len(ids)]])
    (work / "tokens.json").write_text(json.dumps({"tokens": tokens.tolist()}))
    # On repeated text GPT-2 magnifies rounding past TOLERANCE, transformers' own too. That is reported, not checked.
    expected, exact = logits_of(folder, tokens), logits_of(folder, tokens[1:], torch.float64)[0]
    print(f"{name}, repeated text: transformers' float32 is {(expected[1] - exact).abs().max():.1e} from its float64")
    for tp in layouts:
        words = ["run", "-n", tp, HERE / "logits.lua", folder, work / "tokens.json", work / "logits", work / f"tp{tp}"]
        subprocess.run([PROGRAM, *map(str, words)], check=True)
        got = safetensors.torch.load_file(work / "logits")["logits"]
        compare(f"{name} on tp = {tp}, {len(ids)} tokens", got[0], expected[0])
        errors = [(got[1] - reference).abs().max() for reference in (expected[1], exact)]
        print(f"  repeated text: {errors[0]:.1e} from its float32, {errors[1]:.1e} from its float64")
    largest = max(t.nbytes for t in safetensors.torch.load_file(folder / "model.safetensors").values())
    ours = convert(name, folder, work / "ours", "moonshard", largest)
    back = convert("that", ours, work / "back", "hf", largest, "--max-shard-size", "100MB")
    for label, export in {f"from tp = {layouts[-1]}": work / f"tp{layouts[-1]}", "in shards": back}.items():
        compare(f"{name} exported {label}", logits_of(export, tokens), expected)
        assert transformers.AutoTokenizer.from_pretrained(export)(TEXT).input_ids == ids


def check_adapter(name, work):
    """A random adapter on every linear and on the tied head, beside the model."""
    folder = shutil.copytree(huggingface_hub.snapshot_download(name, allow_patterns=FILES), work / "model")
    tokens = torch.tensor([transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=r".*(_proj|c_attn|c_fc|lm_head)")).eval()
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            parameter.normal_(std=0.02)
    model.save_pretrained(folder, save_embedding_layers=False)
    peak_bytes("convert", folder, work / "merged", "--to", "hf")
    compare(f"{name} with an adapter, exported", logits_of(work / "merged", tokens), model(tokens).logits)


def encoder_batch(tokenizer, is_t5):
    """Two rows, of which the second is mostly padding. BERT's are pairs, and T5's are longer than its last bucket."""
    if is_t5:
        given = tokenizer([f"translate English to German: {text}" for text in (TEXT + SEQUEL, SENTENCE)], padding=True)
        targets = tokenizer([GERMAN, GERMAN[:78]], padding=True).input_ids
        own = {"decoder_tokens": [[tokenizer.pad_token_id, *row[:-1]] for row in targets]}
        assert min(len(given.input_ids[0]), len(targets[0])) > 128
    else:
        given = tokenizer([TEXT, "The [MASK] has no light."], [SEQUEL, "Sailors read the tides."], padding=True)
        own = {"types": given.token_type_ids}
    return {"tokens": given.input_ids, "mask": given.attention_mask} | own


def check_encoder(name, architecture, work):
    folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = encoder_batch(tokenizer, architecture.startswith("T5"))
    (work / "batch.json").write_text(json.dumps(rows))
    batch = {feed: torch.tensor(value) for feed, value in rows.items()}
    _, expected = hf_families.run(folder, batch, architecture)
    print(name, {feed: list(value.shape) for feed, value in batch.items()})
    for tp in (1, 2):
        words = ["run", "-n", tp, HERE / "logits.lua", folder, work / "batch.json", work / "out", work / f"tp{tp}"]
        subprocess.run([PROGRAM, *map(str, words)], check=True)
        got = safetensors.torch.load_file(work / "out")
        for key, value in expected.items():
            compare(f"{name} on tp = {tp}, {key}", got[key], value)
    for key, value in hf_families.run(work / "tp2", batch)[1].items():
        compare(f"{name} exported from tp = 2, {key}", value, expected[key])
    assert transformers.AutoTokenizer.from_pretrained(work / "tp2")(TEXT).input_ids == tokenizer(TEXT).input_ids


def check_family_fixtures(work):
    for name, case in json.loads((HERE / "fixtures" / "outputs.json").read_text()).items():
        if not name.startswith(("megatron-bert", "megatron-t5")):  # no class of transformers holds those
            peak_bytes("convert", HERE / "fixtures" / name, work / name, "--to", "hf")
            _, got = hf_families.run(work / name, {feed: torch.tensor(rows) for feed, rows in case["batch"].items()})
            for key, row in case["outputs"].items():
                compare(f"{name} exported, {key}", got[key][0], torch.tensor(row))
    ids = transformers.AutoTokenizer.from_pretrained(work / "hf-bert")("Moons moon").input_ids
    assert [hf_families.WORDS[i] for i in ids] == ["[CLS]", "Moon", "##s", "moon", "[SEP]"]


def check_fixtures(work):
    expected = json.loads((HERE / "fixtures" / "logits.json").read_text())
    tokens = torch.tensor(expected.pop("tokens"))
    del expected["megatron-swiglu"]  # no class of transformers holds it
    for name, logits in expected.items():
        heads = ["--num-attention-heads", megatron_oracle.HEADS] if name.endswith(".pt") else []
        peak_bytes("convert", HERE / "fixtures" / name, work / name, "--to", "hf", *heads)
        compare(f"{name} exported", logits_of(work / name, tokens)[0], torch.tensor(logits))


def check_large_megatron(work):
    sizes = {"WIDTH": 1024, "HEADS": 16, "HEAD": 64, "HIDDEN": 4096, "VOCABULARY": 50432, "DEVIATION": 0.03}
    vars(megatron_oracle).update(sizes)
    case = megatron_oracle.Case(3.0, "new", megatron_oracle.FUSED, tp=2, stages=(2, 2))
    tokens = torch.tensor([[50000, 3, 25216, 17]])
    expected = megatron_oracle.make(work / "megatron", case, tokens[0])
    folder = convert("Megatron, tp = 2 x pp = 2,", work / "megatron", work / "hf", "hf", 50432 * 1024 * 2)
    compare("that", logits_of(folder, tokens)[0], expected)


def main():
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    checks = [(check_fixtures,), (check_family_fixtures,), (check_large_megatron,)]
    checks += [(check_published, *model) for model in MODELS.items()]
    checks += [(check_adapter, name) for name in MODELS]
    checks += [(check_encoder, *model) for model in ENCODERS.items()]
    for check, *arguments in checks:
        with tempfile.TemporaryDirectory() as work:
            check(*arguments, pathlib.Path(work))
    print("passed")


if __name__ == "__main__":
    main()
