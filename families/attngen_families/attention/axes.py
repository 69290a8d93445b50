"""The axes and rules that prefill and decode share."""

from dataclasses import replace

from attngen_families.axes import HEAD_DIM, HEAD_DIMS, Axis, HeadDim, bulky_flag, flag
from attngen_families.common import DTYPE, KV_DTYPE
from attngen_families.family import Rule

_LAYOUTS = ("packed_qkv", "contiguous_q_kv", "q_paged_kv", "separate_q_k_v")
_MASKS = ("full", "causal", "window")
_E5M2 = ("e5m2", "fp8_e5m2", "float8_e5m2", "torch.float8_e5m2")  # FP8 caches' kernels read either format
PAGED = ("q_paged_kv",)
UNPAGED = tuple(layout for layout in _LAYOUTS if layout not in PAGED)
PAGED_ONLY = ("tree_mask", "beams", "ring")
WIDE = DTYPE.values
NARROW = ("fp8", "int8")  # of Q and K; V is FP8 with both

AXES = (
    replace(
        DTYPE,
        values=(*WIDE, *NARROW),
        aliases={**DTYPE.aliases, **{word: to for word, to in KV_DTYPE.aliases.items() if to in NARROW}},
    ),
    HEAD_DIM,
    replace(KV_DTYPE, aliases={**KV_DTYPE.aliases, **dict.fromkeys(_E5M2, "fp8")}),
    Axis(
        "layout",
        _LAYOUTS,
        default=_LAYOUTS,
        usual="separate_q_k_v",
        cpp_type="Layout",
        label="{value}",
        aliases={"packed": "packed_qkv", "paged": "q_paged_kv", "separate": "separate_q_k_v"},
    ),
    Axis(
        "mask",
        _MASKS,
        default=_MASKS,
        cpp_type="Mask",
        label="{value}",
        aliases={"none": "full", "sliding_window": "window"},
    ),
    flag("alibi"),
    flag("softcapping"),
    flag("return_softmax"),
    flag("sinks", default=(False, True)),
    flag("tree_mask", rare=True),
    flag("beams", rare=True),
    flag("ring", rare=True),
    flag("quantized_output", rare=True),
    bulky_flag("chunks"),
    bulky_flag("key_ranges"),
    bulky_flag("custom_mask"),
    bulky_flag("bias"),
    bulky_flag("distance_bias"),
    bulky_flag("token_sinks"),
    flag("fast_fp8"),
    flag("skip_softmax", rare=True, compiled=True),  # it changes the order of loads and steps
)


def _not_multiples_of(step: int) -> frozenset[HeadDim]:
    return frozenset(dim for dim in HEAD_DIMS if dim.qk % step or dim.v % step)


RULES = (
    Rule(
        "a quantised cache needs the layout q_paged_kv", {"layout": UNPAGED, "kv_dtype": KV_DTYPE.values[1:]}
    ),
    *(Rule(f"{name} needs the layout q_paged_kv", {"layout": UNPAGED, name: [True]}) for name in PAGED_ONLY),
    Rule(
        "quantized_output needs the layout q_paged_kv, or an 8-bit dtype",
        {"layout": UNPAGED, "dtype": WIDE, "quantized_output": [True]},
    ),
    Rule("an 8-bit dtype needs the kv_dtype same", {"dtype": NARROW, "kv_dtype": KV_DTYPE.values[1:]}),
    Rule(
        "an 8-bit dtype needs head sizes that are multiples of 16, up to 256",
        {"dtype": NARROW, "head_dim": _not_multiples_of(16) | {dim for dim in HEAD_DIMS if max(dim) > 256}},
    ),
    Rule(
        "the dtype int8 needs the layout separate_q_k_v, as its V is FP8",
        {"dtype": ["int8"], "layout": _LAYOUTS[:3]},
    ),
    Rule("fast_fp8 needs an 8-bit dtype", {"dtype": WIDE, "fast_fp8": [True]}),
    Rule(
        "an 8-bit cache needs head sizes that are multiples of 16",
        {"kv_dtype": ["fp8", "int8"], "head_dim": _not_multiples_of(16)},
    ),
    Rule(
        "an NVFP4 cache needs head sizes that are multiples of 32",
        {"kv_dtype": ["nvfp4"], "head_dim": _not_multiples_of(32)},
    ),
    Rule(
        "packed_qkv holds Q, K and V of one size, and contiguous_q_kv K and V",
        {"layout": _LAYOUTS[:2], "head_dim": frozenset(dim for dim in HEAD_DIMS if dim.qk != dim.v)},
    ),
    Rule("tree_mask needs a causal mask, with or without a window", {"mask": ["full"], "tree_mask": [True]}),
    Rule("ring needs a window", {"mask": ["full", "causal"], "ring": [True]}),
    Rule(
        "key_ranges excludes tree_mask, as it would show a draft other branches",
        {"key_ranges": [True], "tree_mask": [True]},
    ),
    Rule("key_ranges excludes ring, which lets old keys go", {"key_ranges": [True], "ring": [True]}),
    Rule(
        "distance_bias excludes tree_mask, which goes by depth",
        {"distance_bias": [True], "tree_mask": [True]},
    ),
    Rule("token_sinks take the place of sinks", {"token_sinks": [True], "sinks": [True]}),
    Rule("key_blocks needs the layout q_paged_kv", {"layout": UNPAGED, "key_blocks": [True]}),
    Rule(
        "key_blocks excludes key_ranges, which could reach unlisted blocks",
        {"key_blocks": [True], "key_ranges": [True]},
    ),
    Rule(
        "key_blocks excludes ring, whose slots hold no fixed blocks", {"key_blocks": [True], "ring": [True]}
    ),
)


def slab_bytes(dim: int) -> int:
    """Shared memory for one row of 16-bit channels, which is kept in whole 128-byte swizzle spans."""
    return -(-dim // 64) * 128
