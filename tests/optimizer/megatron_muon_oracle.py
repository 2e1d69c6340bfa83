"""Writes megatron_muon_expected.lua: a matrix of muon_oracle.py's problem, as trained by emerging-optimizers 0.3.0.

That is the Muon that Megatron runs. DEFAULTS are those of megatron-core 0.21's command line. It works in float32.
"""

from functools import partial
from pathlib import Path

import muon_oracle
from emerging_optimizers.orthogonalized_optimizers import Muon

DEFAULTS = {"momentum": 0.9, "nesterov": False, "coefficient_type": "quintic", "num_ns_steps": 5}
DEFAULTS |= {"scale_mode": "spectral", "extra_scale_factor": 1.0, "fp32_matmul_prec": "highest"}
CASES = {
    "": {},
    "--muon-nesterov --muon-momentum 0.8 --muon-num-ns-steps 7": {"nesterov": True, "momentum": 0.8, "num_ns_steps": 7},
    "--muon-scale-mode unit_rms_norm --muon-coefficient-type simple": {
        "scale_mode": "unit_rms_norm",
        "coefficient_type": "simple",
    },
    "--muon-scale-mode shape_scaling --muon-extra-scale-factor 2": {
        "scale_mode": "shape_scaling",
        "extra_scale_factor": 2.0,
    },
}


def main():
    wave = muon_oracle.wave
    muon_oracle.wave = lambda *shape: wave(*shape).float()
    lines = ["-- Written by megatron_muon_oracle.py.", "return {"]
    for flags, options in CASES.items():
        make = partial(Muon, lr=muon_oracle.LR, weight_decay=muon_oracle.DECAY, **DEFAULTS | options)
        lines.append(f'  ["{flags}"] = {{')
        rows = muon_oracle.train(make)["block1.up.weight"].tolist()
        lines += ["    " + " ".join(f"{x:.8f}," for x in row) for row in rows]
        lines.append("  },")
    Path(__file__).with_name("megatron_muon_expected.lua").write_text("\n".join([*lines, "}\n"]))


if __name__ == "__main__":
    main()
