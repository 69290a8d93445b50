"""When AttentionLayer looks for shared prefixes, and which calls get them."""

from dataclasses import replace

import pytest
import torch
from tests.integrations.layer.layer_cases import LAYERS
from tests.integrations.layer.layer_oracle import heads_layer, ints
from tests.integrations.layer.sharing_cases import Group, noted_calls
from torch._dynamo.testing import CompileCounterWithBackend

import attngen
from attngen._layer import sharing

CPU = torch.device("cpu")
BOTH_KINDS = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)


@BOTH_KINDS
def test_the_first_layer_finds_the_groups_of_every_step_for_all_layers(make):
    group = Group(make, CPU)
    batch = group.batch()
    with noted_calls() as calls, torch.inference_mode():
        group.assert_right(group.step(batch))
    found = batch._shared_prefixes
    assert calls == ["find", "shared", "shared"] and (found[:, 1] == 256).all()
    batch.kv_lens[3] = 0
    group.step(batch)
    assert batch._shared_prefixes is found and found[3].tolist() == [-1, 0]


@pytest.mark.parametrize(
    ("settings", "fields", "options"),
    [
        ({"count": sharing.FEWEST_DECODES - 1}, {}, {}),
        ({"batch_invariant": True}, {}, {}),
        ({"window": (9, 0)}, {}, {}),
        ({"chunk_size": 64}, {}, {}),
        ({"alibi_slopes": torch.ones(6)}, {}, {}),
        ({"distance_bias": torch.ones(6, 3)}, {}, {}),
        ({"skip_softmax": 1.0}, {}, {}),
        ({}, {"distinct_pages": True}, {}),
        ({}, {"cache_indirection": torch.zeros(8, 1, 272, dtype=torch.int32)}, {}),
        ({}, {}, {"bias": torch.zeros(1, 1, 1, 1)}),
        ({}, {}, {"key_blocks": ints([[[0]]] * 8, CPU), "key_block_size": 16}),
    ],
)
def test_they_are_left_out_where_they_cannot_pay(settings, fields, options):
    group = Group(heads_layer, CPU, **settings)
    with noted_calls() as calls:
        group.step(group.batch(**fields), **options)
    assert calls[-2:] == ["plain", "plain"]


def test_a_mixed_step_shares_among_its_generating_sequences():
    group = Group(heads_layer, CPU, count=sharing.FEWEST_DECODES + 1)
    with noted_calls() as calls:
        group.assert_right(group.step(group.batch(1)))
        group.step(group.batch(1, 1))
    assert calls == ["find", "shared", "shared", "plain", "plain"]


def test_a_first_layer_with_a_window_finds_them_for_the_others():
    group = Group(heads_layer, CPU)
    group.layers[0] = replace(group.layers[0], window=(9, 0))
    with noted_calls() as calls:
        group.step(group.batch())
    assert calls == ["find", "plain", "shared"]


@BOTH_KINDS
@pytest.mark.parametrize("is_whole", [True, False], ids=["step", "each layer"])
def test_compiled_layers_find_them_in_every_step(make, is_whole):
    torch.compiler.reset()
    group, counter = Group(make, CPU), CompileCounterWithBackend("aot_eager")
    step = group.step
    if is_whole:
        step = torch.compile(step, fullgraph=True, backend=counter)
    else:
        call = torch.compile(lambda layer, *args: layer(*args), fullgraph=True, backend=counter)

        def step(batch):
            return [call(layer, group.qkv, batch, group.pool) for layer in group.layers]

    batch = group.batch()
    group.assert_right(step(batch))
    batch.kv_lens[3] = 0
    step(batch)
    assert batch._groups[1][2:4, 1].tolist() == [256, 0]
    code = "".join(graph.code for graph in counter.graphs)
    assert counter.frame_count == (1 if is_whole else 2)
    assert code.count("'find_shared_prefixes'") == 1 and code.count(" shared_prefixes") == 2


def test_every_layer_s_plan_has_room_for_them_if_the_library_has_the_family(library_dir, monkeypatch):
    group = Group(heads_layer, CPU, count=64, prefix=1024)

    def plans(**fields):
        return [attngen.explain(x, group.qkv, group.batch(**fields), group.pool, sm=90) for x in group.layers]

    def mentions(kernels):
        return sum(name.startswith("shared_prefixes") for name in kernels)

    assert [*map(mentions, plans())] == [2, 1] and not any(map(mentions, plans(distinct_pages=True)))
    assert not sharing._is_built(120, 0)
    monkeypatch.setattr(sharing, "_is_built", lambda sm, device: False)
    assert plans()[0][0].startswith("append_kv")
