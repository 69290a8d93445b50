"""attngen.distributed on the CPU path."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tests.integrations.layer import helix_ranks
from tests.integrations.layer.layer_oracle import ints

import attngen
from attngen._layer.distributed import _held, _shard

LAYERS = (
    attngen.AttentionLayer(heads=1, head_dim=8),
    attngen.AttentionLayer(heads=1, head_dim=8, latent_dim=8, scale=1.0),
)


@pytest.fixture(scope="module")
def outcomes():
    return helix_ranks.outcomes("cpu")


@pytest.mark.parametrize("name", helix_ranks.CASES)
def test_three_processes(outcomes, name):
    assert outcomes[name] == "passed", outcomes[name]


@given(
    layer=st.sampled_from(LAYERS),
    ranks=st.integers(1, 4),
    page_size=st.integers(1, 5),
    prompts=st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), max_size=3),
    generating=st.lists(st.tuples(st.integers(0, 20), st.integers(0, 3)), min_size=1, max_size=3),
    padding=st.integers(0, 2),
)
def test_each_token_has_one_owner_and_sees_that_rank_s_earlier_tokens(
    layer, ranks, page_size, prompts, generating, padding
):
    """A sequence is (cached, new). Both kinds have rows of padding, which are None here."""
    rows = [(b, cached + i) for b, (cached, new) in enumerate(prompts) for i in range(new)]
    rows += [None] * padding * bool(prompts)
    options = {
        "prompt_tokens": len(rows),
        "generation_tokens": 3,
        "q_lens": ints([n for _, n in generating], "cpu"),
    }
    for b, (cached, new) in enumerate(generating, len(prompts)):
        rows += [(b, cached + i) if i < new else None for i in range(3)]
    lengths = [cached + new for cached, new in prompts + generating]
    table = torch.randperm(len(lengths) * 30).view(-1, 30).int()
    batch = attngen.Batch.from_lengths(table, lengths, [new for _, new in prompts], **options)

    for rank in range(ranks):
        held = [token for token in range(30) if token // page_size % ranks == rank]
        assert [_held(n, page_size, rank, ranks) for n in lengths] == [
            sum(t < n for t in held) for n in lengths
        ]
        shard = _shard(layer, batch, page_size, rank, ranks)
        ends = [] if shard.key_ranges is None else shard.key_ranges[:, 1].tolist()
        ends += shard.kv_lens[shard.prompts :].tolist()
        for row, token in enumerate(rows):
            b, number = token or (0, -1)
            assert ends[row] == sum(t <= number for t in held)
            page, offset = divmod(ends[row] - 1, page_size)
            assert shard.slot_mapping[row] == (table[b, page] * page_size + offset if number in held else -1)
            if token:
                assert shard.positions[row] == number
                own = b if row < shard.prompt_tokens else shard.prompts + row - shard.prompt_tokens
                assert torch.equal(shard.page_table[own], table[b])


@pytest.mark.parametrize("layer", LAYERS)
@given(
    name=st.sampled_from(["kv_lens", "page_table", "q_lens", "cu_seqlens_q"]),
    junk=st.sampled_from([-(2**31), -5, -1, 40, 2**29, 2**31 - 1]),
)
def test_junk_in_one_sequence_moves_no_other_s_tokens(layer, name, junk):
    """The last of two prompts, and the last of two sequences that generate."""
    table, q_lens = torch.arange(12).view(4, 3).int(), ints([2, 1], "cpu")
    batch = attngen.Batch.from_lengths(table, [9, 7, 12, 5], [3, 4], generation_tokens=2, q_lens=q_lens)
    before = _shard(layer, batch, 2, 0, 2)
    getattr(batch, name)[-1] = junk
    after = _shard(layer, batch, 2, 0, 2)
    own = range(3, 7) if name == "cu_seqlens_q" else range(9, 11)
    others = [row for row in range(11) if row not in own]
    assert torch.equal(after.slot_mapping[others], before.slot_mapping[others])
    slots = after.slot_mapping[list(own)]
    assert ((slots == -1) | (slots >= 24)).all()  # dropped, or outside the pool for the append to report
    if junk > 0 and name != "page_table" and own[0] >= after.prompt_tokens:
        assert after.kv_lens[after.prompts + own[0] - after.prompt_tokens] > 6  # past the table
