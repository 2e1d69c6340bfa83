"""Prints paddle_expected.lua: weights after 20 steps of PaddlePaddle's CPU Lamb. Needs the paddlepaddle package.

python tests/optimizer/paddle_oracle.py > tests/optimizer/paddle_expected.lua
"""

import textwrap

import numpy as np
import paddle

STEPS = 20
# Name, size, scale of the weights, scale of the gradients. lamb_test.lua makes the same inputs.
TENSORS = (("a.weight", 33, 1.0, 1.0), ("b.weight", 7, 1e-3, 30.0), ("b.bias", 7, 0.1, 1e-2), ("zero", 5, 0.0, 1.0))


def wave(size, scale, phase):
    return (scale * np.sin(1.7 * np.arange(1, size + 1) ** 2 + phase)).astype("float32")


def train(always_adapt, clip):
    params = []
    for k, (name, size, scale, _) in enumerate(TENSORS, 1):
        param = paddle.create_parameter([size], "float32", name=f"{always_adapt}.{name}")
        param.set_value(wave(size, scale, k))
        params.append(param)
    optimizer = paddle.optimizer.Lamb(
        learning_rate=0.02,
        lamb_weight_decay=0.05,
        parameters=params,
        grad_clip=paddle.nn.ClipGradByGlobalNorm(clip) if clip else None,
        exclude_from_weight_decay_fn=lambda param: param.name.endswith(".bias"),
        always_adapt=always_adapt,
    )
    for step in range(1, STEPS + 1):
        gradients = [wave(size, scale, k + 0.4 * step) for k, (_, size, _, scale) in enumerate(TENSORS, 1)]
        sum((param * paddle.to_tensor(g)).sum() for param, g in zip(params, gradients, strict=True)).backward()
        optimizer.step()
        optimizer.clear_grad()
    return params


def main():
    paddle.set_device("cpu")
    print(f"-- Made by paddle_oracle.py with PaddlePaddle {paddle.__version__}.\nreturn {{")
    for case, always_adapt, clip in (("always_adapt_and_clip", True, 50.0), ("plain", False, None)):
        print(f"  {case} = {{")
        for (name, *_), param in zip(TENSORS, train(always_adapt, clip), strict=True):
            values = " ".join(f"{x:.9g}," for x in param.numpy())
            lines = textwrap.fill(values, 120, initial_indent=6 * " ", subsequent_indent=6 * " ")
            print(f'    ["{name}"] = {{\n{lines}\n    }},')
        print("  },")
    print("}")


if __name__ == "__main__":
    main()
