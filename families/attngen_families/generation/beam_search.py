"""Beam search, with up to 64 beams. The caller owns all state, and each request has a slot in it.

Tensors may have any strides, but logits, stop words and the tokens of attngen_sequences need a last stride of
1. Penalties and bans come before, from attngen_process_logits.

A request with a bad value is reported by its slot, and gets tokens and parents of -1, and NaN. Each operation
takes the step's `finished` to pass that on as ATTNGEN_FINISHED_BAD_VALUE.
"""

from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import FLAGS, FP32, INT32, INT64, UINT8
from attngen_families.family import Family
from attngen_families.generation.settings import FINITE, LOGITS
from attngen_families.operation import Operation, Struct
from attngen_families.parameters import ELEMENT, Flag, In, Int, Nested, Out, Tensor, indices, needs

# One kernel serves every dtype and width.
FAMILY = Family(
    name="beam_search",
    template="generation/beam_search/kernel.cu.j2",
    axes=(),
    backends=(portable(threads=256, blocks_per_sm=2),),
)

MAX_BEAMS = 64
_BY_BEAM = "slots beams"
_BY_TOKEN = "slots beams max_length"


class Sequences(Struct, name="sequences"):
    """Sequences of tokens, as many for each slot as it has beams."""

    tokens: Annotated[Tensor, Out(_BY_TOKEN, INT32, "prompt first", aligned=ELEMENT)]
    lengths: Annotated[Tensor, Out(_BY_BEAM, INT32, "prompt included")]
    cum_log_probs: Annotated[Tensor, Out(_BY_BEAM, FP32)]
    log_probs: Annotated[Tensor | None, Out(_BY_TOKEN, FP32)] = None


class BeamState(Struct, name="beam_state"):
    """A request starts with its prompt in every beam, cum_log_probs of 0, -inf, -inf, ..., and all else zero.

    Hypotheses are finished sequences, and come with the three tensors after them. Without them, ended beams
    keep their places.
    """

    beams: Annotated[Sequences, Nested()]
    prompt_lengths: Annotated[Tensor, In("slots", INT32)]
    pad_tokens: Annotated[Tensor, In("slots", INT32)]
    length_penalty: Annotated[
        Tensor | None, FINITE.tensor("slots", "score = cum_log_probs / generated tokens ^ length_penalty")
    ] = None

    hypotheses: Annotated[Sequences | None, Nested(prefix="hypothesis_")] = None
    hypothesis_scores: Annotated[Tensor | None, Out(_BY_BEAM, FP32)] = None
    hypothesis_counts: Annotated[Tensor | None, Out("slots", INT32)] = None
    done: Annotated[Tensor | None, Out("slots", FLAGS, "the hypotheses are final")] = None


_WITH_HYPOTHESES = "hypothesis_lengths hypothesis_cum_log_probs hypothesis_scores hypothesis_counts done"
_STATE_RULES = (
    *needs(f"{_WITH_HYPOTHESES} hypothesis_log_probs", "hypothesis_tokens"),
    *(rule for name in _WITH_HYPOTHESES.split() for rule in needs("hypothesis_tokens", name)),
    *needs("hypothesis_log_probs", "log_probs"),
)


