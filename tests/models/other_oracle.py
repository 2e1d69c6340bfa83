"""Writes other_expected.lua: the loss and every gradient of tiny BERT, T5, Transformer-XL, Yuan and recurrent models.

python tests/models/other_oracle.py > tests/models/other_expected.lua

A gradient is kept as its norm and its products with two fixed vectors. other.lua makes the same weights and batches.
"""

import math
import re

import torch
import transformers
from gpt_oracle import BATCH, CONTEXT, VOCABULARY, batch, wave
from torch.func import functional_call
from torch.nn import functional

WIDTH, HEADS, HIDDEN, LAYERS, EPSILON = 8, 2, 7, 2, 1e-3
SIZE = WIDTH // HEADS
PLACE, ROW = torch.arange(CONTEXT).expand(BATCH, -1), torch.arange(BATCH)[:, None]
MASK = (PLACE < CONTEXT - ROW % 3).long()
TARGETS = 4


class Weights(dict):
    """Makes each parameter when it is first used, from its name."""

    def __call__(self, name, *shape):
        if name not in self:
            key = sum(i * byte for i, byte in enumerate(name.encode(), 1))
            is_gain = re.search(r"norm\d?\.weight|gain", name) is not None
            self[name] = (0.4 * wave(math.prod(shape), key) + is_gain).float().double().view(shape).requires_grad_()
        return self[name]

    def linear(self, name, x, outputs, bias=True):
        weight = self(name + ".weight", outputs, x.shape[-1])
        return functional.linear(x, weight, self(name + ".bias", outputs) if bias else None)

    def layer_norm(self, name, x):
        return functional.layer_norm(x, [WIDTH], self(name + ".weight", WIDTH), self(name + ".bias", WIDTH), EPSILON)

    def rms_norm(self, name, x):
        return functional.rms_norm(x, [WIDTH], self(name + ".weight", WIDTH), EPSILON)

    def call(self, module, renames, **feeds):
        """Runs a model of transformers. `renames` are patterns that turn its names into ours, in order."""
        values = {}
        for theirs, parameter in module.named_parameters(remove_duplicate=False):
            name = theirs
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            name = re.sub(r"#(\d+)", lambda found: str(int(found[1]) + 1), name)
            values[theirs] = self(name, *parameter.shape)
        return functional_call(module.double().eval(), values, (), feeds, tie_weights=False)


def scored(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def resets(step):
    return (5 * ROW + 3 * PLACE + 7 * step) % 16 == 0


def bert(w, form):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": HIDDEN, "pad_token_id": None}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": LAYERS, "max_position_embeddings": CONTEXT + 1}
    config = getattr(transformers, form + "Config")(**sizes, layer_norm_eps=EPSILON)
    renames = [
        (r"^bert\.embeddings\.word_embeddings|^cls\.predictions\.decoder(?=\.weight)", "tokens"),
        (r"^bert\.embeddings\.position_embeddings", "positions"),
        (r"^bert\.embeddings\.token_type_embeddings", "types"),
        (r"^bert\.embeddings\.LayerNorm|^bert\.encoder\.ln", "norm"),
        (r"^bert\.encoder\.layer\.", "block#"),
        (r"attention\.output\.LayerNorm|attention\.ln", "norm1"),
        (r"attention\.self", "attn"),
        (r"attention\.output\.dense", "attn.out"),
        (r"output\.LayerNorm|\bln\b", "norm2"),
        (r"intermediate\.dense", "mlp.up"),
        (r"output\.dense", "mlp.down"),
        (r"^bert\.pooler\.dense", "pooler"),
        (r"^cls\.predictions\.transform\.dense", "transform"),
        (r"^cls\.predictions\.transform\.LayerNorm", "transform_norm"),
        (r"^cls\.predictions(\.decoder)?", "head"),
        (r"^cls\.seq_relationship", "next"),
    ]
    tokens, labels = batch(1)
    feeds = {"input_ids": tokens, "attention_mask": MASK, "token_type_ids": (PLACE > ROW).long()}
    feeds |= {"labels": torch.where((PLACE + ROW) % 3 == 0, labels, -100), "next_sentence_label": ROW[:, 0] % 2}
    yield w.call(getattr(transformers, form + "ForPreTraining")(config), renames, **feeds).loss


