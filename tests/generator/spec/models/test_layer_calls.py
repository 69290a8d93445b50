"""What --model plans for each kind of layer serves that layer's real calls, for prompts and for decodes.

The library under test explains the calls. Asked for a card that it lacks, it names their variants.
"""

import json
import os
from pathlib import Path

import pytest
import torch
import yaml
from tests.generator.spec.models.configs import families_of
from tests.support.generator_helpers import gen_kernels

import attngen
from attngen import AttentionLayer, BlockIndexer, Compressor, RowIndexer, indexer, linear
from attngen._core import planning
from attngen_families import regions
from attngen_families.registry import families
from attngen_generator.plan import selection
from attngen_generator.spec.models import read_model

UNBUILT_SM, KEYS = 89, 8192
STEPS = {"prefill": (2, 2048), "decode": (32, 1), "drafts": (4, 3)}  # sequences, and the new tokens of each


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def rope(channels):
    return (blank(KEYS, channels // 2, dtype=torch.float32),) * 2


def attention(**settings):
    """Gives the function that makes such a layer's calls."""

    def calls(sequences, each):
        layer, table = AttentionLayer(**settings), blank(sequences, KEYS // 64, dtype=torch.int32)
        room = {"compressed_pages": 8, "sequences": 8} if layer.compressor else {}
        lengths = {"prompt_lens": [each] * sequences} if each > 3 else {"generation_tokens": each}
        more = {"compressed_page_table": table, "state_slots": table[:, 0]}
        batch = attngen.Batch.from_lengths(table, [KEYS] * sequences, **lengths, **more)
        chosen = {"indices": select(sequences, each)} if layer.sparse else {}
        layer(
            blank(batch.tokens, sum(layer.qkv_widths)),
            batch,
            layer.new_pool(8, 64, device="meta", **room),
            **chosen,
        )

    return calls


def select(sequences, each, **candidates):
    cache, ints = indexer.new_cache(8, 64, 128, device="meta"), {"dtype": torch.int32}
    paging = blank(sequences, KEYS // 64, **ints), blank(sequences, **ints)
    indexer.append(blank(sequences, each, 128), cache, *paging)
    q, weights = (
        indexer.quantize(blank(sequences, each, 32, 128)),
        blank(sequences * each, 32, dtype=torch.float32),
    )
    if not candidates:
        return indexer.paged_select(q, cache, weights, *paging, 2048, slots=True)
    blocks = indexer.topk(
        indexer.logit_maxima(indexer.paged_logits(q, cache, weights, *paging), **candidates), 256
    )
    listed = candidates | {"blocks": blocks}
    return indexer.topk(indexer.paged_logits(q, cache, weights, *paging, **listed), 512, **listed)


def among_candidates(sequences, each):
    chosen = select(sequences, each, block_size=8)
    caches = (blank(8, 64, 1, row, dtype=torch.uint8) for row in (528, 288))
    attngen.mla.sparse(
        blank(len(chosen), 64, 512),
        next(caches),
        chosen,
        scale=1.0,
        rope_dim=0,
        extra_cache=next(caches),
        extra_indices=chosen,
        scales_after="row",
    )


def among_groups(sequences, each):
    """As in Qwen 4. The last place of a list is for the group that is not complete."""
    q, pool, ints = blank(sequences, each, 16, 256), blank(8, 64, 2, 256), {"dtype": torch.int32}
    paging, keys = (
        (blank(sequences, KEYS // 64, **ints), blank(sequences, **ints)),
        indexer.new_cache(8, 16, 256, device="meta"),
    )
    state = {"state": blank(8, 8, 1, 256, dtype=torch.float32), "state_page_table": paging[0][:, :1]}
    attngen.compress_kv(q[:, :, 0], None, keys, *paging, ratio=4, norm_eps=1e-6, **state)
    groups, weights = blank(sequences * each, 513, **ints), blank(sequences * each, 16, dtype=torch.float32)
    indexer.paged_select(indexer.quantize(q), keys, weights, *paging, 512, out=groups[:, :-1])
    lists = {"query_key_blocks": groups.view(sequences, each, 1, -1), "key_block_size": 4}
    attngen.paged_attention(q, pool, pool, *paging, causal=True, **lists)


def delta_rule(sequences, each):
    x, slots = blank(sequences, each, 32, 128), blank(sequences, dtype=torch.int32)
    by_head = blank(sequences, each, 32, dtype=torch.float32)
    linear.causal_conv(x.flatten(2), blank(4096, 4), state=blank(8, 3, 4096), slots=slots)
    out = linear.delta_rule(
        x, x, x, by_head, by_head, sinks(32), state=blank(8, 32, 128, 128, dtype=torch.float32), slots=slots
    )
    linear.gated_norm(out, x, eps=1e-6)


def sinks(heads):
    return blank(heads, dtype=torch.float32)


def latent(heads, key_dim, v_dim, **more):
    weight = blank(heads * (key_dim + v_dim), 512)
    return attention(
        heads=heads,
        head_dim=key_dim + 64,
        v_dim=v_dim,
        latent_dim=512,
        up_projection=weight,
        rope=rope(64),
        **more,
    )


V4 = {
    "heads": 64,
    "head_dim": 512,
    "shared_kv": True,
    "kv_dtype": torch.uint8,
    "norm_eps": 1e-6,
    "sinks": sinks(64),
}
V4 |= {"rope": rope(64), "rope_interleaved": True, "window": (127, 0)}
M3 = {"heads": 64, "kv_heads": 4, "head_dim": 128, "norm_eps": 1e-6, "rope": rope(64)}
OSS = {"heads": 64, "kv_heads": 8, "head_dim": 64, "rope": rope(64), "sinks": sinks(64)}
MIMO = {"heads": 64, "head_dim": 192, "v_dim": 128, "rope": rope(64)}
SCOUT = {"heads": 40, "kv_heads": 8, "head_dim": 128}
GEMMA = {"heads": 8, "kv_heads": 4, "norm_eps": 1e-6, "norm_v": True}
TWO = ["sliding_attention", "full_attention"]
# Each model's fields, and the calls of its layers in order.
MODELS = {
    "deepseek_v4": (
        {"compress_ratios": [0, 4, 128]},
        attention(**V4),
        attention(**V4, compressor=Compressor(4, True, rewind=2), indexer=RowIndexer(64, 128, 512)),
        attention(**V4, compressor=Compressor(128, rewind=2)),
    ),
    "deepseek_v41": (
        {
            "head_dim": 512,
            "num_attention_heads": 64,
            "num_key_value_heads": 1,
            "sliding_window": 128,
            "index_topk": 512,
        }
        | {"compress_ratios": [2, 1], "kv_source_layer_ids": [0], "index_source_layer_ids": [0, 1]}
        | {"candidate_topk_blocks": 256, "candidate_block_size": 8, "candidate_source_layer_id": 0},
        attention(**V4, compressor=Compressor(2, rewind=2), indexer=RowIndexer(32, 128, 512)),
        among_candidates,
    ),
    "minimax_m3": (
        {"sparse_attention_config": {"sparse_attention_freq": [0, 1]}},
        attention(**M3),
        attention(**M3, indexer=BlockIndexer(128, 128, 16)),
    ),
    "qwen4_text": ({"layer_types": ["linear_attention", "full_attention"]}, delta_rule, among_groups),
    "deepseek_v3": ({}, latent(128, 128, 128)),
    "deepseek_v32": ({}, latent(128, 128, 128, sparse=True, kv_dtype=torch.uint8)),
    "glm_moe_dsa": ({}, latent(64, 192, 256, sparse=True)),
    "gpt_oss": ({"layer_types": TWO}, attention(**OSS, window=(127, 0)), attention(**OSS)),
    "mimo_v2_flash": (
        {"layer_types": TWO, "swa_num_key_value_heads": 8},
        attention(**MIMO, kv_heads=8, window=(127, 0), sinks=sinks(64)),
        attention(**MIMO, kv_heads=4),
    ),
    "llama4_text": ({"no_rope_layers": [1, 0]}, attention(**SCOUT, chunk_size=8192), attention(**SCOUT)),
    "gemma4_text": (
        {"layer_types": TWO},
        attention(**GEMMA, head_dim=256, window=(511, 0)),
        attention(**GEMMA, head_dim=512),
    ),
    "qwen3_next": (
        {"layer_types": ["linear_attention", "full_attention"]},
        delta_rule,
        attention(heads=16, kv_heads=2, head_dim=256),
    ),
}


def needed_by(calls, step, monkeypatch):
    """The names of the kernels, and the spec's entries for the variants."""
    plan, entries = planning.plan, []

    def plan_and_note(name, arguments, backend, sm, device):
        with pytest.raises(attngen.NoKernelError) as miss:
            plan(name, arguments, backend, UNBUILT_SM, device)
        entries.extend(yaml.safe_load(str(miss.value).rpartition("covers:")[2]).items())
        return plan(name, arguments, backend, sm, device)

    with monkeypatch.context() as patches:
        patches.setattr(planning, "plan", plan_and_note)
        return attngen.explain(calls, *step, sm=90), entries


def is_covered(plan, family, matrix):
    (part,) = (part for part in plan.families if part.family.name == family)
    given = matrix | {"sm": 90}
    if isinstance(sizes := given.get("head_dim"), dict):
        # At size 512, the call that misses is that for half of V.
        given["head_dim"] = "{qk}/{v}".format(**sizes).replace("512/256", "512")
    box = {
        axis.name: frozenset([axis.parse(str(given[axis.name]))] if axis.name in given else axis.default)
        for axis in families()[family].axes
    }
    return regions.subtract([box | {"sm": frozenset([90])}], *part.covered) == []


@pytest.mark.parametrize("model_type", MODELS)
def test_each_kind_of_layer_is_planned_with_what_its_calls_need(
    model_type, library_dir, tmp_path, monkeypatch
):
    fields, *layers = MODELS[model_type]
    common = {"model_type": model_type, "dtype": "bfloat16", "num_hidden_layers": len(layers)}
    (path := tmp_path / "config.json").write_text(json.dumps(common | fields))
    result = gen_kernels("plan", "--sm", "90", "--model", path)
    assert result.exit_code == 0 and result.stderr == ""
    _, *sections = result.stdout.split(f"{path}: ")
    printed = {
        title.split()[1]: families_of(" ".join(names).split())
        for title, *names in map(str.splitlines, sections)
    }
    with selection.chosen_spec(None, [read_model(path)], [], None) as spec:
        plan = selection.plan_for(spec, ["90"], [], [])
    for index, calls in enumerate(layers):
        for step in STEPS.values():
            kernels, entries = needed_by(calls, step, monkeypatch)
            assert families_of(kernels) <= printed[str(index)], (index, step)
            for family, (entry,) in entries:
                assert is_covered(plan, family, entry["matrix"]), (index, step, family, entry)


def test_published_configs_are_planned_with_no_warning():
    if not (folder := os.environ.get("ATTNGEN_TEST_MODEL_CONFIGS")):
        pytest.skip("needs ATTNGEN_TEST_MODEL_CONFIGS")
    result = gen_kernels("plan", "--sm", "90", "--model", *sorted(Path(folder).glob("*.json")))
    assert result.exit_code == 0 and result.stderr == ""
