"""One step of beam search, a request at a time. Scores round to float32 where the kernel's do."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attngen._core.declared import checked
from attngen._core.page_map import ring_slots
from attngen._families.generation.reference.beam_checks import check_step, is_bad
from attngen._families.generation.reference.sample import NO_TOKEN
from attngen._families.generation.reference.words import ends_with, unpack_words
from attngen_families.generation.beam_search import BeamStep, GatherBeams
from attngen_families.generation.decoder import NO_SLOT, Finished

DONE = Finished.END_TOKEN | Finished.STOP_WORD | Finished.LENGTH


class Request:
    """One slot of the arguments: `request.tokens` is `arguments.tokens[slot]`, or None if that is absent."""

    def __init__(self, arguments: BeamStep | GatherBeams, slot: int) -> None:
        self._arguments, self._slot = arguments, slot

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._arguments, name)
        return value[self._slot] if isinstance(value, Tensor) else value

    def setting(self, name: str) -> float:
        return 0 if (value := getattr(self, name)) is None else float(value)

    def score(self, log_prob: float, length: int) -> float:
        generated = max(length - int(self.prompt_lengths), 1)
        divisor = torch.tensor(generated, dtype=torch.float64) ** self.setting("length_penalty")
        return float(torch.tensor(log_prob, dtype=torch.float32) / divisor.float())


class _Candidate(NamedTuple):
    rank: float
    cum_log_prob: float
    log_prob: float
    parent: int
    token: int
    finished: int


def beam_step(**given: Any) -> None:
    check_step(step := checked(BeamStep, given))
    rows, width = step.out.shape
    for row, slot in enumerate(range(rows) if step.slots is None else step.slots.tolist()):
        if slot != NO_SLOT and is_bad(step.finished, slot):
            step.finished[slot] |= Finished.BAD_VALUE | DONE
            step.out[row] = NO_TOKEN
            if step.parents is not None:
                step.parents[row] = -1
            continue
        logits = step.logits[row * width : (row + 1) * width].float()
        beams = None if slot == NO_SLOT else _advance(Request(step, slot), logits)
        step.out[row] = (
            torch.tensor([beam.token for beam in beams]) if beams else step.pad_tokens[max(slot, 0)]
        )
        if step.parents is not None:
            step.parents[row] = torch.tensor([beam.parent for beam in beams] if beams else range(width))


def _advance(request: Request, logits: Tensor) -> list[_Candidate] | None:
    finished, width, position = request.finished, len(logits), int(request.lengths.max())
    if finished.all() or (finished & Finished.EMPTY).any() or request.done:
        return None
    is_live = (finished == 0) & (request.cum_log_probs > -math.inf)
    if not (logits[is_live] < math.inf).all():
        finished |= Finished.INVALID_LOGITS | DONE
        return None
    if position >= _limit(request):
        finished |= Finished.LENGTH
        return None

    candidates = [
        each for beam in range(width) for each in _propose(request, beam, logits, bool(is_live[beam]))
    ]
    candidates.sort(key=lambda candidate: -candidate.rank)
    has_hypotheses = request.hypothesis_tokens is not None
    ending = 0 if not has_hypotheses else int(Finished.END_TOKEN if request.trtllm_rules else DONE)
    survivors = [candidate for candidate in candidates if not candidate.finished & ending][:width]
    if has_hypotheses:
        for leader in candidates[:width]:
            if leader.finished & ending:
                _admit(request, leader, position)
        best = candidates if request.trtllm_rules else survivors
        request.done.fill_(not survivors or _stops_early(request, best[0].rank, position + 1))

    pad, end = int(request.pad_tokens), int(Finished.END_TOKEN)
    beams = survivors + [_Candidate(0, -math.inf, 0, beam, pad, end) for beam in range(len(survivors), width)]
    _extend(request, beams, position)
    return beams


def _limit(request: Request) -> int:
    capacity: int = request.tokens.shape[1]
    return capacity if request.max_lengths is None else min(capacity, int(request.max_lengths))


def _propose(request: Request, beam: int, logits: Tensor, is_live: bool) -> list[_Candidate]:
    if is_live:
        width, row = len(logits), logits[beam]
        count = width + max(width, 0 if request.end_tokens is None else len(request.end_tokens))
        best = (row >= row.topk(min(count, len(row))).values[-1]).nonzero().flatten()
        best = best[row[best].argsort(descending=True, stable=True)[:count]]
        log_probs = (row if request.keep_scale else row.log_softmax(0))[best]
        tokens = best.tolist()
        finished = _finished_by(request, beam, tokens)
    else:
        log_probs, tokens = logits.new_zeros(1), [int(request.pad_tokens)]
        finished = [int(request.finished[beam]) | Finished.END_TOKEN]
    sums = request.cum_log_probs[beam] + log_probs
    ranks = sums if request.diversity_rate is None else sums + request.diversity_rate * beam
    fields = ranks.tolist(), sums.tolist(), log_probs.tolist(), [beam] * len(tokens), tokens, finished
    return [candidate for candidate in map(_Candidate, *fields) if candidate.rank > -math.inf]


def _finished_by(request: Request, beam: int, tokens: list[int]) -> list[int]:
    history = request.tokens[beam, : request.lengths[beam]].tolist()
    end_tokens = [] if request.end_tokens is None else request.end_tokens.tolist()
    words = [] if request.stop_words is None else unpack_words(request.stop_words)
    reasons = dict.fromkeys(end_tokens, int(Finished.END_TOKEN))
    for word in words:
        if ends_with(history, word[:-1]):
            reasons[word[-1]] = reasons.get(word[-1], 0) | int(Finished.STOP_WORD)
    at_limit = int(Finished.LENGTH) if len(history) + 1 >= _limit(request) else 0
    return [reasons.get(token, 0) | at_limit for token in tokens]


def _admit(request: Request, leader: _Candidate, position: int) -> None:
    scores, count = request.hypothesis_scores, request.hypothesis_counts
    score = request.score(leader.rank, position + 1)
    if count < len(scores):
        place = int(count)
        count += 1
    elif score >= scores.min():
        place = int(scores.argmin())
    else:
        return
    scores[place] = score
    request.hypothesis_lengths[place] = position if request.trtllm_rules else position + 1
    request.hypothesis_cum_log_probs[place] = leader.cum_log_prob
    for table, source, newest in (
        (request.hypothesis_tokens, request.tokens, leader.token),
        (request.hypothesis_log_probs, request.log_probs, leader.log_prob),
    ):
        if table is not None:
            table[place, :position], table[place, position] = source[leader.parent, :position], newest
    if request.worst_scores is not None:
        request.worst_scores.copy_(scores[:count].min())


def _stops_early(request: Request, best: float, length: int) -> bool:
    if request.hypothesis_counts < len(request.hypothesis_scores):
        return False
    mode = request.setting("early_stopping")
    if mode not in (0, 1) and request.setting("length_penalty") > 0:
        length = request.tokens.shape[1] if request.trtllm_rules else _limit(request)
    return mode == 1 or bool(request.hypothesis_scores.min() >= request.score(best, length))


def _extend(request: Request, beams: list[_Candidate], position: int) -> None:
    _, sums, log_probs, parents, tokens, finished = (
        torch.tensor(field, device=request.tokens.device) for field in zip(*beams, strict=True)
    )
    is_padded = (request.finished[parents] != 0) & (sums > -math.inf)
    request.lengths.copy_(torch.where(is_padded, request.lengths[parents], position + 1))
    request.cum_log_probs.copy_(sums)
    request.finished[:] = DONE if request.done else finished
    prompt = min(int(request.prompt_lengths), position)
    for table, newest in ((request.tokens, tokens), (request.log_probs, log_probs)):
        if table is not None:
            table[:, prompt:position], table[:, position] = table[parents, prompt:position], newest
    for tree, column in (("tokens", tokens), ("parents", parents), ("log_probs", log_probs)):
        if (table := getattr(request, f"tree_{tree}")) is not None:
            table[:, position] = column
    if request.cache_indirection is not None:
        _redirect(request, parents, prompt, position)


def _redirect(request: Request, parents: Tensor, prompt: int, position: int) -> None:
    current, following = request.cache_indirection, request.next_cache_indirection
    slots = torch.arange(prompt, position + 1, device=parents.device)
    if request.ring_size:
        slots = ring_slots(slots, request.kept_tokens, request.ring_size)
    updated = current[parents]
    updated[:, slots[-1]] = torch.arange(len(parents))
    beams = (request.finished & Finished.END_TOKEN == 0).nonzero()
    (current if following is None else following)[beams, slots] = updated[beams, slots]
