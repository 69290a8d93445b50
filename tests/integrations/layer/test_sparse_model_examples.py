"""The examples of DeepSeek-V4 and MiniMax-M3 against Transformers' layers, in one pass and in steps."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tests.integrations.layer.generation_cases import example

import attngen
from attngen.reference import indexer

v4, m3, serving = map(example, ("deepseek_v4_layer", "minimax_m3_layer", "serving_steps"))

SIZES = v4.Sizes(hidden=64, q_rank=32, heads=2, window=16, index_heads=16, topk=8, o_groups=2, o_rank=16)
RATIOS, LENGTHS = (0, 4, 128), (258, 35)
ONE_PASS = [[(length, 0) for length in LENGTHS]]
# Steps end on both sides of the edges of the window and of each kind of group, and drafts cross them.
IN_STEPS = [
    [(3, 0), (15, 0)],
    [(1, 3), (1, 3)],
    [(122, 3), (1, 0)],
    [(1, 3), (0, 0)],
    [(1, 0), (14, 2)],
    [(127, 2), (1, 0)],
    [(3, 0), (3, 1)],
]


def in_fp8(x):
    return indexer.dequantize(indexer.quantize(x.flatten(0, -2), power_of_two=True)).view_as(x)


@pytest.fixture(scope="module")
def seen():
    """Each layer's weights, and its input and output for each sequence."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.DeepseekV4Config(
        vocab_size=300,
        hidden_size=SIZES.hidden,
        q_lora_rank=SIZES.q_rank,
        num_attention_heads=SIZES.heads,
        sliding_window=SIZES.window,
        index_n_heads=SIZES.index_heads,
        index_topk=SIZES.topk,
        o_groups=SIZES.o_groups,
        o_lora_rank=SIZES.o_rank,
        num_hidden_layers=len(RATIOS),
        compress_ratios=list(RATIOS),
        mlp_layer_types=["moe"] * len(RATIOS),
        moe_intermediate_size=16,
        n_routed_experts=2,
        num_experts_per_tok=1,
        attn_implementation="eager",
    )
    model, layers = transformers.DeepseekV4Model(config).eval().requires_grad_(False), {}
    for ratio, layer in zip(RATIOS, model.layers, strict=True):
        own = layer.self_attn.state_dict()
        weights = v4.random_weights(replace(SIZES, ratio=ratio), torch.float32, "cpu")
        layer.self_attn.load_state_dict({name: weights[name] for name in own})
        layers[ratio] = found = SimpleNamespace(weights=weights, inputs=[], outputs=[])
        layer.self_attn.q_a_proj.register_forward_pre_hook(lambda _, x, to=found: to.inputs.append(x[0][0]))
        layer.self_attn.o_b_proj.register_forward_hook(lambda *call, to=found: to.outputs.append(call[2][0]))
        if ratio == 4:  # so that both choose by the same scores
            scorer = layer.self_attn.compressor.indexer.scorer
            scorer.register_forward_pre_hook(lambda _, x: (in_fp8(x[0]), in_fp8(x[1].bfloat16()), x[2]))
    for length in LENGTHS:
        model(torch.randperm(300)[None, :length], use_cache=False)
    return layers


def outputs(ratio, weights, inputs, plan, sizes=SIZES):
    layer = v4.Layer(replace(sizes, ratio=ratio), weights, len(LENGTHS), max(LENGTHS) + 3)
    return torch.cat(serving.run(layer, inputs, plan))


