"""bfloat16 values that are easy and hard to pack."""

import torch

KINDS = ["normal", "zeros", "padded", "outlier channels", "specials", "subnormals", "random bits", "every pattern"]


def values(kind, shape, seed=0):
    chance = torch.Generator().manual_seed(seed)
    normal = torch.randn(shape, generator=chance)
    bits = torch.randint(-(2**15), 2**15, shape, generator=chance, dtype=torch.int16)
    if kind == "zeros":
        normal.zero_()
    elif kind == "padded":
        normal[..., shape[-3] // 2 :, :, :] = 0
    elif kind == "outlier channels":
        normal[..., ::50] *= 40
    elif kind == "specials":
        specials = torch.tensor([float("nan"), float("inf"), -float("inf"), -0.0, 3e38, 1e-38])
        normal = torch.where(bits % 4000 == 0, specials[(bits // 4000 % 6).long()], normal)
    elif kind == "subnormals":
        normal *= 1e-38
    elif kind == "random bits":
        return bits.view(torch.bfloat16)
    elif kind == "every pattern":
        return (torch.arange(normal.numel()) * 40503 + seed).to(torch.int16).view(torch.bfloat16).view(shape)
    return normal.bfloat16()
