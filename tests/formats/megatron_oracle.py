"""Random Megatron checkpoints, and their logits in float64.

The forward pass works on the shards as Megatron's ranks do, and never joins or reorders a weight. So it shares no
reasoning with a converter.
"""

import argparse
import collections
import dataclasses
import enum
import math
import random
import sys
import types

import numpy
import torch
from torch.nn import functional

WIDTH, HEADS, HEAD, HIDDEN, CONTEXT, VOCABULARY = 8, 4, 2, 6, 8, 24  # 23 tokens and a row of padding
DEVIATION = 0.4

sys.modules["megatron"] = types.ModuleType("megatron")
ModelType = sys.modules["megatron"].ModelType = enum.Enum("ModelType", "encoder_or_decoder", module="megatron")

OLD = ("input_layernorm.", "attention.query_key_value.", "attention.dense.", "post_attention_layernorm.")
MLP = ("mlp.dense_h_to_4h.", "mlp.dense_4h_to_h.")
NEW = (OLD[0], f"self_{OLD[1]}", f"self_{OLD[2]}", OLD[3])
CORE = ("self_attention.linear_qkv.", "self_attention.linear_proj.")
CORE_MLP = ("mlp.linear_fc1.", "mlp.linear_fc2.")
# The stack, its last norm, and a layer's norm, QKV, projection, norm and two linears.
NAMES = {
    "old": ("transformer", "final_layernorm.", *OLD, *MLP),
    "new": ("encoder", "final_layernorm.", *NEW, *MLP),
    "norm": ("encoder", "final_norm.", *(name.replace("layernorm", "norm") for name in NEW), *MLP),
    "core": ("decoder", "final_layernorm.", "input_layernorm.", *CORE, "pre_mlp_layernorm.", *CORE_MLP),
    "fused": ("decoder", "final_layernorm.", f"{CORE[0]}layer_norm_", *CORE, f"{CORE_MLP[0]}layer_norm_", *CORE_MLP),
}


@dataclasses.dataclass
class Case:
    version: float
    names: str
    args: dict | None
    tp: int = 1
    stages: tuple = (2,)  # the layers of each virtual stage
    chunks: int = 1
    dtype: torch.dtype = torch.float16
    zip: bool = True
    iteration: int | str = 7
    extras: bool = False


LLAMA = {
    "swiglu": True,
    "normalization": "RMSNorm",
    "norm_epsilon": 1e-2,
    "position_embedding_type": "rope",
    "add_bias_linear": False,
    "kv_channels": 8,
    "group_query_attention": True,
    "num_query_groups": 2,
}
FUSED = {"bias_gelu_fusion": True, "openai_gelu": False}
UNTIED = {"untie_embeddings_and_output_weights": True}
ROTARY = {"use_rotary_position_embeddings": True, "add_position_embedding": False, "rotary_percent": 1.0}
CASES = {
    "megatron-bare.pt": Case(0, "old", None, zip=False, dtype=torch.float32),
    "megatron-v0": Case(0, "old", {"openai_gelu": True}, tp=2, zip=False, iteration="release"),
    "megatron-v1": Case(1.0, "old", {"openai_gelu": False}, tp=2, zip=False),
    "megatron-v2": Case(2.0, "old", {**FUSED, "num_query_groups": 1}, tp=4, stages=(1,)),
    "megatron-v3": Case(3.0, "new", FUSED, tp=2, stages=(1, 1, 1, 1), chunks=2, dtype=torch.bfloat16, extras=True),
    "megatron-swiglu": Case(3.0, "new", {"swiglu": True, **ROTARY, **UNTIED}, tp=2),
    "megatron-llama": Case(3.0, "norm", {**LLAMA, **UNTIED, "rotary_seq_len_interpolation_factor": 2}, tp=2),
    "megatron-core-gpt": Case(3.0, "core", {"bias_gelu_fusion": False, **UNTIED}, stages=(2, 1)),
    "megatron-core-llama": Case(
        3.0, "fused", {**LLAMA, "rotary_base": 500000, "use_rope_scaling": True}, stages=(1, 1)
    ),
}


