"""A step of generation, on state that the caller owns: penalties and bans, sampling, and the reasons to stop.

A setting may have any stride, and is off if absent. A list of words has two rows: all their tokens, then
where each word ends, padded with -1. (5, 7) and (9) are {{5, 7, 9}, {2, 3, -1}}.

A running request with a length, setting, token id or word list out of range is reported by its slot, and
finishes with ATTNGEN_FINISHED_BAD_VALUE. A bad entry of `slots` is reported by its row.
"""

from typing import Annotated

from attngen_families.common import portable
from attngen_families.dtypes import FP32, INT32, UINT8
from attngen_families.family import Family
from attngen_families.generation import settings
from attngen_families.generation.settings import COUNT, DECAY, FINITE, FRACTION, LOGITS, TOKEN
from attngen_families.operation import CEnum, Operation, Struct
from attngen_families.parameters import ELEMENT, Flag, In, Int, Nested, Out, Tensor, indices, needs

FAMILY = Family(
    name="decoder", template="generation/decoder/kernel.cu.j2", axes=(), backends=(portable(threads=1024),)
)

NO_SLOT = -1


class Finished(CEnum):
    """The bits of `finished`."""

    END_TOKEN = 1
    STOP_WORD = 2
    LENGTH = 4
    EMPTY = 8, "set only by the caller"
    INVALID_LOGITS = 16, "a NaN, or only -inf"
    BAD_VALUE = 32, "its token is -1 from then on"


class Requests(Struct, name="requests", sized=True):
    """Each slot's history, and what is done to its logits, in order.

    There are as many requests as slots, unless rows_per_setting makes several slots share one.
    """

    tokens: Annotated[Tensor, Out("slots max_length", INT32, "prompt first", aligned=ELEMENT)]
    lengths: Annotated[Tensor, Out("slots", INT32, "prompt included")]
    prompt_lengths: Annotated[Tensor | None, In("slots", INT32)] = None
    slots: Annotated[Tensor | None, In("rows", INT32, "each row's slot, or -1; else row i is slot i")] = None

    embedding_bias: Annotated[Tensor | None, In("~requests ~vocab", LOGITS, aligned=ELEMENT)] = None
    temperature: Annotated[Tensor | None, settings.TEMPERATURE.tensor("~requests", "0: the best token")] = (
        None
    )
    repetition_penalty: Annotated[Tensor | None, settings.FACTOR.tensor("~requests")] = None
    presence_penalty: Annotated[Tensor | None, FINITE.tensor("~requests")] = None
    frequency_penalty: Annotated[Tensor | None, FINITE.tensor("~requests")] = None
    min_new_tokens: Annotated[Tensor | None, COUNT.tensor("~requests")] = None
    end_tokens: Annotated[Tensor | None, indices("~requests ~count", "padded with -1")] = None
    no_repeat_ngram_size: Annotated[Tensor | None, COUNT.tensor("~requests")] = None
    bad_words: Annotated[Tensor | None, indices("~requests 2 ~width")] = None
    allows_virtual_tokens: Annotated[
        bool, Flag("a prompt may hold ids past the vocabulary, as in prompt tuning", c_type="int64_t")
    ] = False


class ProcessLogits(Operation, name="process_logits"):
    """Bias, temperature, penalties and bans alone.

    A row whose slot is -1 is not written, and one with a bad value gets NaN.
    """

    logits: Annotated[Tensor, In("rows columns", LOGITS, "at least vocab columns", aligned=ELEMENT)]
    out: Annotated[
        Tensor,
        Out("rows vocab", FP32, "may be the logits' first columns", aligned=ELEMENT, may_overlap=("logits",)),
    ]
    requests: Annotated[Requests, Nested(read_only=True)]
    rows_per_setting: Annotated[int, Int("for beams: the slots that share a request; 0 is 1", least=0)] = 1
    finished: Annotated[
        Tensor | None, Out("slots", UINT8, "a slot with any bit is not checked, and a bad one is marked")
    ] = None


class DecoderStep(Operation, name="decoder_step"):
    """Processes the logits, samples, appends to the requests' tokens and lengths, and finishes.

    The filters and the seed are those of attngen_sample, with lengths - prompt_lengths as the offset. A slot
    that repeats is a bad value.
    """

    logits: Annotated[Tensor, In("rows columns", LOGITS, "at least vocab_size columns", aligned=ELEMENT)]
    out: Annotated[Tensor, Out("rows", INT32, "the new token, pad_token, or -1 for a bad value")]
    finished: Annotated[Tensor, Out("slots", UINT8, "attngen_finished bits. A slot with any is left alone")]
    requests: Annotated[Requests, Nested()]
    vocab_size: Annotated[int, Int(least=1)]
    pad_token: Annotated[int, Int()] = 0

    top_k: Annotated[Tensor | None, COUNT.tensor("slots")] = None
    top_p: Annotated[Tensor | None, settings.TOP_P.tensor("slots")] = None
    min_p: Annotated[Tensor | None, FRACTION.tensor("slots")] = None
    seed: Annotated[Tensor | None, settings.BITS.tensor("slots")] = None
    current_top_p: Annotated[Tensor | None, Out("slots", FP32, "takes the place of top_p, and decays")] = None
    top_p_decay: Annotated[Tensor | None, DECAY.tensor("slots")] = None
    top_p_floor: Annotated[Tensor | None, FRACTION.tensor("slots")] = None
    top_p_reset_token: Annotated[Tensor | None, TOKEN.tensor("slots", "after it, top_p starts over")] = None

    stop_words: Annotated[Tensor | None, indices("slots 2 ~width")] = None
    max_lengths: Annotated[Tensor | None, In("slots", INT32, "prompt included")] = None
    log_probs: Annotated[Tensor | None, Out("slots max_length", FP32, "at the new token's place")] = None
    cum_log_probs: Annotated[Tensor | None, Out("slots", FP32, "is added to")] = None
    drop_end_token: Annotated[
        bool, Flag("an end token is written, but not counted in lengths", c_type="int64_t")
    ] = False

    checked_first = ("logits", "tokens")
    rules = needs("top_p_decay top_p_floor top_p_reset_token", "current_top_p")
