"""One layer's tensors as its checkpoint names them, and what they compute, without moe4."""

import functools
from dataclasses import dataclass

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS, TOP_K, TOKENS = 16, 4, 37
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ROLES = ["w1", "w3", "w2"]
# Suffixes for the codes, the block scales and the global scale.
SUFFIXES = {
    "deepseek-v4": ("weight", "weight_scale", None),
    "quark": ("weight", "weight_scale", None),
    "modelopt": ("weight", "weight_scale", "weight_scale_2"),
    "compressed-mxfp4": ("weight_packed", "weight_scale", None),
    "compressed-nvfp4": ("weight_packed", "weight_scale", "weight_global_scale"),
}


@dataclass
class Matrices:
    codes: torch.Tensor
    scales: torch.Tensor
    factors: torch.Tensor
    bias: torch.Tensor

    def multiply(self, expert, x):
        codes, scales = self.codes[expert], self.scales[expert].float()
        values = E2M1.to(x.device)[torch.stack([codes & 15, codes >> 4], -1).long()]
        values = values.view(*scales.shape, -1) * scales[..., None] * self.factors[expert]
        return x @ values.flatten(1).T + self.bias[expert]


class Layer:
    """On a GPU, gpt-oss and DeepSeek-V4 have their real widths."""

    def __init__(self, dialect, seed=0):
        torch.manual_seed(seed)
        self.dialect = dialect
        real = {"gpt-oss": (2880, 2880), "deepseek-v4": (4096, 2048), "modelopt": (3072, 1536)}
        # Eight ranks split gpt-oss's 90 blocks unevenly, as they do 22.
        small = (128, 22 * 32 if dialect == "gpt-oss" else 256)
        self.hidden, self.intermediate = real.get(dialect, small) if DEVICE == "cuda" else small
        self.scale = 1.5 if dialect == "deepseek-v4" else 1.0
        with torch.device(DEVICE):
            self.gate, self.up = (self._draw(self.intermediate, self.hidden) for _ in range(2))
            self.down = self._draw(self.hidden, self.intermediate)
            self.x, self.logits = self.batch()

    def _draw(self, rows, columns):
        codes = torch.randint(256, (EXPERTS, rows, columns // 2), dtype=torch.uint8)
        size = 2.0 / columns**0.5  # Large enough to reach the clamps.
        if self.dialect in ("modelopt", "compressed-nvfp4"):
            scales = (0.5 + torch.rand(EXPERTS, rows, columns // 16)).to(torch.float8_e4m3fn)
            factors = size * (0.5 + torch.rand(EXPERTS))
        else:
            scales = (size * (0.5 + torch.rand(EXPERTS, rows, columns // 32))).log2().round().exp2()
            scales, factors = scales.to(torch.float8_e8m0fnu), torch.ones(EXPERTS)
        bias = torch.randn(EXPERTS, rows).bfloat16() * (self.dialect == "gpt-oss")
        return Matrices(codes, scales, factors, bias)

    def batch(self):
        x = torch.randn(TOKENS, self.hidden, device=DEVICE).bfloat16()
        return x, torch.randn(TOKENS, EXPERTS, device=DEVICE)

    def activate(self, gate, up):
        if self.dialect == "gpt-oss":
            gate = gate.clamp(max=7)
            return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
        if self.dialect == "deepseek-v4":
            gate, up = gate.clamp(max=10), up.clamp(-10, 10)
        return torch.nn.functional.silu(gate) * up

    def expert(self, expert, x):
        gate, up = (matrices.multiply(expert, x.float()) for matrices in (self.gate, self.up))
        return self.down.multiply(expert, self.activate(gate, up))

    @functools.cached_property
    def expected(self):
        weights, ids = route(self.logits)
        shares = torch.zeros_like(self.logits).scatter(1, ids.long(), weights * self.scale)
        return sum(shares[:, e, None] * self.expert(e, self.x) for e in range(EXPERTS))

    def stacked_tensors(self):
        """gpt-oss's."""
        for field, suffix in [("codes", "blocks"), ("scales", "scales"), ("bias", "bias")]:
            gate, up, down = (getattr(one, field) for one in (self.gate, self.up, self.down))
            if field == "scales":
                gate, up, down = (one.view(torch.uint8) for one in (gate, up, down))
            fused = torch.stack([gate, up], dim=2).flatten(1, 2)
            for name, tensor in [("gate_up_proj", fused), ("down_proj", down)]:
                shaped = tensor.unflatten(2, (-1, 16)) if field == "codes" else tensor
                yield f"{name}_{suffix}", shaped.clone()  # A loader may zero it.

    def expert_tensors(self):
        """The other dialects', each with its expert, role and suffix."""
        for expert in range(EXPERTS):
            for role, one in zip(ROLES, [self.gate, self.up, self.down], strict=True):
                codes, scales, factor = one.codes[expert], one.scales[expert], one.factors[expert]
                if self.dialect == "deepseek-v4":
                    codes = codes.view(torch.int8)
                elif scales.dtype == torch.float8_e8m0fnu:
                    scales = scales.view(torch.uint8)
                factor = 1 / factor if self.dialect == "compressed-nvfp4" else factor
                parts = dict(zip(SUFFIXES[self.dialect], [codes, scales, factor], strict=True))
                if self.dialect == "modelopt":
                    parts["input_scale"] = torch.full_like(factor, 0.01)
                yield from ((expert, role, name, part) for name, part in parts.items() if name)


cached_layer = functools.cache(Layer)


def route(logits):
    chosen, ids = logits.topk(TOP_K)
    return chosen.softmax(1), ids.int()


def captured(run, layer):
    """Captures run(x, logits) on other values, and gives a function that replays it on these."""
    x, logits = layer.batch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = run(x, logits)

    def replay():
        x.copy_(layer.x)
        logits.copy_(layer.logits)
        graph.replay()
        return output.clone()

    return replay
