"""The planner's kernel, run on the CPU."""

import heapq
import itertools
import random
from collections import defaultdict, namedtuple

import pytest
import torch

Setting = namedtuple(
    "Setting",
    "kv_heads group window multiprocessors passes staged_rows keeps_parts takes_all",
    defaults=(8, 4, 1 << 29, 132, 0, 0, 0, 0),
)
Ticket = namedtuple("Ticket", "pass_ request kv_head token first_key end_key split result origin")
Plan = namedtuple("Plan", "teams splits blocks tickets")


def planned(probe, requests, setting=Setting(), key_ranges=None):  # noqa: B008
    """A request is its queries and its keys."""
    queries, keys = zip(*requests, strict=True)
    numbers = ([len(requests), *setting], [0, *itertools.accumulate(queries)], keys, [0] * 7)
    *inputs, summary = (torch.tensor(values, dtype=torch.int32) for values in numbers)
    rows = torch.empty(50_000, len(Ticket._fields), dtype=torch.int32)
    count = probe("plan", *inputs, key_ranges, summary, rows)
    teams, splits, *blocks = summary.tolist()
    return Plan(teams, splits, blocks[: 1 + setting.passes], [Ticket(*row) for row in rows[:count].tolist()])


def steps_until_done(plan):
    """Of the last pass, with a step for each tile's start and end, and two more for a part's."""
    ends = [0] * plan.blocks[-1]
    for ticket in plan.tickets:
        if ticket.pass_ == len(plan.blocks) - 1:
            steps = -(-(ticket.end_key - ticket.first_key) // 128)
            heapq.heapreplace(ends, ends[0] + steps + (1 if ticket.split < 0 else 3))
    return max(ends)


def random_call(rng):
    def length(most):
        return int(most ** rng.uniform(0.3, 1))

    requests = [(rng.choice([0, 1, 3]), length(9000)) for _ in range(rng.choice([0, 2, 40]))]
    for _ in range(rng.choice([1, 1, 2, 7, 40])):
        queries = length(1500)
        requests.append((queries, rng.choice([0, queries, queries + length(40000), queries + length(40000)])))
    rng.shuffle(requests)
    passes = rng.choice([0, 1, 4])
    return requests, Setting(
        kv_heads=rng.choice([1, 2, 8]),
        group=rng.choice([1, 4, 16]),
        window=rng.choice([1 << 29, 1 << 29, 1000]),
        multiprocessors=rng.choice([132, 132, 16, 4]),
        passes=passes,
        staged_rows=rng.choice([3000, 50_000, 500_000]),
        keeps_parts=not passes and rng.random() < 0.3,
    )


@pytest.mark.parametrize("seed", range(60))
def test_every_key_of_every_tile_is_attended_once(probe, seed):
    requests, setting = random_call(random.Random(seed))
    plan, tile_tokens = planned(probe, requests, setting), 128 // setting.group
    tiles = defaultdict(list)
    for ticket in plan.tickets:
        tiles[ticket.request, ticket.kv_head, ticket.token].append(ticket)

    assert set(tiles) == {
        (request, head, token)
        for request, (queries, _) in enumerate(requests)
        for head in range(setting.kv_heads * (queries * setting.group > 32))
        for token in range(0, queries, tile_tokens)
    }
    for (request, _, token), parts in tiles.items():
        queries, keys = requests[request]
        position = keys - queries + token
        end = min(max(position + tile_tokens, 0), keys)
        assert parts[0].first_key == max(position - setting.window, 0) and parts[-1].end_key == end
        assert all(
            a.end_key == b.first_key and a.result + 1 == b.result for a, b in itertools.pairwise(parts)
        )
        assert len({(part.split, part.pass_) for part in parts}) == 1
        assert parts[0].split >= 0 or not (setting.keeps_parts or parts[1:])

    assert sorted(parts[0].split for parts in tiles.values() if parts[0].split >= 0) == list(
        range(plan.splits)
    )
    results = [ticket.result for ticket in plan.tickets if ticket.split >= 0]
    assert len(set(results)) == len(results)
    assert max(results, default=0) < 4 * setting.multiprocessors + setting.keeps_parts * len(tiles)
    assert all(0 < plan.blocks[ticket.pass_] <= setting.multiprocessors for ticket in plan.tickets)
    assert (plan.teams > 0) == any(0 < queries * setting.group <= 32 for queries, _ in requests)


@pytest.mark.parametrize("seed", range(60, 100))
def test_staged_heads_lie_apart_within_the_workspace(probe, seed):
    requests, setting = random_call(random.Random(seed))
    setting = setting._replace(passes=setting.passes or 2, keeps_parts=False)
    passes = defaultdict(set)
    for ticket in planned(probe, requests, setting).tickets:
        queries, keys = requests[ticket.request]
        if ticket.pass_ and keys:
            first = ticket.origin + max(keys - queries - setting.window, 0)
            passes[ticket.pass_].add((first, ticket.origin + keys, ticket.request, ticket.kv_head))
    for heads in passes.values():
        ends = [0, *(row for head in sorted(heads) for row in head[:2]), setting.staged_rows]
        assert ends == sorted(ends)


def test_only_keys_that_many_rows_see_are_staged(probe):
    for keys, pass_ in ((40000, 0), (1000, 1)):  # a pass of its own would cost more than copying a few
        plan = planned(probe, [(2000, 16000), (20, keys)], Setting(passes=1, staged_rows=500_000))
        assert {(ticket.request, ticket.pass_) for ticket in plan.tickets} == {(0, 1), (1, pass_)}


def test_without_a_direct_pass_every_request_is_staged(probe):
    plan = planned(
        probe, [(20, 40000), (20, 0), (20, 9)], Setting(passes=1, staged_rows=500_000, takes_all=1)
    )
    assert {(ticket.request, ticket.pass_) for ticket in plan.tickets} == {(0, 1), (1, 1), (2, 1)}


@pytest.mark.parametrize("token", [0, 777, 1999])
def test_keys_are_staged_from_the_earliest_range_or_window_on(probe, token):
    ranges = torch.zeros(4000, 2, dtype=torch.int32)
    ranges[token], ranges[2000 + token] = torch.tensor([[123, 130], [5000, 5001]])
    setting = Setting(kv_heads=1, window=3000, passes=1, staged_rows=500_000, takes_all=1)
    origins = {t.request: t.origin for t in planned(probe, [(2000, 9000)] * 2, setting, ranges).tickets}
    first, second = sorted((origins[i] + begin, origins[i] + 9000) for i, begin in enumerate((123, 4000)))
    assert first[0] == 0 and first[1] == second[0]


def test_a_request_that_outgrows_the_workspace_takes_several_passes(probe):
    plan = planned(probe, [(2000, 128_000)], Setting(passes=3, staged_rows=500_000))
    passes = {ticket.kv_head: ticket.pass_ for ticket in plan.tickets}
    assert [passes[head] for head in range(8)] == [3, 3, 3, 2, 2, 2, 1, 1]


@pytest.mark.parametrize(
    "requests",
    [[(130, 30000)], [(570, 20000)], [(4000, 4000)], [(40, 500), (300, 300), (100, 38000)], [(64, 8000)] * 3],
    ids=str,
)
def test_prompts_fill_the_card(probe, requests):
    plan = planned(probe, requests)
    steps = sum(ticket.end_key - ticket.first_key for ticket in plan.tickets) / 128
    assert steps_until_done(plan) < 1.1 * steps / 132 + 8


def test_the_card_is_divided_by_the_work(probe):
    shares = [planned(probe, [(2048, 8192)] + [(1, 4096)] * steps) for steps in (4, 32, 128, 512)]
    assert all(plan.blocks[0] + plan.teams == 132 for plan in shares)
    assert [plan.teams for plan in shares] == sorted({plan.teams for plan in shares})
    assert 55 <= shares[2].teams <= 80
