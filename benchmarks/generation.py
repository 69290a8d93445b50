"""Times examples/generate.py and Transformers' generate on the same greedy requests to a random Llama."""

import argparse
import sys
import time
from collections.abc import Callable

import torch
import transformers
from examples.generate import Engine, Request

# The shape of Llama 3.2 1B.
CONFIG = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
    "eos_token_id": None,
    "pad_token_id": 0,
}
SHORTEST_PROMPT, LONGEST_PROMPT, PAGE_SIZE = 256, 512, 64
WARM_UP_TOKENS = 4

Program = Callable[[int], int]  # from the new tokens of each request to those of all


def programs(model: transformers.PreTrainedModel, requests: int, new_tokens: int) -> dict[str, Program]:
    lengths = torch.linspace(LONGEST_PROMPT, SHORTEST_PROMPT, requests).int()
    padded = torch.randint(1, model.config.vocab_size, (requests, LONGEST_PROMPT))
    is_real = torch.arange(LONGEST_PROMPT, 0, -1) <= lengths[:, None]
    prompts = [row[real].tolist() for row, real in zip(padded, is_real, strict=True)]
    longest = LONGEST_PROMPT + max(new_tokens, WARM_UP_TOKENS)
    pages = requests * -(-longest // PAGE_SIZE)
    engine = Engine(model, slots=requests, max_length=longest, pages=pages, page_size=PAGE_SIZE)

    def ours(count: int) -> int:
        finished = engine.run(Request(prompt, count, {"temperature": 0}) for prompt in prompts)
        return sum(len(request.result.tokens) for request in finished)

    def theirs(count: int) -> int:
        inputs = {"input_ids": padded.to(model.device), "attention_mask": is_real.long().to(model.device)}
        return model.generate(**inputs, max_new_tokens=count, do_sample=False)[:, LONGEST_PROMPT:].numel()

    return {"examples/generate.py": ours, f"Transformers {transformers.__version__}": theirs}


def tokens_per_second(program: Program, new_tokens: int) -> float:
    """Generated tokens over the whole time, that of the prompts included."""
    program(WARM_UP_TOKENS)
    torch.cuda.synchronize()
    start = time.perf_counter()
    tokens = program(new_tokens)
    torch.cuda.synchronize()
    return tokens / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    parser.add_argument("--requests", type=int, nargs="+", default=[1, 32], help="how many run at once")
    parser.add_argument("--new-tokens", type=int, default=128, help="for each request")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Measuring needs a CUDA GPU.")
    # cuDNN plans anew for each length, which would cost Transformers many times its steps.
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**CONFIG)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    print(f"{torch.cuda.get_device_name()}\n\n| Requests | Program | Tokens a second |\n|---|---|---|")
    for requests in arguments.requests:
        for name, program in programs(model, requests, arguments.new_tokens).items():
            print(
                f"| {requests} | {name} | {tokens_per_second(program, arguments.new_tokens):,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
