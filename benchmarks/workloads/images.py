"""Blocks of image models, with channels last."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Bottleneck(nn.Module):
    """ResNet-50's block."""

    def __init__(self, wide: int, narrow: int) -> None:
        super().__init__()
        sizes = (wide, narrow, 1), (narrow, narrow, 3), (narrow, wide, 1)
        self.convolutions = nn.ModuleList(
            nn.Conv2d(*x, padding=x[2] // 2, bias=False) for x in sizes
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(filters) for _, filters, _ in sizes)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for k, (convolution, norm) in enumerate(zip(self.convolutions, self.norms)):
            y = norm(convolution(F.relu(y) if k else y))
        return F.relu(y + x)


def inverted_residual(narrow: int, wide: int) -> nn.Module:
    """MobileNetV2's block, with its norms folded into the biases and without its skip."""
    expand, project = nn.Conv2d(narrow, wide, 1), nn.Conv2d(wide, narrow, 1)
    depthwise = nn.Conv2d(wide, wide, 3, padding=1, groups=wide)
    block = nn.Sequential(expand, nn.ReLU6(), depthwise, nn.ReLU6(), project)
    return block.to(memory_format=torch.channels_last)
