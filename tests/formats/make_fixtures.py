"""Writes tests/formats/fixtures: tiny models in Hugging Face's and Megatron's files, and the logits of each.

python tests/formats/make_fixtures.py

Hugging Face's logits come from transformers. Megatron's come from megatron_oracle.py. Those of BERT, T5 and Yuan,
in outputs.json, come from hf_families.py and megatron_families.py.
"""

import argparse
import collections
import io
import json
import os
import pathlib
import shutil

import hf_families
import megatron_families
import megatron_oracle
import peft_adapters
import tokenizers
import torch
import transformers

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
TOKENS = torch.tensor([[3, 22, 0, 7, 7, 15, 1]])
BATCH = {
    "tokens": TOKENS,
    "types": torch.tensor([[0, 0, 0, 1, 1, 0, 0]]),
    "mask": torch.tensor([[1, 1, 1, 1, 1, 1, 0]]),
    "decoder_tokens": torch.tensor([[0, 9, 22, 4, 4, 1]]),
}
GPT2 = {"vocab_size": 23, "n_positions": 8, "n_embd": 12, "n_layer": 2, "n_head": 6, "n_inner": 10}
LLAMA = {
    "vocab_size": 23,
    "max_position_embeddings": 32,
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
}
IDS = {"bos_token_id": 0, "eos_token_id": 0}


def random_model(config, dtype):
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.copy_(0.3 * torch.randn_like(parameter) + is_gain)
    return model.to(dtype)


def save_bin(folder, model, state, **options):
    model.config.save_pretrained(folder)
    torch.save(state, folder / "pytorch_model.bin", **options)


def gpt2(folder):
    """As transformers saves it today, with a tokenizer."""
    random_model(transformers.GPT2Config(**GPT2, **IDS), torch.float32).save_pretrained(folder)
    words = ["<|endoftext|>", *"abcdefghijklmnopqrst", "Ġ", "ab"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({word: i for i, word in enumerate(words)}, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=words[0]).save_pretrained(folder)


def gpt2_legacy(folder):
    """The older container, with no prefix, the mask's buffers, and matrices that are transposed views."""
    config = transformers.GPT2Config(**GPT2, **IDS, activation_function="gelu", embd_pdrop=0.2)
    model = random_model(config, torch.float16)
    state = {name: t.t().contiguous().t() for name, t in model.transformer.state_dict().items()}
    state |= {"h.0.attn.bias": torch.ones(1, 1, 8, 8, dtype=torch.uint8), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    save_bin(folder, model, state, _use_new_zipfile_serialization=False)


def gpt2_untied(folder):
    """pytorch_model.bin in two shards."""
    config = transformers.GPT2Config(**GPT2, **IDS, activation_function="relu", tie_word_embeddings=False)
    state = random_model(config, torch.float16).state_dict()
    config.save_pretrained(folder)
    files = {name: f"pytorch_model-0000{1 + (i > 12)}-of-00002.bin" for i, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: t for name, t in state.items() if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}) + "\n")


def llama(folder):
    """Sharded safetensors, with a head size of its own and Llama 3's scaling, which touches all three bands."""
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 30}
    rope = {"rope_type": "llama3", "rope_theta": 50.0, **scaling}
    config = transformers.LlamaConfig(**LLAMA, head_dim=8, rope_parameters=rope, rms_norm_eps=1e-2)
    random_model(config, torch.bfloat16).save_pretrained(folder, max_shard_size=6000)


def llama_tied(folder):
    """The config of transformers 4, and a tied weight under both names."""
    settings = {**LLAMA, "tie_word_embeddings": True, "rope_theta": 20, "rope_scaling": {"type": "linear", "factor": 2}}
    text = json.dumps({"model_type": "llama", "pretraining_tp": 1, **settings}, indent=2) + "\n"
    model = random_model(transformers.LlamaConfig(**settings), torch.float16)
    save_bin(folder, model, {**model.state_dict(), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(1)})
    (folder / "config.json").write_text(text)


class Trap:
    """Makes a folder if a reader runs what the pickle says."""

    def __reduce__(self):
        return os.mkdir, ("pickle-was-run",)


def save_views(folder):
    """Strided views of one storage, whose element i is i, among objects that a reader has to step over."""
    base = torch.arange(24.0)
    marked = base[2:4]
    marked.note = "an attribute"
    loop = {"depth": 1}
    loop["again"] = loop
    saved = collections.OrderedDict(
        window=base.view(4, 6)[1:3, 2:5],
        turned=base.view(2, 3, 4).permute(2, 0, 1)[::2],
        repeated=base[5:7].expand(2, 2),
        empty=base[:0],
        parameter=torch.nn.Parameter(base[20:23]),
        marked=marked,
        listed=[1, {7: torch.tensor([1, -2])}],
        half=torch.tensor([0.5, -3.0], dtype=torch.bfloat16),
        double=torch.tensor([1.0], dtype=torch.float64),
        args=argparse.Namespace(big=-(2**40), huge=2**70, rate=0.1, on=True, none=None, text="é", dtype=torch.half),
        others=({1, 2}, frozenset([3]), b"\xff", io.BytesIO(b"x"), pathlib.PosixPath("a"), collections.deque([1])),
        loop=loop,
        trap=Trap(),
    )
    torch.save(saved, folder / "zip.pt")
    torch.save(saved, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save(saved, folder / "legacy5.pt", _use_new_zipfile_serialization=False, pickle_protocol=5)
    torch.save({**saved, "untyped": torch.ones(2, dtype=torch.uint16)}, folder / "zip4.pt", pickle_protocol=4)


def save_families():
    results = {}
    for save in hf_families.SAVES:
        folder = FIXTURES / f"hf-{save.__name__.replace('_', '-')}"
        save(folder)
        feeds, outputs = hf_families.run(folder, BATCH)
        results[folder.name] = feeds, {name: rows[0] for name, rows in outputs.items()}
    for name, (family, case) in megatron_families.CASES.items():
        results[name] = megatron_families.make(FIXTURES / name, family, case, BATCH)
    lines = []
    for name, (feeds, outputs) in results.items():
        batch = {feed: BATCH[feed].tolist() for feed in feeds}
        outputs = {key: row.double().round(decimals=5).tolist() for key, row in outputs.items()}
        lines.append(f'"{name}": {json.dumps({"batch": batch, "outputs": outputs})}')
    (FIXTURES / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    (FIXTURES / "torch").mkdir(parents=True)
    save_views(FIXTURES / "torch")
    logits = {}
    for save in (gpt2, gpt2_legacy, gpt2_untied, llama, llama_tied):
        folder = FIXTURES / f"hf-{save.__name__.replace('_', '-')}"
        save(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits[folder.name] = model(TOKENS).logits[0]
    for name, case in megatron_oracle.CASES.items():
        logits[name] = megatron_oracle.make(FIXTURES / name, case, TOKENS[0])
    lines = [f'"tokens": {TOKENS.tolist()}']
    lines += [f'"{name}": {rows.double().round(decimals=5).tolist()}' for name, rows in logits.items()]
    (FIXTURES / "logits.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    save_families()
    peft_adapters.save(BATCH)


if __name__ == "__main__":
    main()
