"""Random BERT, T5 and Yuan 2.0 models in Hugging Face's files, and their outputs.

Those of BERT and T5 come from transformers. It has no class for Yuan, whose logits come from megatron_families.py.
"""

import json

import megatron_families
import safetensors.torch
import torch
import transformers

BERT = {
    "vocab_size": 23,
    "max_position_embeddings": 8,
    "hidden_size": 8,
    "intermediate_size": 6,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "layer_norm_eps": 1e-2,
}
T5 = {
    "vocab_size": 23,
    "d_model": 8,
    "d_kv": 3,
    "d_ff": 6,
    "num_layers": 1,
    "num_heads": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 6,
    "layer_norm_epsilon": 1e-2,
    "decoder_start_token_id": 0,
}
WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", "Moon", "moon", "##s", *"Aabcdefghijklmn"]

# Our names for the feeds and the outputs of transformers' classes.
FEEDS = {
    "tokens": "input_ids",
    "types": "token_type_ids",
    "mask": "attention_mask",
    "decoder_tokens": "decoder_input_ids",
}
OUTPUTS = {
    "logits": "logits",
    "prediction_logits": "logits",
    "seq_relationship_logits": "next_logits",
    "last_hidden_state": "hidden",
    "pooler_output": "pooled",
}


def randomised(model):
    for name, parameter in model.named_parameters():
        parameter.copy_(0.4 * torch.randn_like(parameter) + (parameter.ndim == 1 and name.endswith("weight")))
    return model.half()


def write(folder, settings, state):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
    safetensors.torch.save_file({name: t.clone() for name, t in state.items()}, folder / "model.safetensors")


def bert(folder):
    """Both heads, as transformers saves them today, and a cased vocab.txt alone."""
    randomised(transformers.BertForPreTraining(transformers.BertConfig(**BERT))).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")


def bert_old(folder):
    """gamma and beta, the buffer of positions, and the tied weight and bias under both names."""
    settings = BERT | {"num_hidden_layers": 1, "hidden_act": "gelu_new"}
    state = randomised(transformers.BertForMaskedLM(transformers.BertConfig(**settings))).state_dict()
    state = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): state[name] for name in state}
    old = {"model_type": "bert", "architectures": ["BertForMaskedLM"], "position_embedding_type": "absolute"}
    write(folder, settings | old, state | {"bert.embeddings.position_ids": torch.arange(8)[None]})


def bert_untied(folder):
    config = transformers.BertConfig(**BERT | {"num_hidden_layers": 1}, tie_word_embeddings=False)
    randomised(transformers.BertForMaskedLM(config)).save_pretrained(folder)


def bert_bare(folder):
    config = transformers.BertConfig(**BERT | {"num_hidden_layers": 1}, hidden_act="relu", type_vocab_size=3)
    randomised(transformers.BertModel(config)).save_pretrained(folder)


def t5(folder):
    config = transformers.T5Config(**T5, num_decoder_layers=2)
    randomised(transformers.T5ForConditionalGeneration(config)).save_pretrained(folder)


def t5_gated(folder):
    """Version 1.1 as transformers 4 saved it: a head of its own, and the table under three names."""
    settings = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    state = randomised(transformers.T5ForConditionalGeneration(transformers.T5Config(**settings))).state_dict()
    state["lm_head.weight"] = 0.4 * torch.randn_like(state["shared.weight"])
    write(folder, settings | {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, state)


def t5_unscaled(folder):
    """What transformers 5 makes of such a config: a tied head that is not scaled."""
    config = transformers.T5Config(**T5, feed_forward_proj="gated-silu", tie_word_embeddings=False)
    randomised(transformers.T5ForConditionalGeneration(config)).save_pretrained(folder)


def yuan(folder):
    """With an odd number of heads, the middle one has its queries in q_proj and its keys in k_proj."""
    width, hidden, layer = 12, 10, "model.layers.0."
    shapes = {"model.embed_tokens.weight": (23, width), "model.norm.weight": (width,)}
    for name in ("input_layernorm", "post_attention_layernorm", "self_attn.lf_gate.output_layernorm"):
        shapes[f"{layer}{name}.weight"] = (width,)
    shapes |= {f"{layer}self_attn.{name}_proj.weight": (width, width) for name in "qkvo"}
    shapes |= {f"{layer}mlp.{name}_proj.weight": (hidden, width) for name in ("up", "gate")}
    shapes[f"{layer}mlp.down_proj.weight"] = (width, hidden)
    for name, sizes in {"conv1": (width // 2, width), "conv2": (width, width // 2)}.items():
        shapes[f"{layer}self_attn.lf_gate.{name}.weight"] = (*sizes, 2, 1)
        shapes[f"{layer}self_attn.lf_gate.{name}.bias"] = sizes[:1]
    state = {name: (0.3 * torch.randn(shape) + ("norm" in name)).half() for name, shape in shapes.items()}
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    state[f"{layer}self_attn.rotary_emb.inv_freq"] = torch.tensor([1.0, 0.01])
    settings = {
        "model_type": "yuan",
        "architectures": ["YuanForCausalLM"],
        "auto_map": {"AutoModelForCausalLM": "yuan_hf_model.YuanForCausalLM"},
        "vocab_size": 23,
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": 1,
        "num_attention_heads": 3,
        "max_position_embeddings": 8,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "causal_mask": True,
        "use_flash_attention": True,
        "reset_position_ids": True,
        "eod_token": 2,
    }
    write(folder, settings, state)


SAVES = (bert, bert_old, bert_untied, bert_bare, t5, t5_gated, t5_unscaled, yuan)


def run(folder, batch, architecture=None):
    """Gives the feeds that the model in a folder takes, and its outputs. No weight may be missing or left over."""
    settings = json.loads((folder / "config.json").read_text())
    if settings["model_type"] == "yuan":
        state = safetensors.torch.load_file(folder / "model.safetensors")
        return ("tokens",), {"logits": megatron_families.yuan_logits(state, settings, batch["tokens"][0])[None]}
    load = getattr(transformers, architecture or settings["architectures"][0]).from_pretrained
    model, report = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    feeds = ("tokens", "mask", "types" if settings["model_type"] == "bert" else "decoder_tokens")
    outputs = model(**{FEEDS[name]: batch[name] for name in feeds})
    return feeds, {OUTPUTS[name]: value for name, value in outputs.items() if name in OUTPUTS}
