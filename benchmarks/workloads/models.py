"""The functions and modules that the workloads run."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CAP, WINDOW = 30, 512


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias))


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, dim=-1)


def residual_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x + residual, weight.shape, weight, bias)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    """As Llama spells it: the statistics in fp32, the gain in the input's dtype."""
    x32 = x.to(torch.float32)
    scale = torch.rsqrt(torch.mean(x32**2, dim=-1, keepdim=True) + 1e-6)
    return weight * (x32 * scale).to(x.dtype)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits, labels)


def linear_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy((x @ weight.T).to(torch.float32), labels)


def momentum_step(
    weights: Sequence[Tensor], grads: Sequence[Tensor], speeds: Sequence[Tensor]
) -> None:
    for k, speed in enumerate(speeds):
        speed.mul_(0.9).add_(grads[k])
        weights[k].sub_(speed, alpha=0.01)


def small_mlp() -> nn.Module:
    layers: list[nn.Module] = []
    widths = (64, 64, 128, 64, 64)
    for k, activation in enumerate((nn.Identity, nn.ReLU, nn.GELU, nn.GELU)):
        layers += [nn.Linear(widths[k], widths[k + 1]), activation()]
    return nn.Sequential(*layers)


class GatedMLP(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate = F.silu(self.gate(x))
        return self.down(gate * self.up(x))


def _split_heads(x: Tensor, head_size: int) -> Tensor:
    batch, length, _ = x.shape
    return x.view(batch, length, -1, head_size).permute(0, 2, 1, 3)


def _join_heads(x: Tensor) -> Tensor:
    return x.permute(0, 2, 1, 3).reshape(x.size(0), x.size(2), -1)


class GPT2Block(nn.Module):
    def __init__(self, width: int, head_size: int) -> None:
        super().__init__()
        self.head_size = head_size
        self.before_attention = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after_attention = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = self.before_attention(x).split(x.size(-1), dim=-1)
        heads = [_split_heads(part, self.head_size) for part in parts]
        x = x + self.after_attention(
            _join_heads(F.scaled_dot_product_attention(*heads, is_causal=True))
        )
        return x + self.mlp(x)


class LlamaBlock(nn.Module):
    def __init__(self, width: int, shared_width: int, hidden: int) -> None:
        super().__init__()
        self.gains = nn.ParameterList(torch.ones(width) for _ in range(2))
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, shared_width, bias=False) for _ in range(2))
        self.mlp = GatedMLP(width, hidden)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = self.heads(x, cos, sin)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.after_attention(x, attended)

    def heads(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return heads * cos + torch.cat([-second, first], dim=-1) * sin

        normal = rms_norm(x, self.gains[0])
        q, k, v = (
            _split_heads(linear(normal), cos.size(-1))
            for linear in (self.query, self.key, self.value)
        )
        return rotated(q), rotated(k), v

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.output(_join_heads(attended))
        return x + self.mlp(rms_norm(x, self.gains[1]))


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = q @ k.mT / math.sqrt(q.size(-1))
    is_later = torch.triu(torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device), 1)
    return torch.softmax(scores.masked_fill(is_later, -math.inf), dim=-1) @ v


def capped_window_attention(
    q: Tensor, k: Tensor, v: Tensor, cap: float = CAP, window: int = WINDOW
) -> Tensor:
    scores = cap * torch.tanh(q @ k.mT / (cap * math.sqrt(q.size(-1))))
    steps = torch.arange(q.size(-2), device=q.device)
    age = steps.unsqueeze(1) - steps
    return torch.softmax(torch.where((age >= 0) & (age < window), scores, -math.inf), dim=-1) @ v


def batch_norm_relu(channels: int) -> nn.Module:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


def group_norm_silu(groups: int, channels: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(groups, channels), nn.SiLU())
