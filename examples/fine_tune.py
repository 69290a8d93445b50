"""Fine-tunes SmolLM2-135M for a few steps on packed sequences. On a GPU it needs the spec `training`.

    python examples/fine_tune.py [--steps 8] [--tokens 2048] [--attention eager]

Several documents share each row, with no padding. Their `position_ids` restart, which keeps them apart.
"""

import argparse
from collections.abc import Iterable, Iterator
from itertools import islice
from pydoc_data.topics import topics as python_manual

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import attngen.integrations

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_NO_LABEL = -100


def packed(documents: Iterable[list[int]], tokens: int) -> Iterator[dict[str, Tensor]]:
    """Rows of exactly `tokens`. A document that does not fit is cut short."""
    ids: list[int] = []
    positions: list[int] = []
    for document in documents:
        kept = document[: tokens - len(ids)]
        ids += kept
        positions += range(len(kept))
        if len(ids) == tokens:
            row = {"input_ids": torch.tensor([ids]), "position_ids": torch.tensor([positions])}
            # No document predicts the first token of the next.
            yield row | {"labels": row["input_ids"].masked_fill(row["position_ids"] == 0, _NO_LABEL)}
            ids, positions = [], []


def train(model: PreTrainedModel, rows: Iterable[dict[str, Tensor]], rate: float = 1e-4) -> Iterator[float]:
    """Yields each step's loss. The weights stay in float32, and a GPU multiplies in bfloat16."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    model.train()
    for row in rows:
        with torch.autocast("cuda", torch.bfloat16, enabled=model.device.type == "cuda"):
            loss = model(**{name: x.to(model.device) for name, x in row.items()}, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=2048, help="in each step's row")
    parser.add_argument("--attention", default="attngen", help="or another of Transformers', to compare")
    options = parser.parse_args()

    attngen.integrations.transformers.register()
    model = AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation=options.attention
    )
    model.to("cuda" if torch.cuda.is_available() else "cpu")  # type: ignore[arg-type]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    paragraphs = (paragraph for page in python_manual.values() for paragraph in page.split("\n\n"))
    documents = (tokenizer(" ".join(paragraph.split())).input_ids for paragraph in paragraphs)
    for step, loss in enumerate(train(model, islice(packed(documents, options.tokens), options.steps))):
        print(f"Step {step}: loss {loss:.4f}")


if __name__ == "__main__":
    main()