def targets():
    return (part[:, :TARGETS].contiguous() for part in batch(2))


def t5(w, gated):
    """The gated model is T5 1.1, which has a head of its own."""
    sizes = {"d_model": WIDTH, "d_kv": 3, "d_ff": HIDDEN, "num_heads": HEADS, "num_layers": LAYERS}
    sizes |= {"relative_attention_num_buckets": 6, "relative_attention_max_distance": 5, "num_decoder_layers": 3}
    sizes |= {"feed_forward_proj": "gated-gelu" if gated else "relu", "tie_word_embeddings": not gated}
    config = transformers.T5Config(vocab_size=VOCABULARY, layer_norm_epsilon=EPSILON, **sizes)
    renames = [
        (r"^shared|^\w+\.embed_tokens", "tokens"),
        (r"^lm_head", "head" if gated else "tokens"),
        (r"\.block\.0\.layer\.0\.SelfAttention\.relative_attention_bias", "_distances"),
        (r"\.final_layer_norm", "_norm"),
        (r"(?<=^decoder)(.*)layer\.1\.layer_norm", r"\1cross_norm"),
        (r"layer\.0\.layer_norm", "norm1"),
        (r"layer\.\d\.layer_norm", "norm2"),
        (r"layer\.0\.SelfAttention", "attn"),
        (r"layer\.1\.EncDecAttention", "cross"),
        (r"layer\.\d\.DenseReluDense", "mlp"),
        (r"\.block\.", "#"),
    ]
    parts = {"q": "query", "k": "key", "v": "value", "o": "out", "wi": "up", "wi_0": "gate", "wi_1": "up", "wo": "down"}
    renames += [(rf"\.{theirs}\.", f".{ours}.") for theirs, ours in parts.items()]
    shifted, labels = targets()
    feeds = {"input_ids": batch(1)[0], "attention_mask": MASK, "decoder_input_ids": shifted, "use_cache": False}
    yield scored(w.call(transformers.T5ForConditionalGeneration(config), renames, **feeds).logits, labels)


def tanh_gelu(x):
    return functional.gelu(x, approximate="tanh")


def megatron_t5(w):
    """Its layers are PyTorch's own pre-norm ones."""

    def layer(kind, name, parts, *inputs, **masks):
        module = kind(WIDTH, HEADS, HIDDEN, 0, tanh_gelu, EPSILON, batch_first=True, norm_first=True).double()
        parts, values = parts | {"norm1": "norm1", "linear1": "mlp.up", "linear2": "mlp.down", "self_attn": "attn"}, {}
        for theirs, parameter in module.named_parameters():
            part, rest = theirs.split(".", 1)
            ours = f"{name}.{parts[part]}"
            if rest.startswith("in_proj_"):
                thirds = [f"{ours}.{third}.{rest.removeprefix('in_proj_')}" for third in ("query", "key", "value")]
                values[theirs] = torch.cat([w(third, WIDTH, *parameter.shape[1:]) for third in thirds])
            else:
                values[theirs] = w(f"{ours}.{rest.replace('out_proj', 'out')}", *parameter.shape)
        return functional_call(module, values, inputs, masks)

    table, positions = w("tokens.weight", VOCABULARY, WIDTH), w("positions.weight", CONTEXT, WIDTH)
    shifted, labels = targets()
    x, y = table[batch(1)[0]] + positions, table[shifted] + positions[:TARGETS]
    for i in range(1, LAYERS + 1):
        x = layer(
            torch.nn.TransformerEncoderLayer, f"encoder{i}", {"norm2": "norm2"}, x, src_key_padding_mask=MASK == 0
        )
    x = w.layer_norm("encoder_norm", x)
    masks = {"tgt_mask": torch.ones(TARGETS, TARGETS).triu(1).bool(), "memory_key_padding_mask": MASK == 0}
    for i in range(1, LAYERS + 1):
        parts = {"multihead_attn": "cross", "norm2": "cross_norm", "norm3": "norm2"}
        y = layer(torch.nn.TransformerDecoderLayer, f"decoder{i}", parts, y, x, **masks)
    yield scored(functional.linear(w.layer_norm("decoder_norm", y), table, w("head.bias", VOCABULARY)), labels)


