"""Loads the examples that are programs, and checks the generation loop on a random model."""

import copy
import functools
import runpy
import sys
import types
from unittest import mock

import torch
from tests.support import small_models
from tests.support.paths import ROOT


@functools.cache
def example(name):
    with mock.patch.object(sys, "path", [str(ROOT / "examples"), *sys.path]):  # as for a script
        return types.SimpleNamespace(**runpy.run_path(str(ROOT / f"examples/{name}.py")))


@torch.no_grad()
def check_greedy_tokens(device, dtype):
    """Each token must be Transformers' best after the same tokens, up to twice its own error in `dtype`."""
    model = small_models.decoder("llama", num_hidden_layers=3).to(device, dtype)
    exact = copy.deepcopy(model).double()
    generate, random = example("generate"), torch.Generator().manual_seed(0)
    requests = [
        generate.Request(torch.randint(128, (length,), generator=random).tolist(), new, {"temperature": 0})
        for length, new in ((70, 12), (1, 30), (33, 1), (100, 9), (16, 17), (47, 20))
    ]
    engine = generate.Engine(model, slots=3, max_length=112, pages=12, page_size=16, chunk_tokens=48)
    engine.pool.data.fill_(torch.nan)
    order = [requests.index(request) for request in engine.run(requests)]
    assert sorted(order) == list(range(6)) != order and len(engine.free_pages) == 12

    for request in requests:
        tokens = request.result.tokens
        assert len(tokens) == request.max_new_tokens and request.result.finish_reason == "length"
        ids = torch.tensor([request.prompt + tokens[:-1]], device=device)
        truth, plain = (m(ids).logits[0].double().log_softmax(-1) for m in (exact, model))
        bound = 2 * (plain - truth).abs().max().clamp(min=1e-5)
        truth = truth[-len(tokens) :]
        chosen = truth[range(len(tokens)), tokens]
        assert (truth.amax(-1) - chosen).max() <= bound
        assert (chosen - chosen.new_tensor(request.result.log_probs)).abs().max() <= bound
