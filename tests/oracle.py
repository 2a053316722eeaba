"""The digest and block contents, computed from their definitions with no code of the product."""

import numpy as np
import torch

MASK = (1 << 64) - 1


def splitmix64(x):
    x = (x + 0x9E3779B97F4A7C15) & MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & MASK
    return x ^ (x >> 31)


KEYS = np.array(
    [[splitmix64(2**63 + 2 * word + lane) >> 32 | 1 for word in range(1024)] for lane in (0, 1)], dtype=np.uint64
)


def digest_of_bytes(data, position=0):
    """As hex, for bytes that start at `position` of their logical tensor."""
    first_row, lead = divmod(position, 4096)
    padded = bytes(lead) + bytes(data)
    rows = np.frombuffer(padded + bytes(-len(padded) % 4096), "<u4").reshape(-1, 1024).astype(np.uint64)
    lanes = []
    for lane in (0, 1):
        sums = (rows * KEYS[lane]).sum(axis=1).tolist()
        lanes.append(sum(s * (splitmix64(2 * row + lane) | 1) for row, s in enumerate(sums, first_row)) & MASK)
    return f"{lanes[0]:016x}{lanes[1]:016x}"


def as_bytes(tensor):
    """The tensor with one more axis, for the bytes of each element."""
    return tensor.unsqueeze(-1).view(torch.uint8)


def digest_of(tensor):
    return digest_of_bytes(as_bytes(tensor).cpu().contiguous().numpy().tobytes())


def contents(layout):
    """A copy of everything, as bytes [block, layer, outer, page, head, dim, byte]."""
    config = layout.config
    if layout.kind != "disk":
        return torch.stack([as_bytes(layout.view(layer)).cpu() for layer in config.layers], dim=1)
    slots = np.fromfile(layout._storage.path, np.uint8, offset=4096).reshape(config.num_blocks, -1)
    shape = (config.num_blocks, config.num_layers, config.outer_dim, config.page_size, config.num_heads)
    return torch.from_numpy(slots[:, : config.block_bytes].copy()).view(*shape, config.head_dim, -1)


def packed_block(block):
    """The body and the notes of a block of bfloat16, given as bytes [layer, ...]."""
    body, notes, table = b"", b"", []
    for layer in block.numpy().reshape(len(block), -1):
        whole = len(layer) // 256 * 256
        for start in range(0, whole, 4096):
            row = layer[start : min(start + 4096, whole)].view("<u2").astype(int)
            # [group, half, lane, line of the half]
            ordered = row.reshape(-1, 2, 2, 32).transpose(0, 1, 3, 2)
            exponents, rest = ordered >> 7 & 255, (ordered & 127) << 1 | ordered >> 15
            largest = exponents.max(axis=(0, 1, 3))
            twice = np.minimum(largest[:16], largest[16:]).max()
            top = min(largest.max(), twice + 5) if twice else largest.max()
            codes = np.where(exponents == 0, 15, np.minimum((top - exponents) % 256, 14))
            lines = np.stack([rest[:, 0], rest[:, 1], codes[:, 0] | codes[:, 1] << 4], axis=1)
            body += lines.astype(np.uint8).tobytes()
            notes += bytes([top, *exponents[codes == 14]])
        body += layer[whole:].tobytes()
        table.append(4 * len(block) + len(notes))
    return body + np.array(table, "<u4").tobytes() + notes
