"""Writes family_expected.lua: the loss and every gradient of tiny models, from transformers.

python tests/models/family_oracle.py > tests/models/family_expected.lua
"""

import math

import torch
import transformers
from gpt_oracle import BATCH, CONTEXT, VOCABULARY, batch, emit, wave
from torch.nn import functional

LLAMA_PARTS = {
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    "self_attn.q_proj": "attn.query",
    "self_attn.k_proj": "attn.key",
    "self_attn.v_proj": "attn.value",
    "self_attn.o_proj": "attn.out",
    "mlp.gate_proj": "mlp.gate",
    "mlp.up_proj": "mlp.up",
    "mlp.down_proj": "mlp.down",
}


def llama(**sizes):
    """Returns the model, and a function from a tensor of each parameter (itself, or its gradient) to ours."""
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=64, rms_norm_eps=1e-3, **sizes)
    model = transformers.LlamaForCausalLM(config)

    def ours(of):
        views = {"tokens.weight": of(model.model.embed_tokens.weight), "norm.weight": of(model.model.norm.weight)}
        if not config.tie_word_embeddings:
            views["head.weight"] = of(model.lm_head.weight)
        for i, layer in enumerate(model.model.layers, 1):
            for theirs, name in LLAMA_PARTS.items():
                views[f"block{i}.{name}.weight"] = of(layer.get_submodule(theirs).weight)
        return views

    return model, ours


def gpt2(**sizes):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_positions=CONTEXT, bos_token_id=0, eos_token_id=0, **sizes
    )
    model = transformers.GPT2LMHeadModel(config)
    body = model.transformer

    def ours(of):
        tables = {"tokens": body.wte, "positions": body.wpe, "head": model.lm_head}
        views = {f"{name}.weight": of(table.weight) for name, table in tables.items()}
        layers = {"norm": body.ln_f}
        for i, block in enumerate(body.h, 1):
            parts = {"norm1": block.ln_1, "norm2": block.ln_2, "attn.out": block.attn.c_proj}
            parts |= {"mlp.up": block.mlp.c_fc, "mlp.down": block.mlp.c_proj}
            layers |= {f"block{i}.{name}": layer for name, layer in parts.items()}
            for kind in ("weight", "bias"):
                thirds = of(getattr(block.attn.c_attn, kind)).t().chunk(3)
                for name, third in zip(("query", "key", "value"), thirds, strict=True):
                    views[f"block{i}.attn.{name}.{kind}"] = third
        for name, layer in layers.items():
            views |= {f"{name}.weight": of(layer.weight).t(), f"{name}.bias": of(layer.bias)}
        return views

    return model, ours


def packed():
    """Row r, from 0, holds documents of r + 2 tokens."""
    index = torch.arange(CONTEXT).expand(BATCH, -1)
    positions = index % (torch.arange(BATCH)[:, None] + 2)
    key = index[:, None, :]
    sees = (key <= index[..., None]) & (key >= (index - positions)[..., None])
    return {"position_ids": positions, "attention_mask": torch.where(sees, 0, -math.inf)[:, None].double()}


def write(title, built, feeds):
    model, ours = built
    model.double().eval()
    for key, (name, view) in enumerate(sorted(ours(torch.Tensor.detach).items()), 1):
        is_gain = "norm" in name and name.endswith("weight")
        view.copy_((0.4 * wave(view.numel(), key) + is_gain).float().view(view.shape))
    tokens, labels = batch(1)
    loss = functional.cross_entropy(model(tokens, **feeds).logits.flatten(0, 1), labels.flatten())
    loss.backward()
    print(f"  {title} = {{\n    loss = {loss.item():.8g},\n    gradients = {{")
    for name, gradient in sorted(ours(lambda parameter: parameter.grad).items()):
        emit(f'["{name}"]', gradient.flatten().tolist(), "      ")
    print("    },\n  },")


def main():
    print(f"-- Written by family_oracle.py with transformers {transformers.__version__}.\nreturn {{")
    # Of the four frequencies, this scaling keeps one, blends one and divides two.
    scaling = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32}
    scaling |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
    write("llama3", llama(**sizes, hidden_size=4, intermediate_size=7, rope_parameters=scaling), packed())
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 4}
    write("smol", llama(**sizes, hidden_size=9, intermediate_size=7, tie_word_embeddings=True), {})
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 6, "n_inner": 7}
    write("gpt", gpt2(**sizes, activation_function="gelu", tie_word_embeddings=False), packed())
    print("}")


if __name__ == "__main__":
    main()