@pytest.mark.parametrize("plan", [ONE_PASS, IN_STEPS], ids=["one pass", "in steps"])
@pytest.mark.parametrize("ratio", RATIOS)
def test_a_layer_matches_transformers(seen, ratio, plan):
    layer = seen[ratio]
    found = outputs(ratio, layer.weights, layer.inputs, plan)
    torch.testing.assert_close(found, torch.cat(layer.outputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("ratio", RATIOS)
def test_the_kernels_lose_at_most_twice_what_the_cpu_path_does_in_bfloat16(cuda, ratio):
    torch.manual_seed(0)
    sizes = replace(SIZES, ratio=ratio, topk=max(LENGTHS) // 4)  # no rounding can change the choice
    weights = v4.random_weights(sizes, torch.bfloat16, "cpu")
    inputs = [torch.randn(length, SIZES.hidden).bfloat16() for length in LENGTHS]

    def on(convert):
        moved = {name: convert(weight) for name, weight in weights.items()}
        return outputs(ratio, moved, list(map(convert, inputs)), IN_STEPS, sizes).float().cpu()

    exact, plain, found = on(torch.Tensor.float), on(torch.Tensor.cpu), on(lambda x: x.to(cuda))
    assert ((found - exact).norm(dim=1) <= 2 * (plain - exact).norm(dim=1).max()).all()


M3 = m3.Sizes(hidden=64, heads=4, kv_heads=2, block_size=16, topk=3)


@pytest.mark.parametrize("plan", [ONE_PASS, IN_STEPS], ids=["one pass", "in steps"])
def test_a_layer_of_minimax_m3_matches_transformers(plan):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.MiniMaxM3VLTextConfig(
        vocab_size=300,
        bos_token_id=None,
        eos_token_id=None,
        hidden_size=M3.hidden,
        num_attention_heads=M3.heads,
        num_key_value_heads=M3.kv_heads,
        index_n_heads=M3.kv_heads,
        index_block_size=M3.block_size,
        index_topk_blocks=M3.topk,
        num_hidden_layers=1,
        layer_types=["indexed_attention"],
        mlp_layer_types=["dense"],
        dense_intermediate_size=16,
        partial_rotary_factor=0.5,
        attn_implementation="eager",
    )
    model = transformers.MiniMaxM3VLTextModel(config).eval().requires_grad_(False)
    theirs, weights = model.layers[0].self_attn, m3.random_weights(M3, torch.float32, "cpu")
    theirs.load_state_dict(weights)
    inputs, expected = [], []
    theirs.q_proj.register_forward_pre_hook(lambda _, x: inputs.append(x[0][0]))
    theirs.o_proj.register_forward_hook(lambda *call: expected.append(call[2][0]))
    for length in LENGTHS:
        model(torch.randperm(300)[None, :length], use_cache=False)
    found = serving.run(m3.Layer(M3, weights, len(LENGTHS), max(LENGTHS) + 3), inputs, plan)
    torch.testing.assert_close(torch.cat(found), torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_the_examples_pass_their_own_checks(device, capsys):
    v4.main(SIZES, [126, 20], device)
    m3.main(M3, [126, 20], device)
    assert capsys.readouterr().out.count("agree with one pass") == 4


@pytest.mark.parametrize("tokens", [2, 4096], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("model", "sizes", "families"),
    [
        (v4, v4.Sizes(ratio=0), "gated_norm mla mla_cache"),
        (v4, v4.Sizes(ratio=128), "compress_kv gated_norm mla mla_cache"),
        (v4, v4.Sizes(ratio=4), "append_kv compress_kv gated_norm index_cache indexer mla mla_cache topk"),
        (m3, m3.Sizes(), "append_kv compress_kv {lists} gated_norm topk"),
    ],
    ids=["sliding", "heavily compressed", "compressed sparse", "block sparse"],
)
def test_the_library_has_kernels_for_a_layer_of_real_size(library_dir, model, sizes, families, tokens):
    layer = model.Layer(sizes, model.random_weights(sizes, torch.bfloat16, "meta"), 2, 65536)
    batch = serving.batch_of(layer.tables, [60000] * 2, [tokens // 2] * 2)
    x = torch.empty(tokens, sizes.hidden, dtype=torch.bfloat16, device="meta")
    expected = families.format(lists="decode" if tokens == 2 else "query_lists").split()
    assert {name.split("_sm")[0] for name in attngen.explain(layer, x, batch, sm=90)} == set(expected)
