"""Random BERT, T5 and Yuan 2.0 checkpoints in Megatron's layout, and their outputs in float64.

As in megatron_oracle.py, the forward passes work on the shards, and never join or reorder a weight.
"""

import math

import torch
from megatron_oracle import FUSED, HEAD, HEADS, VOCABULARY, WIDTH, Case, Model, save
from torch.nn import functional

PLAIN = {"bias_gelu_fusion": False, "openai_gelu": False}
YUAN = {
    "swiglu": True,
    "norm_dtype": "RMSNorm",
    "layernorm_epsilon": 1e-2,  # which Yuan's norms do not read
    "position_embedding_type": "rope",
    "add_bias_linear": False,
    "use_lf_gate": True,
    "lf_conv2d_group": 1,
}


def mix(q, k, v, visible):
    scores = torch.einsum("ihe,jhe->hij", q, k) / math.sqrt(q.shape[-1])
    return torch.einsum("hij,jhe->ihe", scores.masked_fill(~visible, -math.inf).softmax(-1), v).flatten(1)


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def linear(x, module, rank=0):
    return x @ module["weight"][rank].double().T + (module["bias"][rank] if "bias" in module else 0)


def share(modules, rank):
    return {f"{name}.{key}": t[rank] for name, module in modules.items() for key, t in module.items()}


class Stacks(Model):
    """A layer maps Megatron's names to modules. `layers` holds those of all the stages, in order."""

    def __init__(self, case):
        self.attention = "attention" if case.names == "old" else "self_attention"
        super().__init__(case)

    def new_layer(self):
        norm1, qkv, out, norm2, up, down = super().new_layer()
        layer = {"input_layernorm": norm1, f"{self.attention}.query_key_value": qkv, f"{self.attention}.dense": out}
        return layer | {"post_attention_layernorm": norm2, "mlp.dense_h_to_4h": up, "mlp.dense_4h_to_h": down}

    def unfuse(self, y, count):
        if self.case.version == 0:
            return y.view(len(y), count, -1, self.head).unbind(1)
        if self.case.version == 1:
            return y.view(len(y), -1, self.head, count).unbind(3)
        return y.view(len(y), -1, count, self.head).unbind(2)

    def attend_within(self, x, layer, visible):
        qkv, out = layer[f"{self.attention}.query_key_value"], layer[f"{self.attention}.dense"]
        h = self.normalise(x, layer["input_layernorm"])
        return x + sum(self.parallel(h, qkv, lambda y: mix(*self.unfuse(y, 3), visible), out))

    def feed_forward(self, x, layer, norm="post_attention_layernorm"):
        h = self.normalise(x, layer[norm])
        return x + sum(self.parallel(h, layer["mlp.dense_h_to_4h"], self.activate, layer["mlp.dense_4h_to_h"]))

    def embed(self, tokens):
        return torch.cat(self.tokens).double()[tokens] + (0 if self.rotary else self.positions[0][: len(tokens)])

    def encode(self, x, layers, visible):
        for layer in layers:
            x = self.feed_forward(self.attend_within(x, layer, visible), layer)
        return self.normalise(x, self.final_norm)

    def project(self, x, bias=None):
        head = {"weight": self.tokens} | ({"bias": bias} if bias else {})
        return torch.cat([linear(x, head, rank) for rank in range(self.case.tp)], -1)

    def stack(self, layers, final_norm, rank):
        modules = {f"layers.{i}.{name}": module for i, layer in enumerate(layers) for name, module in layer.items()}
        return share(modules | ({"final_layernorm": final_norm} if final_norm else {}), rank)

    def held(self, stage):
        return self.layers[sum(self.case.stages[:stage]) :][: self.case.stages[stage]]

    def tables(self, rank):
        positions = {} if self.rotary else {"position_embeddings": {"weight": self.positions[rank]}}
        return {"word_embeddings": {"weight": self.tokens[rank]}} | positions

    def state(self, rank, stage):
        first, last = stage == 0, stage == len(self.case.stages) - 1
        body = self.stack(self.held(stage), last and self.final_norm, rank)
        state = {"language_model": {"transformer" if self.case.names == "old" else "encoder": body}}
        if first:
            state["language_model"]["embedding"] = self.tables(rank)
        elif last:
            state["word_embeddings_for_head"] = {"weight": self.tokens[rank]}
        return state


