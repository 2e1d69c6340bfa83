"""GPT-2, Llama and BERT in PyTorch, with one QKV product and SDPA; an LSTM; and an MLP."""

import math

import torch
from torch import nn
from torch.nn import functional


class GptBlock(nn.Module):
    def __init__(self, width, heads, hidden):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, kv_heads, hidden, context):
        super().__init__()
        self.size = width // heads
        self.widths = (width, kv_heads * self.size, kv_heads * self.size)
        self.norm1, self.norm2 = nn.RMSNorm(width, eps=1e-5), nn.RMSNorm(width, eps=1e-5)
        self.qkv, self.out = nn.Linear(width, sum(self.widths), bias=False), nn.Linear(width, width, bias=False)
        self.gate_up, self.down = nn.Linear(width, 2 * hidden, bias=False), nn.Linear(hidden, width, bias=False)
        angles = torch.arange(context)[:, None] * 10000 ** (-torch.arange(0, self.size, 2) / self.size)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def turn(self, x):
        first, second = x.chunk(2, dim=-1)
        return torch.cat((first * self.cos - second * self.sin, second * self.cos + first * self.sin), -1).type_as(x)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).split(self.widths, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(self.turn(q), self.turn(k), v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, dim=-1)
        return x + self.down(functional.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self, args, vocabulary):
        super().__init__()
        layers, width = args.layers, args.width
        self.tokens = nn.Embedding(vocabulary, width)
        if args.model == "llama":
            blocks = (LlamaBlock(width, args.heads, args.kv_heads, args.hidden, args.context) for _ in range(layers))
            self.positions, self.norm = None, nn.RMSNorm(width, eps=1e-5)
        else:
            blocks = (GptBlock(width, args.heads, args.hidden) for _ in range(layers))
            self.positions, self.norm = nn.Embedding(args.context, width), nn.LayerNorm(width)
        self.blocks = nn.Sequential(*blocks)
        for name, parameter in self.named_parameters():
            if name.endswith(("out.weight", "down.weight")):
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * layers))
            elif parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)

    def embed(self, tokens):
        x = self.tokens(tokens)
        return x if self.positions is None else x + self.positions.weight

    def head(self, x):
        return functional.linear(self.norm(x), self.tokens.weight)

    def forward(self, tokens, labels):
        return loss_of(self.head(self.blocks(self.embed(tokens))), labels)


class BertBlock(GptBlock):
    def forward(self, x, mask):
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=-1))
        x = self.norm1(x + self.out(functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)))
        return self.norm2(x + self.down(functional.gelu(self.up(x))))


class Bert(nn.Module):
    """Its other feeds are those of step.lua: two halves, a last row that is half padding, some tokens scored."""

    def __init__(self, args, vocabulary):
        super().__init__()
        width, place = args.width, torch.arange(args.context)
        self.tokens, self.types = nn.Embedding(vocabulary, width), nn.Embedding(2, width)
        self.positions, self.norm = nn.Embedding(args.context, width), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(BertBlock(width, args.heads, args.hidden) for _ in range(args.layers))
        self.transform = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width))
        self.next = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2))
        self.bias = nn.Parameter(torch.zeros(vocabulary))
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        self.second = nn.Buffer((place >= args.context // 2).long().repeat(args.batch, 1))
        self.mask = nn.Buffer((self.second == 0) | (torch.arange(args.batch)[:, None] < args.batch - 1))
        self.scored = nn.Buffer((place - 1) % args.scored == 0)

    def forward(self, tokens, labels):
        x = self.norm(self.tokens(tokens) + self.types(self.second) + self.positions.weight)
        for block in self.blocks:
            x = block(x, self.mask[:, None, None])
        logits = functional.linear(self.transform(x), self.tokens.weight, self.bias)
        follows = functional.cross_entropy(self.next(x[:, 0]), labels[:, 0] % 2)
        return loss_of(logits, torch.where(self.scored, labels, -100)) + follows


class Lstm(nn.Module):
    """nn.LSTM, which is oneDNN's fused one on a CPU, with its state carried from batch to batch."""

    def __init__(self, args, vocabulary):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, args.width), nn.Linear(args.width, vocabulary)
        self.cells, self.carried = nn.LSTM(args.width, args.width, args.layers, batch_first=True), None

    def forward(self, tokens, labels):
        y, (h, c) = self.cells(self.tokens(tokens), self.carried)
        self.carried = (h.detach(), c.detach())
        return loss_of(self.head(y), labels)


class Mlp(nn.Module):
    def __init__(self, args, _):
        super().__init__()
        pairs = ((nn.ReLU(), nn.Linear(args.width, args.width)) for _ in range(args.layers))
        self.layers = nn.Sequential(*[module for pair in pairs for module in pair][1:])

    def forward(self, x, y):
        return functional.mse_loss(self.layers(x), y)


MODELS = {"gpt": Decoder, "llama": Decoder, "bert": Bert, "lstm": Lstm, "mlp": Mlp}


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
