"""PyTorch's side of compare.py: whole training steps of GPT-2 or Llama, eager or compiled, with fused AdamW and SDPA.

Each line of input is "eager STEPS" or "compiled STEPS". Each answer is the last loss, then every step's milliseconds.
"""

import argparse
import math
import sys
import time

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

    def forward(self, tokens, labels):
        x = self.tokens(tokens)
        x = self.blocks(x if self.positions is None else x + self.positions.weight)
        logits = functional.linear(self.norm(x), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = ("layers", "heads", "kv-heads", "hidden", "width", "context", "batch", "micro-batch", "vocabulary")
    for name in (*sizes, "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    for name in ("model", "device", "dtype"):
        parser.add_argument(f"--{name}", required=True)
    args = parser.parse_args()

    torch.set_num_threads(args.threads)
    torch.manual_seed(1)
    on_gpu = args.device == "cuda"
    rows = args.vocabulary + -args.vocabulary % 128 if on_gpu else args.vocabulary  # 50257 becomes 50304
    with torch.device(args.device):
        model = Decoder(args, rows)
    forward = {"eager": model, "compiled": torch.compile(model, dynamic=False)}
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() == 2], "weight_decay": 0.1},
        {"params": [p for p in parameters if p.dim() < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    batches = [torch.randint(args.vocabulary, (2, args.batch, args.context), pin_memory=on_gpu) for _ in range(4)]

    def step(mode, batch):
        tokens, labels = batch.to(args.device, non_blocking=True)
        total = 0.0
        for x, y in zip(tokens.split(args.micro_batch), labels.split(args.micro_batch), strict=True):
            with torch.autocast(args.device, torch.bfloat16, enabled=args.dtype == "bfloat16"):
                loss = forward[mode](x, y) * (len(x) / args.batch)
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return total.item()  # waits for the device

    name = torch.cuda.get_device_name() if on_gpu else "cpu"
    print(f"PyTorch {torch.__version__} on {name}", flush=True)
    for line in sys.stdin:
        mode, steps = line.split()
        times = []
        for _ in range(int(steps)):
            batches.append(batches.pop(0))
            start = time.perf_counter()
            loss = step(mode, batches[0])
            times.append(1000 * (time.perf_counter() - start))
        print(loss, *times, flush=True)


if __name__ == "__main__":
    main()
