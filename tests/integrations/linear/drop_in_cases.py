"""The drop-ins for linear attention against their formulas. Each case takes a device."""

from functools import partial
from itertools import pairwise

import torch
from tests.integrations.linear import formulas
from torch.nn.functional import silu, softplus

from attngen.compat import causal_conv1d, fla, mamba_ssm

KEY_HEADS, HEADS, K, V, CHANNELS = 2, 4, 128, 64, 72
OFFSETS = (0, 70, 70, 71, 80)
CASES = {}


def case(**variants):
    def add(function):
        for name, options in (variants or {"": {}}).items():
            CASES[f"{function.__name__} {name}".strip()] = partial(function, **options)
        return function

    return add


def randn(*shape):
    return torch.randn(shape).bfloat16()


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def moved(value, device):
    """With its strides, which `to` would change unless they are dense."""
    if not isinstance(value, torch.Tensor) or value.device.type == torch.device(device).type:
        return value
    whole = value.as_strided((value.untyped_storage().nbytes() // value.element_size(),), (1,), 0)
    return whole.to(device).as_strided(value.shape, value.stride(), value.storage_offset())


def call(function, device, *args, **options):
    return function(*(moved(x, device) for x in args), **{n: moved(x, device) for n, x in options.items()})


def assert_near(found, expected):
    """Within a few roundings to bfloat16, by the norm of the error."""
    assert found.shape == expected.shape
    assert (found.cpu().double() - expected).norm() <= 2**-6 * expected.double().norm()


def delta_inputs(batch, tokens, by_channel):
    """Views of one projection, with raw gates."""
    q, k, v = randn(batch, tokens, 2 * KEY_HEADS * K + HEADS * V).split([KEY_HEADS * K] * 2 + [HEADS * V], 2)
    gate = randn(batch, tokens, HEADS, *[K] * by_channel)
    heads = q.unflatten(2, (-1, K)), k.unflatten(2, (-1, K)), v.unflatten(2, (-1, V))
    return *heads, gate, randn(batch, tokens, HEADS)


@case(
    gdn={"function": fla.chunk_gated_delta_rule, "by_channel": False},
    gdn_step={"function": fla.fused_recurrent_gated_delta_rule, "by_channel": False, "tokens": 1},
    kda={"function": fla.chunk_kda, "by_channel": True},
    kda_step={"function": fla.fused_recurrent_kda, "by_channel": True, "tokens": 1},
)
def fla_defaults(device, function, by_channel, tokens=67):
    """Activated gates, no norm, and states of [K, V]."""
    q, k, v, g, beta = delta_inputs(2, tokens, by_channel)
    q, k, g, beta = (
        formulas.unit(q).bfloat16(),
        formulas.unit(k).bfloat16(),
        -0.1 * g.float().abs(),
        beta.sigmoid(),
    )
    for first in (None, torch.randn(2, HEADS, K, V)):
        given = None if first is None else first.clone().to(device)
        out, last = call(
            function, device, q, k, v, g=g, beta=beta, initial_state=given, output_final_state=True
        )
        assert (out.dtype, last.dtype) == (torch.bfloat16, torch.float32)
        assert first is None or torch.equal(given.cpu(), first)
        for b in range(2):
            start = torch.zeros(HEADS, K, V) if first is None else first[b]
            expected = formulas.delta_rule(q[b], k[b], v[b], g[b], beta[b], start)
            assert_near(out[b], expected[0])
            assert_near(last[b], expected[1])
    alone, none = call(function, device, q, k, v, g=g, beta=beta, initial_state=first)
    assert none is None
    assert_near(alone, out.cpu())


@case(
    gdn={"function": fla.chunk_gated_delta_rule, "by_channel": False},
    gdn_step={"function": fla.fused_recurrent_gated_delta_rule, "by_channel": False, "doubled": True},
    kda={"function": fla.chunk_kda, "by_channel": True, "lower_bound": -5.0, "safe_gate": True},
    kda_without_rates={"function": fla.chunk_kda, "by_channel": True, "lower_bound": -2.0, "A_log": None},
    kda_step={"function": fla.fused_recurrent_kda, "by_channel": True},
)
def fla_ragged_with_everything_inside(device, function, by_channel, doubled=False, **more):
    q, k, v, raw, beta = delta_inputs(1, OFFSETS[-1], by_channel)
    a_log, bias, first = torch.randn(HEADS) / 2, torch.randn(raw.shape[2:]) - 3, torch.randn(4, HEADS, V, K)
    options = {
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }
    options |= {"A_log": a_log, "dt_bias": bias.flatten(), "allow_neg_eigval": doubled, "scale": 0.3, **more}
    options |= {"initial_state": first, "output_final_state": True, "state_v_first": True}
    out, last = call(function, device, q, k, v, g=raw, beta=beta, cu_seqlens=torch.tensor(OFFSETS), **options)

    rate = 1 if options["A_log"] is None else a_log.exp().view(HEADS, *[1] * by_channel)
    x = raw[0].double() + bias
    g = more["lower_bound"] * (rate * x).sigmoid() if "lower_bound" in more else -rate * softplus(x)
    tokens = formulas.unit(q[0]), formulas.unit(k[0]), v[0], g, beta[0].double().sigmoid() * (1 + doubled)
    for index, (begin, end) in enumerate(pairwise(OFFSETS)):
        expected = formulas.delta_rule(*(x[begin:end] for x in tokens), first[index].mT, 0.3)
        assert_near(out[0, begin:end], expected[0])
        assert_near(last[index].mT, expected[1])


@case(no_gate={"names": ""}, gk={"names": "gk"}, both={"names": "g gk"}, raw={"names": "g gk A_log"})
def fla_recurrent_with_other_gates(device, names):
    q, k, v, gk, g = delta_inputs(1, 3, by_channel=True)
    gates = {"g": -g.abs(), "gk": -gk.abs(), "A_log": torch.randn(HEADS)}
    given, first = {name: gates[name] for name in names.split()}, torch.randn(1, HEADS, K, V)
    options = {
        "use_gate_in_kernel": "A_log" in given,
        "use_qk_l2norm_in_kernel": True,
        "initial_state": first,
    }
    out, _ = call(fla.fused_recurrent_gated_delta_rule, device, q, k, v, **given, **options)
    g = given.get("g", 0 * g).double()
    g = -gates["A_log"].exp() * softplus(g) if "A_log" in given else g
    g = g[0, ..., None] + given.get("gk", 0 * gk)[0]
    tokens = formulas.unit(q[0]), formulas.unit(k[0]), v[0], g, torch.ones(3, HEADS)
    assert_near(out[0], formulas.delta_rule(*tokens, first[0])[0])


@case()
def fla_without_tokens(device):
    """Transformers makes this call when it keeps the state after every token."""
    first = torch.randn(2, HEADS, K, V)
    inputs = [x[:, :0] for x in delta_inputs(2, 1, by_channel=False)]
    out, last = call(
        fla.chunk_gated_delta_rule, device, *inputs, initial_state=first, output_final_state=True
    )
    assert out.shape == (2, 0, HEADS, V) and torch.equal(last.cpu(), first)


@case()
def vllm_packed_decode(device):
    q, k, v, a, b = delta_inputs(4, 1, by_channel=False)
    a_log, bias, before, slots = (
        torch.randn(HEADS),
        torch.randn(HEADS),
        torch.randn(5, HEADS, V, K),
        [3, 0, -1, 1],
    )
    pool, out = before.clone().to(device), torch.full_like(v, torch.nan, device=device).contiguous()
    mixed = torch.cat([x.flatten(1) for x in (q, k, v)], 1)
    step = fla.fused_recurrent_gated_delta_rule_packed_decode
    result = call(step, device, mixed, a[:, 0], b[:, 0], a_log, bias, 0.2, pool, out, ints(slots), True)
    assert result[0] is out and result[1] is pool
    assert not out[1:3].any() and torch.equal(pool[::2].cpu(), before[::2])
    g, beta = -a_log.exp() * softplus(a + bias), b.double().sigmoid()
    for i in (0, 3):
        tokens = formulas.unit(q[i]), formulas.unit(k[i]), v[i], g[i], beta[i]
        expected = formulas.delta_rule(*tokens, before[slots[i]].mT, 0.2)
        assert_near(out[i], expected[0])
        assert_near(pool[slots[i]].mT, expected[1])


def mamba_inputs(*rows):
    b, c = randn(2, *rows, KEY_HEADS, K) / 4
    a, d, bias = -torch.rand(HEADS), torch.randn(HEADS, V), torch.randn(HEADS) - 2
    return randn(*rows, HEADS, V), randn(*rows, HEADS), a, b, c, d, bias


@case(softplus={"dt_softplus": True}, plain={}, limits={"dt_softplus": True, "dt_limit": (0.1, 0.2)})
def mamba_scan(device, **options):
    x, dt, a, b, c, d, bias = mamba_inputs(2, 67)
    x = x.transpose(1, 3).contiguous().transpose(1, 3)  # with contiguous tokens, as a convolution may give it
    z, first, bias = randn(*x.shape), torch.randn(2, HEADS, V, K), bias + 2
    more = {"initial_states": first, "return_final_states": True}
    scan = mamba_ssm.mamba_chunk_scan_combined
    out, last = call(scan, device, x, dt, a, b, c, 128, d[:, 0], z, bias, **more, **options)
    step = softplus(dt + bias) if options else dt + bias
    step = step.clamp(*options.get("dt_limit", (0, None)))
    for i in range(2):
        expected = formulas.mamba2(x[i], step[i], a, b[i], c[i], d[:, :1], first[i])
        assert_near(out[i], expected[0] * silu(z[i].double()))
        assert_near(last[i], expected[1])


@case(rows={"batch": 2}, varlen={"batch": 1})
def mamba_scan_of_packed_sequences(device, batch):
    """The second row has no sequence 0, and so no use for its initial state."""
    x, dt, a, b, c, d, bias = mamba_inputs(batch, 80)
    seq_idx, first = ints([[0] * 70 + [1] + [2] * 9, [3] * 80])[:batch], torch.randn(batch, HEADS, V, K)
    options = {"initial_states": first, "seq_idx": seq_idx, "dt_softplus": True, "return_final_states": True}
    if batch == 1:
        options |= {"cu_seqlens": ints([0, 70, 71, 80]), "return_varlen_states": True}
    scan = mamba_ssm.mamba_chunk_scan_combined
    out, last, *each = call(scan, device, x, dt, a, b, c, 64, d, None, bias, **options)
    assert [states.dtype for states in each] == [torch.bfloat16] * (batch == 1)
    for i in range(batch):
        for number in seq_idx[i].unique():
            own = i, seq_idx[i] == number
            start = first[i] * (number == 0)
            expected = formulas.mamba2(x[own], softplus(dt + bias)[own], a, b[own], c[own], d, start)
            assert_near(out.cpu()[own], expected[0])
            if each:
                assert_near(each[0][number], expected[1])
        assert_near(last[i], expected[1])


def broadcast(dt, a, bias):
    return dt[..., None].expand(-1, -1, V), a[:, None, None].expand(-1, V, K), bias[:, None].expand(-1, V)


@case(plain={"slots": None}, pooled={"slots": [2, -1, 0, -7]})
def mamba_step(device, slots):
    x, dt, a, b, c, d, bias = mamba_inputs(4)
    z, before, (wide_dt, wide_a, wide_bias) = (
        randn(*x.shape),
        torch.randn(4, HEADS, V, K),
        broadcast(dt, a, bias),
    )
    pool, indices = before.clone().to(device), slots and ints(slots)
    out = call(
        mamba_ssm.selective_state_update,
        device,
        pool,
        x,
        wide_dt,
        wide_a,
        b,
        c,
        d,
        z,
        wide_bias,
        True,
        indices,
    )
    for i, slot in enumerate(slots or range(4)):
        if slot < 0:
            assert not out[i].any() and torch.equal(pool[i].cpu(), before[i])
            continue
        own = slice(i, i + 1)
        expected = formulas.mamba2(x[own], softplus(dt + bias)[own], a, b[own], c[own], d, before[slot])
        assert_near(out[own], expected[0] * silu(z[own].double()))
        assert_near(pool[slot], expected[1])


@case(
    in_place={"sources": [2, 0, 1], "targets": None},
    to_other_slots={"sources": [2, 0, 1], "targets": [3, 4, 5]},
    drafts={"sources": [[1, 2], [0, 0], [3, 4]], "targets": None},
    drafts_to_other_slots={"sources": [[1, 2], [0, 0], [3, 4]], "targets": [[5, 6], [7, 8], [3, 4]]},
)
def vllm_mamba_step(device, sources, targets):
    """The second request is padding."""
    reads, writes = ints(sources).view(3, -1), ints(targets or sources).view(3, -1)
    tokens = reads.shape[1]
    x, dt, a, b, c, d, bias = mamba_inputs(3 * tokens)
    before, (wide_dt, wide_a, wide_bias) = torch.randn(9, HEADS, V, K), broadcast(dt, a, bias)
    pool, out = before.clone().to(device), torch.empty_like(x, device=device)
    options = {"state_batch_indices": ints(sources), "dst_state_batch_indices": targets and ints(targets)}
    if tokens > 1:
        options |= {"num_accepted_tokens": ints([2, 1, 0]), "cu_seqlens": ints([0, 2, 4, 6])}
    inputs = pool, x, wide_dt, wide_a, b, c, d, wide_bias
    call(mamba_ssm.vllm_selective_state_update, device, *inputs, dt_softplus=True, out=out, **options)
    for i, state in ((0, before[reads[0, -1]]), (2, before[reads[2, 0]])):
        for t in range(tokens):
            own = slice(i * tokens + t, i * tokens + t + 1)
            expected, state = formulas.mamba2(x[own], softplus(dt + bias)[own], a, b[own], c[own], d, state)
            assert_near(out[own], expected)
            assert_near(pool[writes[i, t]], state)
    others = [slot for slot in range(9) if slot not in writes[::2]]
    assert torch.equal(pool[others].cpu(), before[others])


def conv_weights():
    return torch.randn(CHANNELS, 4), torch.randn(CHANNELS)


@case(long={"tokens": 40}, short={"tokens": 2}, in_place={"tokens": 2, "in_place": True})
def conv(device, tokens, in_place=False):
    x, (weight, bias), first = randn(2, tokens, CHANNELS).mT, conv_weights(), randn(2, CHANNELS, 3)
    states = first.clone().to(device)
    options = {
        "initial_states": states,
        "final_states_out": states if in_place else None,
        "activation": "swish",
    }
    out, last = call(
        causal_conv1d.causal_conv1d_fn, device, x, weight, bias, return_final_states=True, **options
    )
    assert out.stride() == x.stride() and (last is states) == in_place
    plain = call(causal_conv1d.causal_conv1d_fn, device, x.contiguous(), weight, bias)
    assert plain.is_contiguous()
    for i in range(2):
        expected, inputs = formulas.conv(x[i], weight, bias, first[i])
        assert_near(out[i], expected)
        assert torch.equal(last[i].cpu(), inputs[:, -3:])
        assert_near(silu(plain[i].float()), formulas.conv(x[i], weight, bias, 0 * first[i])[0])


@case()
def conv_of_packed_sequences(device):
    x, (weight, bias), first = randn(2, 9, CHANNELS).mT, conv_weights(), randn(2, CHANNELS, 3)
    seq_idx = ints([[0, 0, 0, 0, 1, 2, 2, -1, -1], [2] * 9])
    out = call(causal_conv1d.causal_conv1d_fn, device, x, weight, bias, seq_idx, first, activation="silu")
    assert not out[0, :, 7:].any()
    for i, begin, end in ((0, 0, 4), (0, 4, 5), (0, 5, 7), (1, 0, 9)):
        expected, _ = formulas.conv(x[i, :, begin:end], weight, bias, first[i] * (begin == 0))
        assert_near(out[i, :, begin:end], expected)


@case(
    narrow={"columns": 3, "tokens": None, "slots": None},
    wide={"columns": 4, "tokens": 1, "slots": None},
    many_tokens={"columns": 6, "tokens": 5, "slots": None},
    pooled={"columns": 5, "tokens": 2, "slots": [-1, 0, -3, 2]},
    all_padding={"columns": 4, "tokens": None, "slots": [-1] * 4},
)
def conv_update(device, columns, tokens, slots):
    x, (weight, bias), expected_pool = (
        randn(4, CHANNELS, tokens or 1),
        conv_weights(),
        randn(4, CHANNELS, columns),
    )
    pool, given = expected_pool.clone().to(device), x if tokens else x[..., 0]
    out = call(
        causal_conv1d.causal_conv1d_update,
        device,
        given,
        pool,
        weight,
        bias,
        "silu",
        None,
        slots and ints(slots),
    )
    assert out.shape == given.shape
    for i, slot in enumerate(slots or range(4)):
        if slot < 0:
            assert not out[i].any()
            continue
        expected, inputs = formulas.conv(x[i], weight, bias, expected_pool[slot])
        expected_pool[slot] = inputs[:, -columns:]
        assert_near(out[i].reshape(expected.shape), expected)
    assert torch.equal(pool.cpu(), expected_pool)


@case()
def vllm_conv_from_prompt_to_drafts(device):
    """A prompt, a plain step, three drafts of which two are accepted, and two more, beside a null block."""
    x, (weight, bias), before = randn(11, CHANNELS), conv_weights(), randn(3, 5, CHANNELS).mT
    pool, slots = before.clone().to(device), ints([2, 0])
    expected = formulas.conv(x.mT, weight, bias, torch.zeros(CHANNELS, 3))[0].mT

    def beside_padding(rows):
        return torch.cat([rows, randn(1, CHANNELS)]).to(device), ints([0, len(rows), len(rows) + 1])

    rows, offsets = beside_padding(x[:6])
    prompt = rows.mT, weight, bias, pool, offsets, slots, torch.tensor([False, True])
    assert_near(call(causal_conv1d.vllm_causal_conv1d_fn, device, *prompt).mT[:6], expected[:6])
    update = partial(call, causal_conv1d.vllm_causal_conv1d_update, device)
    rows, _ = beside_padding(x[6:7])
    assert update(rows, pool, weight, bias, "silu", slots) is rows
    assert_near(rows[:1], expected[6:7])
    for drafts, accepted, first in ((torch.cat([x[7:9], randn(1, CHANNELS)]), 1, 7), (x[9:], 2, 9)):
        rows, offsets = beside_padding(drafts)
        out = torch.empty_like(rows)
        assert update(rows, pool, weight, bias, True, slots, ints([accepted, 1]), offsets, 3, out=out) is out
        assert_near(out[:2], expected[first : first + 2])
    assert torch.equal(pool[:2].cpu(), before[:2])


@case(
    silu={"activation": "swish", "gating": silu}, sigmoid={"activation": "sigmoid", "gating": torch.sigmoid}
)
def fla_norm(device, activation, gating):
    norm = fla.FusedRMSNormGated(V, eps=0.1, activation=activation, device=device)
    norm.load_state_dict({"weight": (weight := torch.randn(V))})
    for shape in ((V,), (2, 3, HEADS, V), (2, 1, 3, HEADS, V)):
        x, gate = randn(2, *shape)
        assert_near(
            call(norm, device, x, gate).detach(), formulas.rms(x, 0.1) * weight * gating(gate.double())
        )


@case(gate_last={"norm_before_gate": True}, gate_first={"norm_before_gate": False})
def mamba_norm(device, norm_before_gate):
    norm = mamba_ssm.RMSNorm(HEADS * V, 0.1, 2 * V, norm_before_gate, device=device)
    norm.load_state_dict({"weight": (weight := torch.randn(HEADS * V))})
    x, z = randn(2, 2, 3, HEADS * V)
    gate, rms = silu(z.double()), partial(formulas.rms, eps=0.1, group_size=2 * V)
    assert_near(
        call(norm, device, x, z).detach(), (rms(x) * gate if norm_before_gate else rms(x * gate)) * weight
    )
    assert_near(call(norm, device, x).detach(), rms(x) * weight)
