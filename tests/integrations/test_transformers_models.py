"""Small random models against their own eager attention, in float32 on the CPU path."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from tests.support import small_models
from tests.support.small_models import DECODERS, after_left_padding, inputs, on_attngen

from attngen.integrations import _layouts

assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)
ENCODER = {"vocab_size": 128, "hidden_size": 40, "intermediate_size": 32, "num_attention_heads": 2}
ENCODER |= {"num_hidden_layers": 2, "initializer_range": 0.3}


@functools.cache
def pair(kind):
    eager = small_models.decoder(kind)
    return eager, on_attngen(eager)


def assert_same_generation(eager, ours, given, **options):
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    results = []
    for model in (ours, eager):
        torch.manual_seed(0)
        result = model.generate(**given, **options)
        results.append((result.sequences, result.logits))
    assert_close(*results)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("form", ["plain", "left", "right", "gaps", "packed", "own mask"])
def test_a_forward_pass_with_grad_enabled(kind, form):
    (eager, ours), given = pair(kind), inputs(form, 21)
    found = after_left_padding(ours(**given).logits, given)
    assert_close(found, after_left_padding(small_models.eager_logits(eager, given), given))


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("form", ["plain", "left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("length", [5, 13], ids=["filling the window", "past the window"])
def test_greedy_generation(kind, form, cache, length):
    assert_same_generation(*pair(kind), inputs(form, length), cache_implementation=cache)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 2, "cache_implementation": "static"},
        {"do_sample": True, "num_return_sequences": 2},
        {"use_cache": False},
        {"prefill_chunk_size": 5, "cache_implementation": "static"},
    ],
    ids=str,
)
def test_other_ways_to_generate(options):
    assert_same_generation(*pair("gemma2"), inputs("left", 13), **options)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("static", [False, True])
def test_chunks_over_a_cache_equal_one_pass(kind, static):
    eager, ours = pair(kind)
    ids, config = inputs("plain", 21)["input_ids"], ours.config
    cache = transformers.StaticCache(config, 32) if static else transformers.DynamicCache(config=config)
    with torch.no_grad():
        found = [ours(chunk, None, None, cache).logits for chunk in ids.split([3, 1, 9, 8], 1)]
        assert_close(torch.cat(found, 1), eager(ids).logits)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize("with_offsets", [False, True])
@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_equal_separate_ones(kind, with_offsets, use_cache):
    eager, ours = pair(kind)
    sequences = inputs("plain", 25)["input_ids"][0].split([12, 1, 2, 10])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_offsets)
    given = collate([{"input_ids": ids.tolist()} for ids in sequences])
    expected = torch.cat([eager(ids[None]).logits for ids in sequences], 1)
    assert_close(ours(**given, use_cache=use_cache).logits, expected)


@pytest.mark.parametrize("positions", [[0, 0, 1, 1], [0, 1, 0, 2], [3, 2, 1, 0]], ids=str)
@pytest.mark.parametrize("use_cache", [False, True])
def test_positions_that_are_no_packing_follow_eager(positions, use_cache):
    eager, ours = pair("llama")
    given = {"input_ids": torch.tensor([[5, 6, 7, 8]]), "position_ids": torch.tensor([positions])}
    assert_close(*(model(**given, use_cache=use_cache).logits for model in (ours, eager)))


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@pytest.mark.parametrize("way", ["by keyword", "by position", "compiled"])
def test_packed_sequences_stay_apart_in_encoders(kind, way):
    local = {"local_attention": 8, "pad_token_id": 0} if kind == "modernbert" else {}
    config = transformers.AutoConfig.for_model(kind, **ENCODER, **local)
    eager, ids = (
        small_models.build(transformers.AutoModelForMaskedLM, config),
        inputs("plain", 19)["input_ids"],
    )
    ours, positions = on_attngen(eager), torch.cat([torch.arange(12), torch.arange(7)])[None]
    expected = torch.cat([eager(part).logits for part in ids.split([12, 7], 1)], 1)
    if way == "by position":
        found = ours.base_model(ids, *[None] * (1 + (kind == "bert")), positions)[0]
        assert_close(found, torch.cat([eager.base_model(part)[0] for part in ids.split([12, 7], 1)], 1))
    else:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="eager", disable=way != "compiled")
        assert_close(ours(ids, position_ids=positions).logits, expected)


def test_cross_attention_is_not_split_with_the_decoder_s_sequences():
    config = transformers.BertConfig(**ENCODER, is_decoder=True, add_cross_attention=True)
    eager, ids = small_models.build(transformers.AutoModel, config), inputs("plain", 6)["input_ids"]
    given = {"encoder_hidden_states": torch.randn(3, 6, 40)}
    found = on_attngen(eager)(ids, position_ids=torch.arange(3).repeat(1, 2), **given)[0]
    assert_close(found, torch.cat([eager(part, **given)[0] for part in ids.split(3, 1)], 1))


@functools.cache
def sharing_pair():
    eager = small_models.gemma4()
    return eager, on_attngen(eager)


@pytest.mark.parametrize("form", ["plain", "left", "right", "gaps", "packed", "packed in a cache", "offsets"])
@pytest.mark.parametrize("kept", [0, 1, 18])
def test_layers_that_share_keys_take_the_last_queries(form, kept):
    (eager, ours), given = (
        sharing_pair(),
        inputs("packed" if form in ("packed in a cache", "offsets") else form, 37),
    )
    expected = small_models.eager_logits(eager, given)[:, -kept:]
    if form == "packed in a cache":
        given["use_cache"] = True
    elif form == "offsets":
        offsets = torch.tensor([0, 37, 40, 74, 98, 111])
        given |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": True}
    seen = given.get("attention_mask", given["input_ids"]).cumsum(1)[:, -kept:] > 0
    assert_close(ours(**given, logits_to_keep=kept).logits[seen], expected[seen])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_with_shared_keys(cache):
    assert_same_generation(*sharing_pair(), inputs("left", 13), cache_implementation=cache)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"])
@pytest.mark.parametrize("form", ["plain", "left"])
def test_models_that_select_their_keys(kind, form):
    eager, given = small_models.sparse(kind), inputs(form, 21)
    ours = on_attngen(eager)
    assert_close(*(after_left_padding(model(**given).logits, given) for model in (ours, eager)))
    assert_same_generation(eager, ours, given)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "mistral"])
def test_continuous_batching(kind):
    eager = small_models.decoder(kind, sliding_window=8)
    ours, prompts = on_attngen(eager), [inputs("plain", n)["input_ids"][0] for n in (21, 3, 12)]
    expected = [eager.generate(ids[None], max_new_tokens=6)[0, len(ids) :].tolist() for ids in prompts]
    with mock.patch.object(_layouts, "attention", wraps=_layouts.attention) as attention:
        assert small_models.batch_tokens(ours, [ids.tolist() for ids in prompts], 6) == expected
    assert attention.call_count >= 6 * eager.config.num_hidden_layers


def test_continuous_batching_still_chooses_for_other_implementations():
    eager, _ = pair("llama")
    assert small_models.batch_tokens(eager, [[5, 6]], 2) == [
        eager.generate(torch.tensor([[5, 6]]), max_new_tokens=2)[0, 2:].tolist()
    ]


def test_a_decoder_made_bidirectional():
    eager = small_models.decoder("gemma2", is_causal=False)
    given = inputs("right", 9)
    assert_close(on_attngen(eager)(**given).logits, eager(**given).logits)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@pytest.mark.parametrize("form", ["plain", "left", "right", "gaps"])
def test_encoders(kind, form):
    local = {"local_attention": 16, "pad_token_id": 0} if kind == "modernbert" else {}
    config = transformers.AutoConfig.for_model(kind, **ENCODER, **local)
    eager, given = small_models.build(transformers.AutoModel, config), inputs(form, 12)
    assert_close(on_attngen(eager)(**given).last_hidden_state, eager(**given).last_hidden_state)


def test_a_vision_model_that_makes_no_mask():
    eager = small_models.build(transformers.AutoModel, transformers.ViTConfig(**ENCODER, image_size=48))
    pixels = torch.randn(2, 3, 48, 48)
    assert_close(on_attngen(eager)(pixels).last_hidden_state, eager(pixels).last_hidden_state)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_cross_attention(options):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=128, d_model=32, init_std=0.3, **sizes)
    eager = small_models.build(transformers.AutoModelForSeq2SeqLM, config)
    assert_same_generation(eager, on_attngen(eager), inputs("right", 11), **options)


@pytest.mark.parametrize("form", ["plain", "left", "right"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_position_biases(form, options):
    eager = small_models.t5()
    assert_same_generation(eager, on_attngen(eager), inputs(form, 21), **options)


@pytest.mark.parametrize("form", ["plain", "left", "gaps"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_chunked_attention(form, cache):
    if cache == "static" and transformers.__version__.startswith("5.17."):
        pytest.skip("this Transformers cannot generate with chunks and a static cache")
    eager = small_models.llama4()
    assert_same_generation(eager, on_attngen(eager), inputs(form, 21), cache_implementation=cache)


@pytest.mark.parametrize("form", ["plain", "left"])
def test_image_spans(form):
    eager, given = small_models.gemma3(), inputs(form, 30)
    given["token_type_ids"] = ((torch.arange(30) > 20) & (torch.arange(30) < 28)).long().expand(3, -1)
    assert_close(*(after_left_padding(m(**given).logits, given) for m in (on_attngen(eager), eager)))


@pytest.mark.parametrize("forms", [("left", "right", "gaps"), ("packed", "packed", "plain")], ids=str)
def test_one_compiled_graph_serves_every_length_and_mask(forms):
    eager, ours = pair("gemma2")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="eager")
    for form, length in zip(forms, (19, 21, 26), strict=True):
        given = inputs(form, length) | {"use_cache": False}
        if form == "plain":
            given["position_ids"] = torch.arange(length).repeat(3, 1)
        with torch.no_grad(), torch.compiler.set_stance("default" if length == 19 else "fail_on_recompile"):
            results = compiled(**given).logits, small_models.eager_logits(eager, given)
        assert_close(*(after_left_padding(logits, given) for logits in results))


@pytest.mark.parametrize("form", ["gaps", "own mask"])
def test_a_compiled_pass_takes_any_mask(form):
    (eager, ours), given = pair("llama"), inputs(form, 19)
    torch.compiler.reset()
    with torch.no_grad():
        results = (
            m(**given).logits for m in (torch.compile(ours, fullgraph=True, backend="aot_eager"), eager)
        )
        assert_close(*results)


def test_generation_compiles_one_graph_for_a_static_cache():
    eager, graphs = small_models.decoder("llama"), []
    ours = on_attngen(eager)
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config.backend, config._compile_all_devices = lambda graph, _: graphs.append(graph) or graph, True
    given, options = inputs("left", 9), {"max_new_tokens": 5, "cache_implementation": "static"}
    torch.compiler.reset()
    assert ours.generate(**given, **options, compile_config=config).equal(eager.generate(**given, **options))
    assert len(graphs) == 1


@pytest.mark.parametrize("form", ["left", "right", "packed", "own mask"])
def test_masks_are_analysed_once_however_many_layers(form):
    spies = {name: mock.Mock(wraps=getattr(_layouts, name)) for name in ("fit", "packed")}
    with mock.patch.multiple(_layouts, **spies):
        on_attngen(small_models.decoder("llama", num_hidden_layers=5))(
            **inputs(form, 9) | {"use_cache": True}
        )
    assert sum(spy.call_count for spy in spies.values()) == 1


def test_attention_weights_are_refused():
    ours, given = on_attngen(small_models.decoder("llama")), inputs("plain", 5)
    with pytest.raises(ValueError, match="`output_attentions`"):
        ours(**given, output_attentions=True)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_attention_weights_are_refused_however_they_are_asked_for(kind):
    given, sizes = inputs("plain", 5), {"bos_token_id": 1, "eos_token_id": 1} | ENCODER
    config = transformers.AutoConfig.for_model(kind, **sizes)
    eager = small_models.build(transformers.AutoModelForCausalLM, config)
    with pytest.raises(ValueError, match="`output_attentions`"):
        on_attngen(eager)(**given, output_attentions=True)
    eager.config.output_attentions = True
    ours = on_attngen(eager)
    with pytest.raises(ValueError, match="`output_attentions`"):
        ours(**given)
    assert_close(ours(**given, output_attentions=False).logits, eager(**given).logits)


@pytest.mark.parametrize("kind", ["bloom", "mpt"])
def test_a_model_with_attention_of_its_own_is_refused(kind):
    on_attngen(pair("llama")[0])
    config = transformers.AutoConfig.for_model(kind, **ENCODER | {"hidden_size": 128})
    with pytest.raises((ValueError, AttributeError), match="works on its attention mask"):
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attngen")
        model(**inputs("plain", 5))
