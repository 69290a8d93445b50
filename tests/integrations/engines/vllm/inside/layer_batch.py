"""A batch for one of vLLM's layers, and the attention in float32 that it is compared with."""

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import attention as layers
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

DEVICE = torch.device(current_platform.device_type)
FLOAT = {"dtype": torch.float32, "device": DEVICE}
HEADS, KV_HEADS, BLOCK, BLOCKS_EACH = 4, 2, 16, 6
LENGTHS, CACHED = (70, 33, 90), (0, 32, 50)
LAST = [length - 1 for length in LENGTHS]
UNBUILT_SM = 120


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def causal(i, j, request):
    return j <= i


def exact(q, k, v, visible=None):
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k) * q.shape[-1] ** -0.5
    if visible is not None:
        scores = scores.masked_fill(~visible.to(q.device), -torch.inf)
    return torch.einsum("hij,jhd->ihd", scores.softmax(-1), v)


def assert_close(found, expected, rtol=0.02):
    torch.testing.assert_close(found.float().view(expected.shape), expected, atol=0.02, rtol=rtol)


class Batch:
    """Three requests and a layer's cache, which a first step fills with `CACHED` tokens of each."""

    def __init__(self, config, kind=layers.Attention, dim=64, layout=KVCacheLayout.LBNHC, **options):
        self.config = config
        self.layer = self.new_layer(kind, dim, **options)
        dim_v = self.layer.head_size_v
        self.q, self.k, self.v = (
            [normal(length, heads, size) for length in LENGTHS]
            for heads, size in ((HEADS, dim), (KV_HEADS, dim), (KV_HEADS, dim_v))
        )
        blocks = len(LENGTHS) * BLOCKS_EACH
        self.table = torch.randperm(blocks).int().view(len(LENGTHS), -1)
        shape = (2, blocks, KV_HEADS, BLOCK, dim + dim_v)
        stored = torch.empty_permuted(shape, layout.stride_order, dtype=torch.bfloat16, device=DEVICE)
        self.layer.kv_cache = stored.fill_(torch.nan)[1]
        sizes = {"num_kv_heads": KV_HEADS, "head_size": dim, "head_size_v": dim_v}
        spec = AttentionSpec(block_size=BLOCK, dtype=torch.bfloat16, **sizes)
        self.builder = self.layer.attn_backend.get_builder_cls()(
            spec, [self.layer.layer_name], config, DEVICE
        )

    def new_layer(self, kind, dim, **options):
        name = f"check.{len(self.config.compilation_config.static_forward_context)}.attn"
        with DEVICE:
            return kind(HEADS, dim, dim**-0.5, num_kv_heads=KV_HEADS, prefix=name, **options)

    def metadata(self, begins, ends, **more):
        counts = [end - begin for begin, end in zip(begins, ends, strict=True)]
        offsets = ints([0, *counts]).cumsum(0).int()
        slots = (self.table[..., None] * BLOCK + torch.arange(BLOCK)).flatten(1)
        return CommonAttentionMetadata(
            query_start_loc=offsets.to(DEVICE),
            query_start_loc_cpu=offsets,
            seq_lens=ints(ends).to(DEVICE),
            seq_lens_cpu_upper_bound=ints(ends),
            num_reqs=len(ends),
            num_actual_tokens=sum(counts),
            max_query_len=max(counts),
            max_seq_len=max(ends),
            block_table_tensor=self.table.to(DEVICE),
            slot_mapping=self.rows(slots, begins, ends).to(DEVICE),
            **more,
        )

    @staticmethod
    def rows(requests, begins=CACHED, ends=LENGTHS):
        return torch.cat([x[begin:end] for x, begin, end in zip(requests, begins, ends, strict=True)])

    def call(self, layer, step, q, k, v):
        metadata, slots = self.builder.build(0, step), {layer.layer_name: step.slot_mapping}
        with set_forward_context({layer.layer_name: metadata}, self.config, slot_mapping=slots):
            return layer(q, k, v)

    def step(self, begins=CACHED, ends=LENGTHS, **more):
        inputs = (self.rows(x, begins, ends) for x in (self.q, self.k, self.v))
        return self.call(self.layer, self.metadata(begins, ends, **more), *inputs)

    def run(self, **more):
        self.step((0, 0, 0), CACHED)
        return self.step(**more)

    def expected(self, rule=causal):
        results = []
        for request, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            positions = torch.arange(len(q))
            results.append(exact(q, k, v, rule(positions[:, None], positions, request)))
        return self.rows(results)