class Bert(Stacks):
    feeds = ("tokens", "types", "mask")

    def __init__(self, case):
        super().__init__(case)
        self.binary = self.args.get("bert_binary_head", True)
        self.types, self.bias, self.head_norm = self.draw((2, WIDTH)), self.draw(VOCABULARY, 0), self.new_norm()
        self.dense, self.pooler, self.next = (
            {"weight": self.draw((outputs, WIDTH)), "bias": self.draw(outputs)} for outputs in (WIDTH, WIDTH, 2)
        )

    def outputs(self, tokens, types, mask):
        x = self.encode(self.embed(tokens) + (self.types[0][types] if self.binary else 0), self.layers, mask.bool())
        h = functional.gelu(linear(x, self.dense), approximate="tanh" if self.args["openai_gelu"] else "none")
        outputs = {"logits": self.project(self.normalise(h, self.head_norm), self.bias)}
        return outputs | ({"next_logits": linear(linear(x[0], self.pooler).tanh(), self.next)} if self.binary else {})

    def state(self, rank, stage):
        state = super().state(rank, stage)
        if stage == 0 and self.binary:
            state["language_model"]["embedding"]["tokentype_embeddings"] = {"weight": self.types[rank]}
        if stage == len(self.case.stages) - 1:
            head = share({"dense": self.dense, "layernorm": self.head_norm}, rank)
            state["lm_head"] = head | {"bias": self.bias[rank]}
            if self.binary:
                state["language_model"]["pooler"] = share({"dense": self.pooler}, rank)
                state["binary_head"] = {key: t[rank] for key, t in self.next.items()}
        return state


class T5(Stacks):
    """The first `split` of the case's stages are the encoder's. Without a split rank, one file holds all of them."""

    feeds = ("tokens", "mask", "decoder_tokens")

    def __init__(self, case):
        super().__init__(case)
        self.split = self.args.get("pipeline_model_parallel_split_rank")
        self.depth = sum(case.stages[: self.split]) if self.split else len(self.layers) // 2
        self.decoder_norm, self.bias = self.new_norm(), self.draw(VOCABULARY, 0)
        for layer in self.layers[self.depth :]:
            layer["inter_attention.query"] = self.new_linear(HEADS * HEAD, WIDTH, 0)
            layer["inter_attention.key_value"] = self.new_linear(2 * HEADS * HEAD, WIDTH, 0)
            layer["inter_attention.dense"] = self.new_linear(WIDTH, HEADS * HEAD, 1)
            layer["post_inter_attention_layernorm"] = self.new_norm()

    def attend_across(self, x, encoded, layer, visible):
        h, out = self.normalise(x, layer["post_attention_layernorm"]), layer["inter_attention.dense"]
        for rank in range(self.case.tp):
            q = linear(h, layer["inter_attention.query"], rank).view(len(h), -1, self.head)
            k, v = self.unfuse(linear(encoded, layer["inter_attention.key_value"], rank), 2)
            x = x + mix(q, k, v, visible) @ out["weight"][rank].double().T
        return x + out["bias"][0]

    def outputs(self, tokens, mask, decoder_tokens):
        encoded, x = self.encode(self.embed(tokens), self.layers[: self.depth], mask.bool()), self.embed(decoder_tokens)
        for layer in self.layers[self.depth :]:
            x = self.attend_across(self.attend_within(x, layer, causal(len(x))), encoded, layer, mask.bool())
            x = self.feed_forward(x, layer, "post_inter_attention_layernorm")
        return {"logits": self.project(self.normalise(x, self.decoder_norm), self.bias)}

    def state(self, rank, stage):
        last, body = stage == len(self.case.stages) - 1, {}
        if not self.split:
            body["encoder"] = self.stack(self.layers[: self.depth], self.final_norm, rank)
            body["decoder"] = self.stack(self.layers[self.depth :], self.decoder_norm, rank)
        elif stage < self.split:
            body["encoder"] = self.stack(self.held(stage), stage == self.split - 1 and self.final_norm, rank)
        else:
            body["decoder"] = self.stack(self.held(stage), last and self.decoder_norm, rank)
        state = {"language_model": body} | ({"lm_head": {"bias": self.bias[rank]}} if last else {})
        if stage in (0, self.split):
            body["embedding"] = self.tables(rank)
        elif last:
            state["word_embeddings_for_head"] = {"weight": self.tokens[rank]}
        return state


def localized_filter(x, weights):
    """Convolutions over an image of [channels, length, 1], padded at both ends and then cut."""
    y = x.T[:, :, None]
    for name in ("conv1", "conv2"):
        y = functional.conv2d(y, weights[f"{name}.weight"], weights[f"{name}.bias"], padding=(1, 0))[:, : len(x)]
    return functional.rms_norm(x + y[:, :, 0].T, x.shape[1:], weights["output_layernorm.weight"], 1e-6)


