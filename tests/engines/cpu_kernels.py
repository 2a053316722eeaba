"""Stand-ins for kernels that need AMX or a GPU, so that vLLM's own FP8 methods and expert parallelism run on any CPU.

Only the arithmetic and the packing are ours. As with the real ones, a weight that is not packed again gives nonsense.
"""

import torch


def install():
    from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel, CPUFp8PerTensorLinearKernel
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    for kernel in (CPUFp8BlockLinearKernel, CPUFp8PerTensorLinearKernel):
        kernel.is_supported = classmethod(lambda *_, **__: (True, None))
    for kernel in (cpu_moe.CPUExpertsFp8, cpu_moe.CPUExpertsInt8):
        kernel._supports_current_device = staticmethod(lambda: True)
    torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, _: out.copy_((x.float() / scale).clamp(-448, 448))
    cpu_moe.fused_experts_cpu = experts
    torch.ops._C.convert_weight_packed, torch.ops._C.fp8_scaled_mm_cpu = flipped, linear
    apply = cpu_moe.CPUUnquantizedExperts.apply

    def apply_own_experts(self, *, topk_weights, topk_ids, expert_map, **rest):
        """The CPU's kernel knows no `expert_map`."""
        if expert_map is not None:
            local = expert_map[topk_ids]
            topk_weights, topk_ids = topk_weights * (local >= 0), local.clamp(min=0).to(topk_ids.dtype)
        return apply(self, topk_weights=topk_weights, topk_ids=topk_ids, expert_map=None, **rest)

    cpu_moe.CPUUnquantizedExperts.apply = apply_own_experts


def flipped(weight):
    return weight.view(torch.uint8).flip(-1).view(weight.dtype)


def restored(packed, scale, block):
    scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return flipped(packed).float() * scale[..., : packed.shape[-2], : packed.shape[-1]]


def linear(x, weight, scale, block, bias, dtype, _):
    return torch.nn.functional.linear(x.float(), restored(weight, scale, block), bias).to(dtype)


def experts(out, x, w13, w2, weights, ids, _, w13_scale, w2_scale, __, ___, block, *____):
    block = block or (1, max(w13.shape[-1], w2.shape[-1]))
    gate, up = torch.einsum("tkoi,ti->tko", restored(w13, w13_scale, block)[ids], x.float()).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up * weights[..., None]
    out.copy_(torch.einsum("tkoi,tki->to", restored(w2, w2_scale, block)[ids], hidden))