def by_head(x):
    return x.unflatten(-1, (HEADS, SIZE))


def mixed(scores, sees, v):
    weights = (scores / math.sqrt(SIZE)).masked_fill(~sees, -math.inf).softmax(-1)
    return torch.einsum("bnij,bjne->bine", weights, v).flatten(2)


def xl(w, relative, most, window):
    """The memory starts empty and grows. Each position has the number of its document, which a reset raises."""
    memories, documents = [torch.zeros(BATCH, 0, WIDTH).double()] * LAYERS, torch.zeros(BATCH, 1).long()
    for step in (1, 2, 3):
        tokens, labels = batch(step)
        held, table = memories[0].shape[1], w("tokens.weight", VOCABULARY, WIDTH)
        documents = torch.cat([documents, documents[:, -1:] + resets(step).cumsum(1)], 1)
        apart = torch.arange(CONTEXT)[:, None] + held - torch.arange(held + CONTEXT)
        together = documents[:, -CONTEXT:, None] == documents[:, None, -held - CONTEXT :]
        sees = ((apart >= 0) & (apart < window) & together)[:, None]
        angles = apart[..., None] * 10000 ** (-torch.arange(0, WIDTH, 2).double() / WIDTH)
        x = table[tokens] + (0 if relative else w("positions.weight", window, WIDTH)[:CONTEXT])
        for i in range(LAYERS):
            name, both = f"block{i + 1}.", torch.cat([memories[i], x], 1)
            memories[i] = both[:, -most:].detach()
            normed = w.layer_norm(name + "norm1", both)
            q, k, v = (by_head(w.linear(name + "attn." + part, normed, WIDTH)) for part in ("query", "key", "value"))
            q = q[:, held:]
            scores = torch.einsum("bine,bjne->bnij", q + (w("relative.content", HEADS, SIZE) if relative else 0), k)
            if relative:
                r = by_head(w.linear(name + "attn.relative", torch.cat([angles.sin(), angles.cos()], -1), WIDTH))
                scores = scores + torch.einsum("bine,ijne->bnij", q + w("relative.position", HEADS, SIZE), r)
            x = x + w.linear(name + "attn.out", mixed(scores, sees, v), WIDTH)
            up = w.linear(name + "mlp.up", w.layer_norm(name + "norm2", x), HIDDEN)
            x = x + w.linear(name + "mlp.down", tanh_gelu(up), WIDTH)
        yield scored(w.layer_norm("norm", x) @ table.T, labels)


