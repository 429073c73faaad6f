"""The network: a residual U-Net over cells of 2 × 2 × 2 voxels."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from lesionfield.segmentation.auto.inputs import CHANNEL_COUNT

_FINE, _MIDDLE, _COARSE = 32, 64, 80  # channels per level


class ResidualBlock(nn.Module):
    """Two convolutions, added to their input."""

    def __init__(self, width: int, second_kernel_size: int = 3) -> None:
        super().__init__()
        self.first = nn.Conv3d(width, width, 3, padding=1)
        self.second = nn.Conv3d(width, width, second_kernel_size, padding="same", bias=False)
        self.second.weight.data *= 0.3

    def forward(self, features: Tensor) -> Tensor:
        """Return the refined features."""
        return features + self.second(relu(self.first(features), inplace=True))


class UNet(nn.Module):
    """Predicts a logit per voxel, and one for the presence of a lesion. Model files use its attribute names.

    Attributes:
        side: The number of voxels along each axis of the cube, a multiple of 8 from 24.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side
        self.stem = nn.Conv3d(CHANNEL_COUNT, _FINE, 1)
        self.fine_in = ResidualBlock(_FINE, 1)
        self.middle_in = nn.Sequential(nn.Conv3d(_FINE, _MIDDLE, 2, 2), ResidualBlock(_MIDDLE))
        self.coarse_in = nn.Sequential(nn.Conv3d(_MIDDLE, _COARSE, 2, 2), ResidualBlock(_COARSE))
        self.summary = nn.Linear(2 * _COARSE, 128)
        self.context = nn.Linear(128, _COARSE + _FINE)
        self.presence = nn.Linear(128, 1)
        self.coarse_out = nn.Sequential(ResidualBlock(_COARSE), nn.ConvTranspose3d(_COARSE, _MIDDLE, 2, 2))
        self.middle_out = nn.Sequential(ResidualBlock(_MIDDLE), nn.ConvTranspose3d(_MIDDLE, _FINE, 2, 2))
        self.fine_out = ResidualBlock(_FINE)
        self.mix = nn.Conv3d(_FINE, 48, 1)
        self.head = nn.Conv3d(48, 8, 1)

    def forward(self, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Return voxel logits of shape (batch, 8, z, y, x) and presence logits of shape (batch, 1)."""
        fine = self.fine_in(self.stem(cells))
        middle = self.middle_in(fine)
        coarse = self.coarse_in(middle)
        pooled = [coarse.mean((2, 3, 4)), coarse[:, :, 1:-1, 1:-1, 1:-1].mean((2, 3, 4))]
        summary = relu(self.summary(torch.cat(pooled, 1)))
        shift, gain = self.context(summary)[:, :, None, None, None].split([_COARSE, _FINE], 1)
        middle = middle + self.coarse_out(coarse + shift)
        fine = self.fine_out(fine * (2 * torch.sigmoid(gain)) + self.middle_out(middle))
        return self.head(relu(self.mix(fine), inplace=True)), self.presence(summary)