class Yuan(Stacks):
    feeds = ("tokens",)

    def new_norm(self):
        return {"weight": self.draw(WIDTH, mean=1)}

    def normalise(self, x, norm):
        return functional.rms_norm(x, (WIDTH,), norm["weight"][0].double(), 1e-6)

    def new_layer(self):
        layer = super().new_layer()
        del layer["self_attention.query_key_value"]
        layer["self_attention.get_query_key"] = self.new_linear(2 * HEADS * self.head, WIDTH, 0)
        layer["self_attention.get_value"] = self.new_linear(HEADS * self.head, WIDTH, 0)
        gate = layer["self_attention.lf_gate"] = {"output_layernorm.weight": self.draw(WIDTH, mean=1)}
        for name, sizes in {"conv1": (WIDTH // 2, WIDTH), "conv2": (WIDTH, WIDTH // 2)}.items():
            gate |= {f"{name}.weight": self.draw((*sizes, 2, 1)), f"{name}.bias": self.draw(sizes[0])}
        return layer

    def attend_within(self, x, layer, visible):
        h = self.normalise(x, layer["input_layernorm"])
        z = localized_filter(h, {key: t[0].double() for key, t in layer["self_attention.lf_gate"].items()})
        for rank in range(self.case.tp):
            q, k = self.unfuse(linear(z, layer["self_attention.get_query_key"], rank), 2)
            v = linear(h, layer["self_attention.get_value"], rank).view_as(q)
            x = x + linear(mix(self.rotate(q), self.rotate(k), v, visible), layer["self_attention.dense"], rank)
        return x

    def outputs(self, tokens):
        return {"logits": self.project(self.encode(self.embed(tokens), self.layers, causal(len(tokens))))}


def yuan_logits(state, config, tokens):
    """From the tensors and config.json of a Hugging Face folder, as Yuan's own class would use them."""
    w = {name: t.double() for name, t in state.items()}

    def norm(x, name):
        return functional.rms_norm(x, x.shape[1:], w[f"{name}.weight"], config["rms_norm_eps"])

    x = w["model.embed_tokens.weight"][tokens]
    for i in range(config["num_hidden_layers"]):
        layer = f"model.layers.{i}."
        attention, mlp, gate = f"{layer}self_attn.", f"{layer}mlp.", f"{layer}self_attn.lf_gate."
        h = norm(x, f"{layer}input_layernorm")
        z = localized_filter(h, {name.removeprefix(gate): t for name, t in w.items()})
        both = torch.cat([z @ w[f"{attention}{name}_proj.weight"].T for name in "qk"], -1)
        angles = torch.outer(torch.arange(len(x)).double(), w[f"{attention}rotary_emb.inv_freq"])[:, None]
        turn = torch.polar(torch.ones_like(angles), angles)
        pairs = both.view(len(x), config["num_attention_heads"], -1).chunk(2, -1)
        q, k = (torch.cat((t.real, t.imag), -1) for t in (torch.complex(*p.chunk(2, -1)) * turn for p in pairs))
        v = (h @ w[f"{attention}v_proj.weight"].T).view_as(q)
        x = x + mix(q, k, v, causal(len(x))) @ w[f"{attention}o_proj.weight"].T
        h = norm(x, f"{layer}post_attention_layernorm")
        h = (h @ w[f"{mlp}gate_proj.weight"].T) * functional.silu(h @ w[f"{mlp}up_proj.weight"].T)
        x = x + h @ w[f"{mlp}down_proj.weight"].T
    return norm(x, "model.norm") @ w["lm_head.weight"].T


def depths(encoder, decoder):
    return {"num_layers": encoder, "encoder_num_layers": encoder, "decoder_num_layers": decoder}


SPLIT = {"pipeline_model_parallel_split_rank": 1}
CASES = {
    "megatron-bert": (Bert, Case(3.0, "new", FUSED, tp=2, stages=(1, 1), zip=False)),
    "megatron-bert-v0": (
        Bert,
        Case(0, "old", {"openai_gelu": True, "bert_binary_head": False}, stages=(1,), zip=False),
    ),
    "megatron-t5": (T5, Case(3.0, "new", FUSED | SPLIT | depths(1, 2), tp=2, stages=(1, 1, 1), zip=False)),
    "megatron-t5-v0": (T5, Case(0, "new", PLAIN | {"num_layers": 1}, zip=False)),
    "megatron-t5-v1": (T5, Case(1.0, "new", PLAIN | {"num_layers": 1}, zip=False)),
    "megatron-yuan": (Yuan, Case(3.0, "new", YUAN, tp=2, stages=(1, 1), dtype=torch.bfloat16, zip=False)),
}


def make(path, family, case, batch):
    """Gives the feeds that the model takes, and its outputs for their one row."""
    model = family(case)
    save(path, model)
    return model.feeds, model.outputs(*(batch[name][0] for name in model.feeds))
