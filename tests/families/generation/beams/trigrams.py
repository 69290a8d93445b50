"""A model small enough to follow by hand, and searches over it by Transformers and by attngen."""

import torch
import transformers

import attngen

END = 2
PAD = 1


class Trigrams(transformers.PreTrainedModel, transformers.GenerationMixin):
    """Its logits depend on the last two tokens, and are the same bits for everyone who asks."""

    config_class = transformers.LlamaConfig

    def __init__(self, vocab, end_bonus=1.5, seed=0):
        super().__init__(transformers.LlamaConfig(vocab_size=vocab, eos_token_id=None, num_hidden_layers=1))
        generator = torch.Generator().manual_seed(seed)
        self.tables = torch.nn.Parameter(torch.randn(2, 61, vocab, generator=generator), requires_grad=False)
        self.tables[0, :, END : END + 2] += end_bonus

    def logits(self, tokens, lengths):
        """`tokens` is `[..., max_length]`, and `lengths` its leading shape."""
        places = (lengths[..., None] - torch.arange(1, 3, device=tokens.device)).clamp_min(0)
        last = tokens.gather(-1, places.long()).long() % self.tables.shape[1]
        return self.tables[0, last[..., 0]] + self.tables[1, last[..., 1]] * (1 + lengths[..., None] / 16)

    def forward(self, input_ids, **_):
        lengths = torch.full(input_ids.shape[:1], input_ids.shape[1], device=input_ids.device)
        return transformers.modeling_outputs.CausalLMOutputWithPast(
            logits=self.logits(input_ids, lengths)[:, None]
        )


class StopWords(transformers.StoppingCriteria):
    def __init__(self, words):
        self.words = words

    def __call__(self, input_ids, scores, **_):
        ends = [any(row[-len(word) :] == word for word in self.words) for row in input_ids.tolist()]
        return torch.tensor(ends, device=input_ids.device)


def generate(
    model, prompt, beams, *, renormalize=True, end_tokens=END, bad_words=None, stop_words=(), **options
):
    """Transformers' sequences, without the prompt, and their scores. It takes attngen's options."""
    found = model.generate(
        torch.tensor([prompt], device=model.device),
        num_beams=beams,
        num_return_sequences=beams,
        do_sample=False,
        use_cache=False,
        renormalize_logits=renormalize,
        eos_token_id=end_tokens or None,
        pad_token_id=PAD,
        bad_words_ids=bad_words,
        stopping_criteria=[StopWords(stop_words)] if stop_words else None,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (found.beam_indices >= 0).sum(1).tolist()
    sequences = [
        row[len(prompt) :][:length] for row, length in zip(found.sequences.tolist(), lengths, strict=True)
    ]
    return sequences, found.sequences_scores.tolist()


def search(model, prompts, beams, *, renormalize=True, max_length=32, **options):
    """A search that has run to its end, with a slot for each prompt."""
    vocab, device = model.config.vocab_size, model.device
    searcher = attngen.BeamSearch(
        len(prompts), beams, vocab, max_length, device=device, renormalize=renormalize
    )
    for slot, prompt in enumerate(prompts):
        searcher.add(slot, prompt, **{"end_tokens": END} | options)
    while not searcher.all_finished():
        searcher.step(model.logits(searcher.tokens, searcher.lengths))
    return searcher


def assert_like_transformers(device, beams, vocab=40, end_bonus=1.5, **options):
    model, prompts = Trigrams(vocab, end_bonus).to(device), [[5, 9], [7, 4, 11, 4, 8], [30, 6, 6]]
    options = {"max_new_tokens": 12} | options
    searcher = search(model, prompts, beams, **options)
    for slot, prompt in enumerate(prompts):
        sequences, scores = generate(model, prompt, beams, **options)
        found = searcher.result(slot)
        assert [hypothesis.tokens for hypothesis in found] == sequences
        torch.testing.assert_close([hypothesis.score for hypothesis in found], scores, rtol=1e-5, atol=1e-5)


LIKE_TRANSFORMERS = [
    *(
        {"beams": 4, "early_stopping": mode, "length_penalty": penalty}
        for mode in (True, False, "never")
        for penalty in (0.0, 1.0, 2.0, -0.5)
    ),
    {"beams": 2, "end_bonus": 0},
    {"beams": 3, "end_tokens": ()},
    {"beams": 3, "end_tokens": [2, 3, 4], "early_stopping": "never"},
    {"beams": 5, "early_stopping": True, "max_new_tokens": 3},
    {"beams": 4, "max_new_tokens": 1},
    {"beams": 4, "stop_words": [[3, 3], [17], [4, 8, 3]]},
    {"beams": 64, "vocab": 200, "end_bonus": 3, "max_new_tokens": 5},
    {"beams": 4, "vocab": 50257, "end_bonus": 5, "max_new_tokens": 5},
    *(
        {
            "beams": 4,
            "renormalize": renormalize,
            "min_new_tokens": 6,
            "no_repeat_ngram_size": 2,
            "bad_words": [[3, 7], [9]],
        }
        for renormalize in (True, False)
    ),
    {"beams": 4, "renormalize": False, "repetition_penalty": 1.5},
]
