"""Operations on a patch grid: 2D rotary embeddings and window partitioning."""

import torch

ROPE_THETA = 10_000.0


def compute_2d_rope(rows: int, columns: int, head_size: int, device: torch.device) -> torch.Tensor:
    """Return complex rotations (patches, 1, head_size / 2), alternating column and row angles."""
    frequencies = ROPE_THETA ** (-torch.arange(0, head_size, 4, device=device) / head_size)
    row, column = torch.meshgrid(
        torch.arange(rows, device=device), torch.arange(columns, device=device), indexing="ij"
    )
    positions = torch.stack([column, row], dim=-1).view(-1, 1, 2)
    angles = (positions * frequencies[:, None]).view(rows * columns, 1, -1)
    return torch.polar(torch.ones_like(angles), angles)


def apply_rotary_emb(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    """Rotate adjacent channel pairs of `x` (..., patches, heads, head_size) in float32."""
    pairs = torch.view_as_complex(x.to(torch.float32, copy=True).unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs.mul_(rotations)).flatten(-2).to(x.dtype)


def partition_windows(grid: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """(rows, columns, ...) -> (windows, height * width, ...), both in row-major order."""
    windows = grid.unflatten(1, (-1, width)).unflatten(0, (-1, height)).transpose(1, 2)
    return windows.flatten(2, 3).flatten(0, 1)
