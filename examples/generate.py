"""Generates text with a Llama checkpoint: continuous batching, chunked prefill and a paged cache.

    python examples/generate.py "Name three primary colours." "What is the capital of France?"

Transformers loads the weights. On a GPU, each step that has no prompt in it is one CUDA graph.
"""

import argparse
from collections import deque
from dataclasses import dataclass, field, replace

import torch
import transformers
from torch.nn.functional import linear, rms_norm, silu

import attngen


class Llama:
    def __init__(self, checkpoint, max_length):
        config, self.checkpoint = checkpoint.config, checkpoint
        if (
            config.model_type != "llama"
            or config.attention_bias
            or config.mlp_bias
            or config.hidden_act != "silu"
        ):
            raise ValueError("this example needs a Llama with SiLU and no biases")
        positions = torch.arange(max_length, device=checkpoint.device)[None]
        tables = checkpoint.model.rotary_emb(positions.float(), positions)
        self.attention = attngen.AttentionLayer(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            dtype=checkpoint.dtype,
            rope=tuple(table[0, :, : config.head_dim // 2] for table in tables),
        )
        self.layers = []
        for index, block in enumerate(checkpoint.model.layers):
            qkv = torch.cat([getattr(block.self_attn, f"{name}_proj").weight for name in "qkv"])
            gate_up = torch.cat([block.mlp.gate_proj.weight, block.mlp.up_proj.weight])
            self.layers.append((block, qkv, replace(self.attention, index=index), gate_up))

    def __call__(self, tokens, batch, pool, rows):
        """The logits that follow some `rows` of the batch's tokens."""
        model = self.checkpoint.model
        x = model.embed_tokens(tokens)
        for block, qkv, attention, gate_up in self.layers:
            heads = attention(linear(norm(x, block.input_layernorm), qkv), batch, pool)
            x.addmm_(heads.flatten(1), block.self_attn.o_proj.weight.T)
            gate, up = linear(norm(x, block.post_attention_layernorm), gate_up).chunk(2, dim=-1)
            x.addmm_(silu(gate) * up, block.mlp.down_proj.weight.T)
        return self.checkpoint.lm_head(norm(x[rows], model.norm))


def norm(x, module):
    return rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


@dataclass
class Request:
    prompt: list[int]
    max_new_tokens: int
    settings: dict = field(default_factory=dict)  # of Decoder.add
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # of the prompt's tokens
    result: object = None  # of Decoder.result


class Engine:
    @torch.no_grad()
    def __init__(self, checkpoint, *, slots=8, max_length=1024, pages=256, page_size=64, chunk_tokens=2048):
        self.device, self.max_length, self.chunk_tokens = checkpoint.device, max_length, chunk_tokens
        self.model = Llama(checkpoint, max_length)
        layers = len(self.model.layers)
        self.pool = self.model.attention.new_pool(pages, page_size, layers=layers, device=self.device)
        self.page_table = self.ints([[0] * -(-max_length // page_size)] * slots)
        self.decoder = attngen.Decoder(slots, checkpoint.config.vocab_size, max_length, device=self.device)
        self.free_slots, self.free_pages, self.running = list(range(slots)), list(range(pages)), {}
        if self.device.type == "cuda":
            self.decode_step()  # changes nothing while the slots are empty, but lets PyTorch warm up
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.decode_step()
            self.decode_step = graph.replay

    @torch.no_grad()
    def run(self, requests):
        """Yields each request as it finishes. Others take its place at once."""
        waiting = deque(requests)
        while waiting or self.running:
            while waiting and self.admit(waiting[0]):
                waiting.popleft()
            if chunks := self.next_chunks():
                self.mixed_step(chunks)
            else:
                self.decode_step()
            yield from self.retire()

    def admit(self, request):
        """Reserves all the pages that the request may need, so that none is ever preempted."""
        length = len(request.prompt) + request.max_new_tokens
        needed = -(-length // self.pool.page_size)
        if not request.prompt or length > self.max_length or needed > self.pool.primary_pages:
            raise ValueError(f"a request needs a prompt, and room in the engine for its {length} tokens")
        if not self.free_slots or needed > len(self.free_pages):
            return False
        slot, request.cached = self.free_slots.pop(), 0
        request.pages = [self.free_pages.pop() for _ in range(needed)]
        self.page_table[slot, :needed] = self.ints(request.pages)
        self.running[slot] = request
        return True

    def next_chunks(self):
        """For some slots, the prompt tokens that fit this step."""
        chunks, room = {}, self.chunk_tokens
        for slot, request in self.running.items():
            if chunk := request.prompt[request.cached : request.cached + room]:
                chunks[slot], room = chunk, room - len(chunk)
        return chunks

    def newest_tokens(self):
        """Each slot's last token and its length, which is 0 if it is not generating."""
        lengths = torch.where(self.decoder.finished == 0, self.decoder.lengths, 0)
        return self.decoder.tokens.gather(1, (lengths[:, None] - 1).clamp(min=0).long())[:, 0], lengths

    def decode_step(self):
        tokens, lengths = self.newest_tokens()
        self.decoder.step(self.model(tokens, attngen.Batch(self.page_table, lengths), self.pool, slice(None)))

    def mixed_step(self, chunks):
        """Prompts go first in the batch. The slots that generate follow, so no prompt holds them up."""
        tokens, lengths = self.newest_tokens()
        prompt_tokens, offsets, ending = [], [0], {}
        for slot, chunk in chunks.items():
            request = self.running[slot]
            request.cached += len(chunk)
            prompt_tokens += chunk
            offsets.append(len(prompt_tokens))
            if request.cached == len(request.prompt):
                self.decoder.add(
                    slot, request.prompt, max_new_tokens=request.max_new_tokens, **request.settings
                )
                ending[slot] = offsets[-1] - 1
        batch = attngen.Batch(
            torch.cat([self.page_table[list(chunks)], self.page_table]),
            torch.cat([self.ints([self.running[slot].cached for slot in chunks]), lengths]),
            cu_seqlens_q=self.ints(offsets),
            prompt_tokens=offsets[-1],
            max_seqlen_q=max(map(len, chunks.values())),
        )
        rows = self.ints([*ending.values(), *range(batch.prompt_tokens, batch.tokens)])
        generating = torch.where(lengths > 0, self.ints(range(len(lengths))), -1)
        logits = self.model(torch.cat([self.ints(prompt_tokens), tokens]), batch, self.pool, rows)
        self.decoder.step(logits, torch.cat([self.ints(ending), generating]))

    def retire(self):
        finished = self.decoder.finished.tolist()  # the one wait for the GPU in a decode step
        for slot, request in list(self.running.items()):
            if finished[slot] and request.cached == len(request.prompt):
                request.result = self.decoder.result(slot)
                self.decoder.remove(slot)
                self.free_slots.append(slot)
                self.free_pages += self.running.pop(slot).pages
                yield request

    def ints(self, values):
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["What is the capital of France?", "Count to five."])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=40)
    parser.add_argument("--temperature", type=float, default=0, help="0, the default, is greedy")
    arguments = parser.parse_args()

    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    checkpoint = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    settings = {"temperature": arguments.temperature, "end_tokens": checkpoint.generation_config.eos_token_id}
    requests = []
    for text in arguments.prompts:
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
        else:
            encoded = tokenizer(text)
        requests.append(Request(encoded["input_ids"], arguments.max_new_tokens, settings))
    longest = max(len(request.prompt) for request in requests) + arguments.max_new_tokens
    list(Engine(checkpoint, max_length=longest, pages=8 * -(-longest // 64)).run(requests))
    for text, request in zip(arguments.prompts, requests, strict=True):
        print(f"> {text}\n{tokenizer.decode(request.result.tokens, skip_special_tokens=True)}\n")


if __name__ == "__main__":
    main()
