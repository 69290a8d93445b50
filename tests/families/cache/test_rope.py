"""RoPE tables and rotations, against Hugging Face transformers."""

import math

import pytest
import torch
import transformers
from transformers.models.gemma4 import modeling_gemma4
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama
from transformers.models.qwen2_vl import modeling_qwen2_vl
from transformers.models.qwen3_vl import modeling_qwen3_vl

from attngen import rope

DIM, ORIGINAL, BASE = 64, 512, 50_000.0
DIVISORS = {
    "short_factor": [1 + index / 50 for index in range(DIM // 2)],
    "long_factor": [1 + index / 2 for index in range(DIM // 2)],
}
SCALINGS = [
    ("plain", {}),
    ("linear", {"factor": 4.0}),
    ("dynamic", {"factor": 4.0}),
    ("llama3", {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}),
    ("llama3", {"factor": 4.0, "low_freq_factor": 2.0, "high_freq_factor": 2.0}),
    ("yarn", {"factor": 4.0}),
    ("yarn", {"factor": 4.0, "truncate": False, "beta_fast": 16.0, "beta_slow": 2.0}),
    ("yarn", {"factor": 4.0, "attention_factor": 1.3}),
    ("yarn", {"factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.707}),
    ("longrope", {"factor": 4.0, **DIVISORS}),
    ("longrope", {"factor": 4.0, "attention_factor": 1.1, **DIVISORS}),
]


def assert_near(found, expected, length):
    """transformers rounds its frequencies and its angles, which reach `length`, to float32."""
    bound = 2 * length * torch.finfo(torch.float32).eps * expected.abs().max().item()
    torch.testing.assert_close(found, expected, atol=bound, rtol=0)


@pytest.mark.parametrize("length", [300, ORIGINAL, ORIGINAL + 1, 4 * ORIGINAL])
@pytest.mark.parametrize(("kind", "options"), SCALINGS, ids=[kind for kind, _ in SCALINGS])
def test_tables(kind, options, length):
    parameters = {"rope_type": kind.replace("plain", "default"), "rope_theta": BASE, **options}
    if kind in ("llama3", "yarn", "longrope"):
        parameters["original_max_position_embeddings"] = ORIGINAL
    longest = ORIGINAL if kind == "dynamic" else 4 * ORIGINAL
    config = transformers.LlamaConfig(
        head_dim=DIM, max_position_embeddings=longest, rope_parameters=parameters
    )
    expected = modeling_llama.LlamaRotaryEmbedding(config)(torch.zeros(1), torch.arange(length)[None])

    original = {} if kind in ("plain", "linear") else {"original_length": ORIGINAL}
    tables = getattr(rope, kind)(DIM, length, base=BASE, **options, **original)
    for found, theirs in zip(tables, expected, strict=True):
        assert_near(found, theirs[0, :, : DIM // 2], length)


def test_gemma_4_s_global_layers_turn_a_share_of_the_pairs_of_a_whole_head():
    x, positions = torch.randn(2, 9, 3, 512), torch.randint(100, (2, 9))
    embedding = modeling_gemma4.Gemma4TextRotaryEmbedding(transformers.Gemma4TextConfig())
    expected = modeling_gemma4.apply_rotary_pos_emb(
        x, *embedding(x, positions, "full_attention"), unsqueeze_dim=2
    )
    found = rope.rotate(x, rope.proportional(512, 100, rotated_share=0.25, base=1e6), positions)
    assert_near(found, expected, 100)
    assert torch.equal(found[..., 64:256], x[..., 64:256])
    with pytest.raises(ValueError, match="rotated_share"):
        rope.proportional(512, 100, rotated_share=25)


def test_far_positions_are_as_exact_as_near_ones():
    cos, sin = rope.plain(4, 1_000_001, base=7)
    angle = 1e6 / math.sqrt(7)
    assert (cos[-1, 1].item(), sin[-1, 1].item()) == pytest.approx(
        (math.cos(angle), math.sin(angle)), abs=6e-8
    )


def test_tables_go_to_the_given_or_the_default_device():
    assert rope.plain(8, 4, device="meta")[0].is_meta
    with torch.device("meta"):
        assert rope.longrope(DIM, 4, factor=2, original_length=2, **DIVISORS)[1].is_meta


def test_neox_pairing():
    x, positions = torch.randn(2, 9, 3, DIM), torch.randint(100, (2, 9))
    embedding = modeling_llama.LlamaRotaryEmbedding(transformers.LlamaConfig(head_dim=DIM))
    expected, _ = modeling_llama.apply_rotary_pos_emb(x, x, *embedding(x, positions), unsqueeze_dim=2)
    assert_near(rope.rotate(x, rope.plain(DIM, 100), positions), expected, 100)


def test_gptj_pairing_of_part_of_a_head():
    x, positions = torch.randn(2, 9, 3, DIM), torch.randint(100, (2, 9))
    sin, cos = modeling_gptj.create_sinusoidal_positions(100, 20)[positions].chunk(2, -1)
    expected = torch.cat([modeling_gptj.apply_rotary_pos_emb(x[..., :20], sin, cos), x[..., 20:]], -1)
    assert_near(rope.rotate(x, rope.plain(20, 100), positions, rope_interleaved=True), expected, 100)


@pytest.mark.parametrize(
    ("config_class", "embedding_class", "sections", "interleaved"),
    [
        (transformers.Qwen2VLTextConfig, modeling_qwen2_vl.Qwen2VLRotaryEmbedding, [16, 24, 24], False),
        (transformers.Qwen3VLTextConfig, modeling_qwen3_vl.Qwen3VLTextRotaryEmbedding, [24, 20, 20], True),
        (transformers.Qwen3VLTextConfig, modeling_qwen3_vl.Qwen3VLTextRotaryEmbedding, [35, 19, 10], True),
    ],
)
def test_mrope(config_class, embedding_class, sections, interleaved):
    x, positions = torch.randn(2, 9, 3, 128), torch.randint(100, (3, 2, 9))
    parameters = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections}
    config = config_class(hidden_size=1024, num_attention_heads=8, rope_parameters=parameters)
    expected, _ = modeling_llama.apply_rotary_pos_emb(
        x, x, *embedding_class(config)(x, positions), unsqueeze_dim=2
    )
    tables = rope.plain(128, 100, base=100)
    found = rope.rotate(x, tables, positions, mrope_sections=sections, mrope_interleaved=interleaved)
    assert_near(found, expected, 100)


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("yarn", {"dim": 7}, "dim"),
        ("yarn", {"length": 0}, "length"),
        ("yarn", {"base": 1}, "base"),
        ("yarn", {"mscale": 1.0}, "mscale_all_dim"),
        ("yarn", {"mscale": 1.0, "mscale_all_dim": 1.0, "attention_factor": 1.0}, "attention_factor"),
        ("dynamic", {"factor": math.nan}, "factor"),
        ("dynamic", {"original_length": 0}, "original_length"),
        ("llama3", {"high_freq_factor": 0.5}, "high_freq_factor"),
        ("longrope", DIVISORS | {"long_factor": [1.0]}, "long_factor"),
        ("longrope", DIVISORS | {"short_factor": [0.0] * 32}, "short_factor"),
    ],
)
def test_bad_parameters_are_named(kind, change, named):
    with pytest.raises(ValueError, match=named):
        getattr(rope, kind)(**{"dim": DIM, "length": 8, "factor": 2, "original_length": 4} | change)