class Model:
    """Each weight is a list with an entry for every tensor rank."""

    def __init__(self, case):
        self.case, self.args = case, case.args or {}
        self.head = self.args.get("kv_channels", HEAD)
        self.groups = self.args["num_query_groups"] if self.args.get("group_query_attention") else HEADS
        self.rotary = "rope" in self.args.values() or self.args.get("use_rotary_position_embeddings")
        self.rms = self.args.get("normalization") == "RMSNorm"
        self.tied = not self.args.get("untie_embeddings_and_output_weights")
        self.tokens, self.positions = self.draw((VOCABULARY, WIDTH), 0), self.draw((CONTEXT, WIDTH))
        self.output = self.tokens if self.tied else self.draw((VOCABULARY, WIDTH), 0)
        self.final_norm = self.new_norm()
        self.layers = [self.new_layer() for _ in range(sum(case.stages))]

    def draw(self, shape, split=None, mean=0):
        whole = (mean + DEVIATION * torch.randn(shape)).to(self.case.dtype)
        return [whole] * self.case.tp if split is None else [t.clone() for t in whole.chunk(self.case.tp, split)]

    def new_norm(self):
        return {"weight": self.draw(WIDTH, mean=1)} | ({} if self.rms else {"bias": self.draw(WIDTH)})

    def new_linear(self, outputs, inputs, split):
        bias = {"bias": self.draw(outputs, None if split else 0)} if self.args.get("add_bias_linear", True) else {}
        return {"weight": self.draw((outputs, inputs), split)} | bias

    def new_layer(self):
        hidden = HIDDEN // self.case.tp * self.case.tp
        qkv = self.new_linear((HEADS + 2 * self.groups) * self.head, WIDTH, 0)
        up = self.new_linear(hidden * (2 if self.args.get("swiglu") else 1), WIDTH, 0)
        out, down = self.new_linear(WIDTH, HEADS * self.head, 1), self.new_linear(WIDTH, hidden, 1)
        return self.new_norm(), qkv, out, self.new_norm(), up, down

    def normalise(self, x, norm):
        weight, epsilon = norm["weight"][0].double(), self.args.get("norm_epsilon", 1e-5)
        if self.rms:
            return functional.rms_norm(x, (WIDTH,), weight, epsilon)
        return functional.layer_norm(x, (WIDTH,), weight, norm["bias"][0].double(), epsilon)

    def parallel(self, x, column, inner, row):
        for rank in range(self.case.tp):
            y = x @ column["weight"][rank].double().T + (column["bias"][rank] if "bias" in column else 0)
            yield inner(y) @ row["weight"][rank].double().T + (row["bias"][0] if "bias" in row and rank == 0 else 0)

    def rotate(self, x):
        positions = torch.arange(len(x)).double() / self.args.get("rotary_seq_len_interpolation_factor", 1)
        speeds = self.args.get("rotary_base", 1e4) ** (-torch.arange(0, self.head, 2).double() / self.head)
        if self.args.get("use_rope_scaling"):  # by the turns in 8192 positions: 8 times slower below 1, kept above 4
            speeds = torch.lerp(speeds / 8, speeds, ((8192 * speeds / (2 * math.pi) - 1) / 3).clamp(0, 1))
        angles = torch.outer(positions, speeds).repeat(1, 2)[:, None]
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat((-second, first), -1) * angles.sin()

    def attend(self, mixed):
        length, share = len(mixed), HEADS // self.groups
        if self.case.version == 0:
            q, k, v = mixed.view(length, 3, -1, self.head).unbind(1)
        elif self.case.version == 1:
            q, k, v = mixed.view(length, -1, self.head, 3).unbind(3)
        else:
            q, k, v = mixed.view(length, -1, share + 2, self.head).split((share, 1, 1), 2)
            q, k, v = (t.expand_as(q).reshape(length, -1, self.head) for t in (q, k, v))
        if self.rotary:
            q, k = self.rotate(q), self.rotate(k)
        scores = torch.einsum("ihe,jhe->hij", q, k) / math.sqrt(self.head)
        scores += torch.full((length, length), -math.inf).triu(1)
        return torch.einsum("hij,jhe->ihe", scores.softmax(-1), v).reshape(length, -1)

    def activate(self, y):
        if self.args.get("swiglu"):
            gate, linear = y.chunk(2, -1)
            return functional.silu(gate) * linear
        tanh = not self.args or self.args.get("bias_gelu_fusion") or self.args.get("openai_gelu")
        return functional.gelu(y, approximate="tanh" if tanh else "none")

    def logits(self, tokens):
        x = torch.cat(self.tokens).double()[tokens] + (0 if self.rotary else self.positions[0][: len(tokens)])
        for norm1, qkv, out, norm2, up, down in self.layers:
            x = x + sum(self.parallel(self.normalise(x, norm1), qkv, self.attend, out))
            x = x + sum(self.parallel(self.normalise(x, norm2), up, self.activate, down))
        return torch.cat([self.normalise(x, self.final_norm) @ rows.double().T for rows in self.output], -1)

    def state(self, rank, stage):
        stack, final, *names = NAMES[self.case.names]
        first, last = stage == 0, stage == len(self.case.stages) - 1
        held = self.layers[sum(self.case.stages[:stage]) :][: self.case.stages[stage]]
        modules = {
            f"layers.{i}.{name}": module
            for i, layer in enumerate(held)
            for name, module in zip(names, layer, strict=True)
        }
        modules |= {final: self.final_norm} if last else {}
        body = collections.OrderedDict((name + key, t[rank]) for name, m in modules.items() for key, t in m.items())
        tables = {"word_embeddings": self.tokens} | ({} if self.rotary else {"position_embeddings": self.positions})
        tables = {name: {"weight": table[rank]} for name, table in tables.items() if first}
        head = {"weight": self.output[rank].clone()}
        if stack == "decoder":
            flat = {f"embedding.{name}.weight": table["weight"] for name, table in tables.items()}
            flat |= {f"decoder.{name}": t for name, t in body.items()}
            flat["decoder.layers.0.mlp.linear_fc1._extra_state"] = torch.zeros(3, dtype=torch.uint8)
            return flat | ({"output_layer.weight": head["weight"], "output_layer._extra_state": None} if last else {})
        body._metadata = {"": {"version": 1}}
        state = {"language_model": {stack: body} | ({"embedding": tables} if first else {})}
        if last and not self.tied:
            state["language_model"]["output_layer"] = head
        elif last and not first:
            state["word_embeddings_for_head"] = head
        return state