def yuan(w):
    """Positions start again every r + 2 tokens of row r, while attention and the filter go on."""

    def convolve(name, x, outputs):
        weight, bias = w(name + ".weight", outputs, x.shape[-1], 2), w(name + ".bias", outputs)
        return functional.conv1d(x.mT, weight, bias, padding=1)[..., :-1].mT

    def turned(x):
        angles = (PLACE % (ROW + 2))[..., None, None] * 10000 ** (-torch.arange(0, SIZE, 2).double() / SIZE)
        pairs = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], -1)

    (tokens, labels), table = batch(1), w("tokens.weight", VOCABULARY, WIDTH)
    x = table[tokens]
    for name in (f"block{i + 1}." for i in range(LAYERS)):
        normed = w.rms_norm(name + "norm1", x)
        filtered = convolve(name + "filter.conv2", convolve(name + "filter.conv1", normed, WIDTH // 2), WIDTH)
        z = w.rms_norm(name + "filter.norm", normed + filtered)
        q, k = (turned(by_head(w.linear(name + "attn." + part, z, WIDTH, False))) for part in ("query", "key"))
        v = by_head(w.linear(name + "attn.value", normed, WIDTH, False))
        attended = mixed(torch.einsum("bine,bjne->bnij", q, k), torch.ones(CONTEXT, CONTEXT).tril().bool(), v)
        x = x + w.linear(name + "attn.out", attended, WIDTH, False)
        normed = w.rms_norm(name + "norm2", x)
        gate, up = (w.linear(name + "mlp." + part, normed, HIDDEN, False) for part in ("gate", "up"))
        x = x + w.linear(name + "mlp.down", functional.silu(gate) * up, WIDTH, False)
    yield scored(w.rms_norm("norm", x) @ table.T, labels)


def rnn(w, multiplicative, normed, embedding):
    """Each step is torch.nn.LSTM's. An mLSTM gives it m in place of h. The head is tied if it can be."""

    def matrix(name, rows, columns):
        v = w(name + ".weight", rows, columns)
        return w(name + ".gain", rows)[:, None] * functional.normalize(v, dim=1) if normed else v

    states = [(torch.zeros(BATCH, WIDTH).double(),) * 2] * LAYERS
    for step in (1, 2, 3):
        (tokens, labels), table = batch(step), w("tokens.weight", VOCABULARY, embedding)
        x = table[tokens]
        for i in range(LAYERS):
            name, inputs, (h, c), outputs = f"block{i + 1}.cell.", x.shape[-1], states[i], []
            cell, values = torch.nn.LSTM(inputs, WIDTH).double(), {}
            for theirs, ours, columns in (("ih", "input", inputs), ("hh", "hidden", WIDTH)):
                values[f"weight_{theirs}_l0"] = matrix(name + ours, 4 * WIDTH, columns)
                values[f"bias_{theirs}_l0"] = w(name + ours + ".bias", 4 * WIDTH)
            for now, reset in zip(x.unbind(1), resets(step).unbind(1), strict=True):
                h, c = h * ~reset[:, None], c * ~reset[:, None]
                if multiplicative:
                    factor = now @ matrix(name + "input_factor", WIDTH, inputs).T
                    h = factor * (h @ matrix(name + "hidden_factor", WIDTH, WIDTH).T)
                h, c = (state[0] for state in functional_call(cell, values, (now[None], (h[None], c[None])))[1])
                outputs.append(h)
            x, states[i] = torch.stack(outputs, 1), (h.detach(), c.detach())
        head = table if embedding == WIDTH else w("head.weight", VOCABULARY, WIDTH)
        yield scored(functional.linear(x, head, w("head.bias", VOCABULARY)), labels)


def write(title, model, *options):
    """The loss of each batch in turn, and the last one's gradients."""
    w = Weights()
    losses = list(model(w, *options))
    losses[-1].backward()
    print(
        f"  {title} = {{\n    losses = {{ {', '.join(f'{loss.item():.8g}' for loss in losses)} }},\n    gradients = {{"
    )
    for name, parameter in sorted(w.items()):
        gradient = parameter.grad.flatten()
        marks = [gradient.norm(), *(gradient @ wave(len(gradient), key) for key in (1, 2))]
        print(f'      ["{name}"] = {{ {", ".join(f"{round(mark.item(), 10):.6g}" for mark in marks)} }},')
    print("    },\n  },")


def main():
    versions = f"PyTorch {torch.__version__} and transformers {transformers.__version__}"
    print(f"-- Written by other_oracle.py with {versions}.\nreturn {{")
    write("bert", bert, "Bert")
    write("megatron_bert", bert, "MegatronBert")
    write("t5", t5, False)
    write("gated_t5", t5, True)
    write("megatron_t5", megatron_t5)
    write("xl", xl, True, 8, 11)
    write("learned_xl", xl, False, 4, CONTEXT)
    write("yuan", yuan)
    write("lstm", rnn, False, False, 5)
    write("tied_lstm", rnn, False, True, WIDTH)
    write("mlstm", rnn, True, True, 5)
    print("}")


if __name__ == "__main__":
    main()
