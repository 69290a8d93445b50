"""The workloads of linear.yaml. A rate counts the least traffic: tokens, results and states, once each."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus

from attngen import linear
from benchmarks import inputs
from benchmarks.workloads import Workload
from benchmarks.workloads.buffers import against_copy

_KEY_DIM, _MAMBA_VALUE_DIM = 128, 64
_CONV_WIDTH = 4
_ACCEPTED = 2  # of each step's drafts


def prefill(
    mixer: str,
    key_heads: int,
    heads: int,
    tokens: int,
    batch: int = 1,
    activated: bool = False,
    **options: Any,
) -> Workload:
    """`activated` leaves out the norm and the gates, as the peers of that row do."""
    lengths = inputs.lengths(batch, tokens, ragged=True)
    given = _layer(mixer, key_heads, heads, sum(lengths))
    if activated:
        given = {
            **{name: normalize(given[name], dim=-1) for name in "qk"},
            "v": given["v"],
            "gate": -given["a_log"].exp() * softplus(given["gate"] + given["dt_bias"]),
            "beta": given["beta"].float().sigmoid(),
        }
        options |= {"skips_norm": True, "activated_gate": True, "activated_beta": True}
    states = {name: _pool(given, batch) for name in ("initial_state", "state")}
    return _workload(given, 2 * batch, cu_seqlens=inputs.offsets(lengths), **states, **options)


def decode(mixer: str, key_heads: int, heads: int, batch: int) -> Workload:
    given = _layer(mixer, key_heads, heads, batch, 1)
    return _workload(given, 2 * batch, state=_pool(given, 2 * batch), slots=_scattered(batch))


def snapshots(mixer: str, key_heads: int, heads: int, batch: int, tokens: int) -> Workload:
    given, count = _layer(mixer, key_heads, heads, batch, tokens), batch * tokens
    drafts = {
        "draft_slots": _scattered(count).view(batch, tokens),
        "accepted": inputs.indices([_ACCEPTED] * batch),
    }
    return _workload(given, batch + count, state=_pool(given, 2 * count), **drafts)


def replay(mixer: str, key_heads: int, heads: int, batch: int, tokens: int) -> Workload:
    """The logs are filled unevenly, as in a server, so that each step writes its share of the states."""
    given = _layer(mixer, key_heads, heads, batch, tokens)
    state, slots = _pool(given, 2 * batch), _scattered(batch)
    logs = linear.Replay.of(state)
    phases = (logs.log.shape[2] - tokens) // _ACCEPTED + 1
    logs.counts[slots, :, 0] = inputs.indices([_ACCEPTED * (i % phases) for i in range(batch)])[:, None]
    logs.counts[slots, :, 1] = tokens
    accepted = inputs.indices([_ACCEPTED] * batch)
    return _workload(given, batch + batch // phases, state=state, slots=slots, replay=logs, accepted=accepted)


def conv(channels: int, prompt: int = 0, steps: int = 0, columns_last: bool = False) -> Workload:
    lengths = [1] * steps + [prompt] * (prompt > 0)
    x, state = _projected(sum(lengths), channels), inputs.normal(len(lengths), _CONV_WIDTH - 1, channels)
    call = partial(
        linear.causal_conv,
        x,
        inputs.normal(channels, _CONV_WIDTH),
        cu_seqlens=inputs.offsets(lengths),
        state=state.mT.contiguous().mT if columns_last else state,
        slots=torch.randperm(len(lengths), dtype=torch.int32, device=inputs.DEVICE),
        out=inputs.normal(*x.shape),
    )
    return against_copy(call, 2 * (x.nbytes + state.nbytes))


def norm(tokens: int, groups: int, group_size: int, gates_first: bool = False) -> Workload:
    channels = groups * group_size
    x, gate, weight = inputs.normal(tokens, channels), _projected(tokens, channels), inputs.normal(channels)
    options: dict[str, Any] = {
        "eps": 1e-6,
        "group_size": group_size,
        "gates_first": gates_first,
        "out": torch.empty_like(x),
    }
    return against_copy(partial(linear.gated_norm, x, gate, weight, **options), 3 * x.nbytes)


def _projected(tokens: int, channels: int) -> Tensor:
    """A view of a projection that is half as wide again."""
    return inputs.normal(tokens, channels * 3 // 2)[:, :channels]


def _layer(mixer: str, key_heads: int, heads: int, *shape: int) -> dict[str, Tensor]:
    """Every fourth head forgets next to nothing, so that no part of a prompt could be left out."""
    q, k = (inputs.normal(*shape, key_heads, _KEY_DIM) for _ in range(2))
    rates = torch.linspace(1, 16, heads, device=inputs.DEVICE)
    rates[::4] = 1e-4
    gate, bias = inputs.normal(*shape, heads), torch.linspace(-5.8, -2.3, heads, device=inputs.DEVICE)
    if mixer == "mamba2":
        x = inputs.normal(*shape, heads, _MAMBA_VALUE_DIM)
        return {
            "x": x,
            "dt": gate,
            "a": -rates,
            "b": k,
            "c": q,
            "d": torch.randn_like(rates),
            "dt_bias": bias,
        }
    if mixer == "kda":
        gate, bias = inputs.normal(*shape, heads, _KEY_DIM), inputs.normal(heads, _KEY_DIM).float() - 4
        rates = torch.exp(0.3 * torch.randn_like(rates))
    v, beta = inputs.normal(*shape, heads, _KEY_DIM), inputs.normal(*shape, heads)
    return {"q": q, "k": k, "v": v, "gate": gate, "beta": beta, "a_log": rates.log(), "dt_bias": bias}


def _values(given: dict[str, Tensor]) -> Tensor:
    return given["x" if "x" in given else "v"]


def _pool(given: dict[str, Tensor], slots: int) -> Tensor:
    return torch.randn(slots, *_values(given).shape[-2:], _KEY_DIM, device=inputs.DEVICE).mul_(0.1)


def _scattered(count: int) -> Tensor:
    return torch.randperm(2 * count, dtype=torch.int32, device=inputs.DEVICE)[:count]


def _workload(given: dict[str, Tensor], states_moved: int, **options: Any) -> Workload:
    operation: Any = linear.mamba2 if "x" in given else linear.delta_rule
    traffic = (
        sum(x.nbytes for x in (*given.values(), _values(given))) + states_moved * options["state"][0].nbytes
    )
    return Workload({"attngen": partial(operation, **given, **options)}, bytes=traffic)
