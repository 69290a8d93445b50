"""What the attention of one encoder and one decoder layer of a trained T5 is given, and what it returns.

`python -m tests.support.t5_layers FILE` saves that, for ATTNGEN_TEST_T5 on a machine with no network.
"""

import functools
import os
import sys
from pydoc_data.topics import topics

import torch

import attngen

NAME = "google-t5/t5-small"
_LAYER = 1
_HEADS = slice(0, 8, 2)  # half of them keep the file small
# The first of each exceeds the distance from which all keys share a bucket.
_SOURCE_LENGTHS, _TARGET_LENGTH = (140, 37), 135
_PAGE = 16


@functools.cache
def load():
    """The tokenizer, and the model in float32 with eager attention."""
    import transformers
    from tests.support.real_model import pretrained

    model = pretrained(transformers.AutoModelForSeq2SeqLM, NAME, attn_implementation="eager")
    return pretrained(transformers.AutoTokenizer, NAME), model.float()


@functools.cache
def recording():
    path = os.environ.get("ATTNGEN_TEST_T5")
    return torch.load(path, weights_only=True) if path else _record()


@torch.no_grad()
def _record():
    """Projections are rounded to bfloat16 in the model, so that its results follow from what is saved."""
    tokenizer, model = load()
    encoder, decoder = model.encoder.block, model.decoder.block
    layers = {
        "encoder": encoder[_LAYER].layer[0].SelfAttention,
        "decoder": decoder[_LAYER].layer[0].SelfAttention,
        "cross": decoder[_LAYER].layer[1].EncDecAttention,
    }
    found, hooks = {name: {} for name in layers}, []

    def keep(tensors, name, module, inputs, output):
        x = inputs[0] if name == "out" else output.bfloat16()
        tensors[name] = x.unflatten(2, (model.config.num_heads, -1))[:, :, _HEADS]
        return None if name == "out" else x.float()

    for kind, layer in layers.items():
        for name, module in {"q": layer.q, "k": layer.k, "v": layer.v, "out": layer.o}.items():
            hooks.append(module.register_forward_hook(functools.partial(keep, found[kind], name)))
    ids = tokenizer(" ".join(topics["execmodel"].split())[:1600], return_tensors="pt").input_ids[0]
    lengths = torch.tensor(_SOURCE_LENGTHS)
    real = torch.arange(max(_SOURCE_LENGTHS)) < lengths[:, None]
    targets = torch.nn.functional.pad(ids[: _TARGET_LENGTH - 1], (1, 0)).expand(2, -1)
    model(ids[: real.numel()].view_as(real), real.long(), decoder_input_ids=targets, use_cache=False)
    for hook in hooks:
        hook.remove()

    for kind, stack in (("encoder", encoder), ("decoder", decoder)):
        found[kind]["table"] = stack[0].layer[0].SelfAttention.relative_attention_bias.weight[:, _HEADS]
    found["decoder"] |= {name: found["decoder"][name][:1] for name in ("q", "k", "v", "out")}
    found["cross"] |= {name: found["cross"][name][:, :36] for name in ("q", "out")}
    found["encoder"]["lengths"] = found["cross"]["lengths"] = lengths.int()
    return {
        "version": 1,
        "max_distance": model.config.relative_attention_max_distance,
        **{
            kind: {name: x.detach().contiguous().clone() for name, x in found[kind].items()}
            for kind in layers
        },
    }


def check(kind, device, dtype, queries=None, **options):
    """Runs the last `queries` of a layer. The decoder's attention reads paged caches."""
    layer = {name: x.to(device) for name, x in recording()[kind].items()}
    q, k, v = (layer[name].to(dtype) for name in "qkv")
    q, expected = (x[:, -(queries or x.shape[1]) :] for x in (q, layer["out"]))
    lengths = layer.get("lengths", torch.tensor([k.shape[1]], dtype=torch.int32, device=device))
    if kind != "cross":
        shape = {"max_distance": recording()["max_distance"], "bidirectional": kind == "encoder"}
        options["distance_bias"] = attngen.t5_bias(layer["table"], **shape)
    if kind == "encoder":
        found = attngen.attention(q, k, v, scale=1.0, q_lens=lengths, kv_lens=lengths, **options)
        real = torch.arange(q.shape[1], device=device) < lengths[:, None]
        found, expected = found[real], expected[real]
    else:
        cache = _cache(k, v, lengths)
        found = attngen.paged_attention(q, *cache, lengths, causal=kind == "decoder", scale=1.0, **options)

    # Rounding the weights and the result each costs at most half a unit in the last place.
    tolerance = 1e-4 if dtype == torch.float32 else torch.finfo(dtype).eps
    error = (found.float() - expected).abs()
    assert error.max() <= tolerance * v.float().abs().max()
    assert error.norm() <= tolerance * expected.norm()


def _cache(k, v, lengths):
    """Pages in reverse order, with NaN in every unused slot."""
    batch, tokens = k.shape[:2]
    pages = -(-tokens // _PAGE)
    table = torch.arange(batch * pages, dtype=torch.int32, device=k.device).flip(0).view(batch, pages)
    caches = [k.new_full((batch * pages, _PAGE, *k.shape[2:]), torch.nan) for _ in "kv"]
    for row, length in enumerate(lengths.tolist()):
        new = (x[row : row + 1, :length] for x in (k, v))
        attngen.append_kv(*new, *caches, table[row : row + 1], lengths[row : row + 1])
    return *caches, table


if __name__ == "__main__":
    torch.save(_record(), sys.argv[1])
