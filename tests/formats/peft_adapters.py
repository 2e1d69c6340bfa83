"""Writes fixtures/peft: random adapters for the other fixtures, and the logits that PEFT gives with each.

make_fixtures.py runs this, and `python tests/formats/peft_adapters.py` runs it alone.
"""

import json
import pathlib
import shutil

import hf_families
import megatron_families
import peft
import safetensors.torch
import torch
import transformers

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"v_proj": 3},
    "alpha_pattern": {r"^model\.layers\.1\..*\.q_proj": 1, r"layers.\d+.mlp.(up|down)_proj": 9, "proj": 50},
}

# The model of each adapter, and its LoraConfig.
CASES = {
    "gpt2": ("hf-gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wpe"], "bias": "all"}),
    "gpt2-head": ("hf-gpt2-legacy", {"target_modules": ["lm_head"], "modules_to_save": ["ln_f"]}),
    "gpt2-grown": ("hf-gpt2", {"target_modules": ["c_attn"]}),
    "llama": ("hf-llama", {"target_modules": "all-linear", **PATTERNS}),
    "llama-table": ("hf-llama-tied", {"target_modules": ["embed_tokens"]}),
    "llama-tied": ("hf-llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "llama-copy": ("hf-llama-tied", {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"]}),
    "llama-tied-copy": (
        "hf-llama-tied",
        {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "bert": ("hf-bert-old", {"target_modules": ["query", "word_embeddings"], "modules_to_save": ["cls"]}),
    "t5": ("hf-t5", {"target_modules": ["q", "wo", "lm_head"]}),
}
CLASSES = {"hf-bert-old": transformers.BertForMaskedLM, "hf-t5": transformers.T5ForConditionalGeneration}


def base_model(name, base):
    model = CLASSES.get(base, transformers.AutoModelForCausalLM).from_pretrained(FIXTURES / base, dtype=torch.float32)
    if name.endswith("grown"):
        model.resize_token_embeddings(25, mean_resizing=False)
    return model


def with_peft(folder, base, options, batch):
    model = peft.get_peft_model(base_model(folder.name, base), peft.LoraConfig(r=2, lora_alpha=3, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.2 * torch.randn_like(parameter))
    model.peft_config["default"].base_model_name_or_path = base
    grown = folder.name.endswith("grown")
    saves_tables = grown or "embed_tokens" in options["target_modules"]
    model.save_pretrained(folder, safe_serialization=folder.name != "gpt2-head", save_embedding_layers=saves_tables)
    (folder / "README.md").unlink()
    feeds = {"hf-bert-old": ("tokens", "types", "mask"), "hf-t5": ("tokens", "mask", "decoder_tokens")}
    batch = {feed: batch[feed] for feed in feeds.get(base, ("tokens",))}
    loaded = peft.PeftModel.from_pretrained(base_model(folder.name, base), folder)
    return batch, loaded(**{hf_families.FEEDS[feed]: rows for feed, rows in batch.items()}).logits[0]


def yuan(folder, tokens):
    """By the formula, since its class is not in transformers. k_proj holds queries too."""
    layer, a, b = "model.layers.0.self_attn.k_proj", 0.2 * torch.randn(2, 12), 0.2 * torch.randn(12, 2)
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}\n')
    factors = {f"base_model.model.{layer}.lora_A.weight": a, f"base_model.model.{layer}.lora_B.weight": b}
    safetensors.torch.save_file(factors, folder / "adapter_model.safetensors")
    state = {name: t.float() for name, t in safetensors.torch.load_file(FIXTURES / "hf-yuan/model.safetensors").items()}
    state[f"{layer}.weight"] += 8 / 2 * b @ a
    settings = json.loads((FIXTURES / "hf-yuan/config.json").read_text())
    return {"tokens": tokens}, megatron_families.yuan_logits(state, settings, tokens[0])


def save(batch):
    torch.manual_seed(0)
    root = FIXTURES / "peft"
    shutil.rmtree(root, ignore_errors=True)
    results = {name: (base, *with_peft(root / name, base, options, batch)) for name, (base, options) in CASES.items()}
    results["yuan"] = "hf-yuan", *yuan(root / "yuan", batch["tokens"])
    lines = []
    for name, (base, feeds, logits) in results.items():
        case = {"base": base, "batch": {feed: rows.tolist() for feed, rows in feeds.items()}}
        case["outputs"] = {"logits": logits.double().round(decimals=5).tolist()}
        lines.append(f'"{name}": {json.dumps(case)}')
    (root / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    import make_fixtures

    torch.set_grad_enabled(False)
    save(make_fixtures.BATCH)