class BeamStep(Operation, name="beam_step"):
    """Extends the beams of each request that has one whose `finished` is 0. It needs a workspace.

    early_stopping is 1 to stop once the hypotheses are full, 0 once no beam beats them now, and anything else
    once none ever can.

    By TensorRT-LLM's rules only an end token makes a hypothesis, and is not counted in its length; and early
    stopping goes by the best candidate, even one that ends, and by the tensors' max_length.

    Each tree_X gets the step's column, and is never reordered.
    """

    logits: Annotated[Tensor, In("~rows*beams vocab", LOGITS, aligned=ELEMENT)]
    slots: Annotated[Tensor | None, In("rows", INT32, "each row's slot, or -1; else row i is slot i")] = None
    out: Annotated[Tensor, Out("... beams", INT32, "new tokens, or the slot's pad token, else slot 0's")]
    parents: Annotated[Tensor | None, Out("... beams", INT32, "the beam that each continues")] = None
    state: Annotated[BeamState, Nested()]
    finished: Annotated[Tensor, Out(_BY_BEAM, UINT8, "attngen_finished bits, as in decoder.h")]

    end_tokens: Annotated[Tensor | None, In("slots ~count", INT32, "at most 64, padded with -1")] = None
    stop_words: Annotated[Tensor | None, indices("slots 2 ~width", "as in decoder.h")] = None
    max_lengths: Annotated[Tensor | None, In("slots", INT32, "prompt included")] = None
    diversity_rate: Annotated[
        Tensor | None,
        FINITE.tensor("slots", "times a beam's number, is added when its candidates are ranked"),
    ] = None
    early_stopping: Annotated[Tensor | None, In("slots", INT32)] = None
    keep_scale: Annotated[bool, Flag("the logits are added as they are, with no log-softmax")] = False

    cache_indirection: Annotated[
        Tensor | None,
        Out("slots beams cache_slots", INT32, "as attention takes it", unless="next_cache_indirection"),
    ] = None
    next_cache_indirection: Annotated[
        Tensor | None,
        Out("slots beams cache_slots", INT32, "receives the update instead", may_be=("cache_indirection",)),
    ] = None
    kept_tokens: Annotated[int, Int(least=0)] = 0
    ring_size: Annotated[int, Int(least=0)] = 0

    trtllm_rules: Annotated[bool, Flag()] = False
    worst_scores: Annotated[Tensor | None, Out("slots", FP32, "the least of the hypothesis_scores")] = None
    tree_tokens: Annotated[Tensor | None, Out(_BY_TOKEN, INT32)] = None
    tree_parents: Annotated[Tensor | None, Out(_BY_TOKEN, INT32)] = None
    tree_log_probs: Annotated[Tensor | None, Out(_BY_TOKEN, FP32)] = None

    groups = {"...": {"slots": "rows", "": "slots"}}
    checked_first = ("logits", "tokens")
    rules = (
        *_STATE_RULES,
        *needs("next_cache_indirection ring_size", "cache_indirection"),
        *needs("kept_tokens", "ring_size"),
        *needs("worst_scores", "hypothesis_tokens"),
    )


class GatherBeams(Operation, name="gather_beams"):
    """Gives each slot's best sequences by falling score: of its hypotheses and, unless it is done, its beams.

    Where there are too few, the rest have length 0 and score -inf.
    """

    state: Annotated[BeamState, Nested(read_only=True)]
    out: Annotated[
        Sequences, Nested("padded; log_probs start with the first generated token's", prefix="out_")
    ]
    scores: Annotated[Tensor, Out(_BY_BEAM, FP32)]
    finished: Annotated[Tensor | None, In(_BY_BEAM, UINT8)] = None

    rules = (*_STATE_RULES, *needs("out_log_probs", "log_probs"))


class TraceBeams(Operation, name="trace_beams"):
    """Writes each beam's tokens from a tree, following parents back from the slot's greatest length."""

    tree_tokens: Annotated[Tensor, In(_BY_TOKEN, INT32)]
    tree_parents: Annotated[Tensor, In(_BY_TOKEN, INT32)]
    lengths: Annotated[Tensor, In(_BY_BEAM, INT32)]
    tokens: Annotated[Tensor, Out(_BY_TOKEN, INT32)]
    tree_log_probs: Annotated[Tensor | None, In(_BY_TOKEN, FP32)] = None
    log_probs: Annotated[Tensor | None, Out(_BY_TOKEN, FP32)] = None
    finished: Annotated[
        Tensor | None, Out(_BY_BEAM, UINT8, "a request that is not running is traced, but not checked")
    ] = None

    rules = (*needs("tree_log_probs", "log_probs"), *needs("log_probs", "tree_log_probs"))


class CollectWords(Operation, name="collect_words"):
    """Collects lists of words that are given by their device addresses, each a contiguous [2, widths[i]]."""

    addresses: Annotated[Tensor, In("slots", INT64, "0 is no list")]
    widths: Annotated[Tensor, In("slots", INT32, "at most the width of out")]
    out: Annotated[Tensor, Out("slots 2 width", INT32, "padded with -1")]
    finished: Annotated[Tensor | None, Out(_BY_BEAM, UINT8, "a request that is not running gets no list")] = (
        None
    )

    checked_first = ("out",)
