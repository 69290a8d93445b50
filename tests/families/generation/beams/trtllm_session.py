"""Drives DynamicDecodeOp as TensorRT-LLM's generation loop does."""

import inspect
from types import SimpleNamespace

import torch
from tests.families.generation.beams.trigrams import END

from attngen._families.generation.reference.words import pack_words
from attngen.compat.trtllm import DynamicDecodeOp, gather_tree

PADDING = 8  # columns past the vocabulary
HYPOTHESES = {
    "output_ids_cba": ("BHS", torch.int32),
    "seq_len_cba": ("BH", torch.int32),
    "cum_log_probs_cba": ("BH", torch.float32),
    "normed_scores_cba": ("BH", torch.float32),
    "log_probs_cba": ("BHS", torch.float32),
    "min_normed_scores": ("B", torch.float32),
    "num_beams": ("B", torch.int32),
    "is_done": ("B", torch.bool),
}


def names_of(method):
    return list(inspect.signature(method).parameters)


class Session:
    """`given` holds the arguments of `forward`, and may be changed between steps."""

    def __init__(self, device, prompts, beams=1, *, vocab=6, new_tokens=6, dtype=torch.float32, **settings):
        batch, length = len(prompts), max(map(len, prompts)) + new_tokens
        self.device, self.dtype, self.shape, self.lists = device, dtype, (batch, beams, length), []
        self.op = DynamicDecodeOp(batch + 1, beams, vocab, vocab + PADDING, 1, 1, dtype)
        self.setup(**settings)

        sizes = {"B": batch, "W": beams, "H": 2 * beams, "S": length, "M": batch + 1, "1": 1}

        def zeros(axes, dtype=torch.int32):
            return torch.zeros([sizes[axis] for axis in axes], dtype=dtype, device=device)

        lengths = self.indices([len(prompt) for prompt in prompts])
        tokens = self.indices([prompt + [END] * (length - len(prompt)) for prompt in prompts])
        finished = zeros("BW", torch.uint8)
        self.given = SimpleNamespace(
            **dict.fromkeys(names_of(self.op.forward))
            | dict.fromkeys(
                ("step", "sink_token_length", "ite", "max_stop_words_len", "max_bad_words_len"), 0
            )
            | {f"beam_hyps_{name}": zeros(*form) for name, form in HYPOTHESES.items()}
            | {
                "max_input_length": length - new_tokens,
                "max_attention_window": length,
                "local_batch_size": batch,
                "end_id": self.indices([END] * batch * beams),
                "input_lengths": lengths.repeat_interleave(beams),
                "sequence_lengths": lengths.repeat_interleave(beams),
                "sequence_limit_length": lengths[:, None] + new_tokens,
                "output_token_ids": tokens[:, None].repeat(1, beams, 1),
                "newTokens": zeros("BW1"),
                "finished_input": finished,
                "finished_output": finished,
                "cum_log_probs": torch.tensor(
                    [[0] + [-1e20] * (beams - 1)] * batch, dtype=torch.float32, device=device
                ),
                "output_log_probs": zeros("BWS", torch.float32),
                "output_log_probs_tiled": zeros("SMW", torch.float32),
                "parent_ids": zeros("BWS"),
                "src_cache_indirection": zeros("BWS"),
                "tgt_cache_indirection": zeros("BWS"),
                "use_beam_hyps": beams > 1,
            }
        )
        self.histories = self.given.output_token_ids.clone()

    def indices(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def setup(self, **settings):
        dtypes = dict.fromkeys(
            ("runtime_top_k", "min_length", "early_stopping", "top_p_reset_ids"), torch.int32
        )
        dtypes["random_seed"] = torch.int64
        self.settings = {
            name: torch.tensor(value, dtype=dtypes.get(name, torch.float32)).view(-1)
            for name, value in settings.items()
        }
        self.op.setup(*self.shape[:2], *map(self.settings.get, names_of(self.op.setup)[2:-2]), True, True)

    def set_words(self, kind, *lists):
        packed = [pack_words(words, sum(map(len, words))).to(self.device) for words in lists]
        self.lists += packed
        widths = [words.shape[1] for words in packed]
        vars(self.given).update(
            {
                f"{kind}_words_list_ptrs": torch.tensor(
                    [words.data_ptr() for words in packed], device=self.device
                ),
                f"{kind}_words_lens": self.indices(widths),
                f"max_{kind}_words_len": max(widths),
            }
        )

    def step(self, logits):
        """Takes logits that broadcast to `[batch, beams, vocab]`, and returns `should_stop`."""
        given = self.given
        logits = torch.as_tensor(logits, dtype=self.dtype, device=self.device).expand(*self.shape[:2], -1)
        given.logits = torch.nn.functional.pad(logits, (0, PADDING), value=1e4)
        should_stop = self.op.forward(*vars(given).values())
        given.src_cache_indirection, given.tgt_cache_indirection = (
            given.tgt_cache_indirection,
            given.src_cache_indirection,
        )
        return should_stop

    def run(self, model):
        """Until it should stop. It follows the tree by itself, to give the model each beam's tokens."""
        given, rows = self.given, torch.arange(self.shape[0], device=self.device)
        while True:
            lengths = given.sequence_lengths.view(self.shape[:2]).clone()
            if self.step(model.logits(self.histories, lengths)):
                return self
            at = lengths.amax(1).clamp_max(self.shape[2] - 1).long()
            self.histories = self.histories[rows[:, None], given.parent_ids[rows, :, at].long()]
            self.histories[rows, :, at] = given.output_token_ids[rows, :, at]

    def gather(self):
        given = self.given
        return gather_tree(
            *(
                given.sequence_lengths,
                given.output_token_ids,
                given.parent_ids,
                given.end_id,
                given.input_lengths,
            ),
            *(given.cum_log_probs, given.output_log_probs, given.output_log_probs_tiled),
            *(getattr(given, f"beam_hyps_{name}") for name in HYPOTHESES),
            *(given.finished_output, self.settings.get("length_penalty", torch.zeros(1))),
            *(*self.shape, given.use_beam_hyps),
        )
