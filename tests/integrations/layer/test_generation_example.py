"""examples/generate.py on the CPU path."""

import sys

import pytest
import torch
from tests.integrations.layer.generation_cases import check_greedy_tokens, example
from tests.support import real_model, small_models

QUESTIONS = ["What is the capital of France?", "Name three primary colours.", "Why is the sky blue?"]


def test_it_reproduces_the_greedy_text_of_transformers():
    generate, (tokenizer, model) = example("generate"), real_model.load()
    model.set_attn_implementation("eager")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    given = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    expected = model.generate(**given, max_new_tokens=14, do_sample=False)[:, given["input_ids"].shape[1] :]

    settings = {"temperature": 0, "end_tokens": tokenizer.eos_token_id}
    prompts = [
        ids[real.bool()].tolist()
        for ids, real in zip(given["input_ids"], given["attention_mask"], strict=True)
    ]
    requests = [generate.Request(prompt, 14, settings) for prompt in prompts]
    list(generate.Engine(model, slots=2, max_length=64, pages=8, page_size=16, chunk_tokens=24).run(requests))
    texts = tokenizer.batch_decode([request.result.tokens for request in requests], skip_special_tokens=True)
    assert texts == tokenizer.batch_decode(expected, skip_special_tokens=True)
    assert {request.result.finish_reason for request in requests} == {"end_token", "length"}


def test_its_command(monkeypatch, capsys):
    real_model.load()
    monkeypatch.setattr(sys, "argv", ["generate.py", QUESTIONS[0], "--max-new-tokens", "6"])
    example("generate").main()
    assert "The capital of France is Paris" in capsys.readouterr().out


def test_requests_come_and_go_on_a_random_model():
    check_greedy_tokens(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("prompt", "new_tokens"), [([], 4), ([1] * 30, 40), ([1] * 30, 10)])
def test_a_request_that_can_never_run_is_refused(prompt, new_tokens):
    generate = example("generate")
    engine = generate.Engine(small_models.decoder("llama"), max_length=64, pages=2, page_size=16)
    with pytest.raises(ValueError, match="a request needs"):
        list(engine.run([generate.Request(prompt, new_tokens)]))