def header(case, pp):
    saved = {"iteration": case.iteration} | ({"checkpoint_version": case.version} if case.version else {})
    if case.args is not None:
        sizes = {"tensor_model_parallel_size": case.tp, "pipeline_model_parallel_size": pp}
        saved["args"] = argparse.Namespace(
            hidden_size=WIDTH,
            num_attention_heads=HEADS,
            max_position_embeddings=CONTEXT,
            padded_vocab_size=VOCABULARY,
            num_experts=None,
            params_dtype=case.dtype,
            model_type=ModelType.encoder_or_decoder,
            **(sizes if case.version >= 3 else {"model_parallel_size": case.tp}),
            **{"num_layers": sum(case.stages)} | case.args,
        )
    return saved


def training_state():
    state = {"random_rng_state": random.Random(0).getstate(), "np_rng_state": numpy.random.RandomState(0).get_state()}
    optimizer = {"optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}, "fp32_from_fp16_params": [[torch.ones(2)]]}
    return {"rng_state": [state | {"torch_rng_state": torch.zeros(4, dtype=torch.uint8)}], "optimizer": optimizer}


def save(path, model):
    case = model.case
    pp = len(case.stages) // case.chunks
    folder = path / (case.iteration if case.iteration == "release" else f"iter_{case.iteration:07d}")
    for rank in range(case.tp):
        for p in range(pp):
            saved = header(case, pp) | (training_state() if case.extras and rank + p == 0 else {})
            for chunk in range(case.chunks):
                saved[f"model{chunk}" if case.chunks > 1 else "model"] = model.state(rank, chunk * pp + p)
            file = folder / (f"mp_rank_{rank:02d}" + (f"_{p:03d}" if pp > 1 else "")) / "model_optim_rng.pt"
            file = path if path.suffix else file
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(saved, file, _use_new_zipfile_serialization=case.zip)
    if path.is_dir():
        (path / "latest_checkpointed_iteration.txt").write_text(str(case.iteration))


def make(path, case, tokens):
    model = Model(case)
    save(path, model)
    return model.logits(tokens)
