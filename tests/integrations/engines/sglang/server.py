"""Starts SGLang for each case of a request, and replies with its answers and with attngen's calls."""

import argparse
import collections
import gc
import json
import multiprocessing
import os
import sys
from pathlib import Path

import sglang
import torch
from sglang.srt.managers.io_struct import EmbeddingReqInput
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from tests.integrations.engines import processes
from tests.integrations.engines.sglang import adjustments

load_plugins()
IS_LOADED_UNASKED = "attngen" in sys.modules

# SGLang's workers are forked from this process or import this module anew, so these hold in them too.
adjustments.do_without_compiled_packages()

from tests.integrations.engines.sglang import probe, sparse_parts  # noqa: E402

sparse_parts.adjust()

probe.install()


def generate(engine, prompts, tokens, has_logprobs=True, pixels=None, **options):
    if has_logprobs:
        options |= {
            "return_logprob": True,
            "top_logprobs_num": engine.tokenizer_manager.model_config.vocab_size,
        }
    if pixels:
        options["image_data"] = [
            [
                {
                    "format": "processor_output",
                    "input_ids": torch.tensor([ids]),
                    "pixel_values": torch.tensor(values),
                }
            ]
            for ids, values in zip(prompts, pixels, strict=True)
        ]
    sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    answers = []
    results = engine.generate(input_ids=prompts, sampling_params=sampling, **options)
    for prompt, result in zip(prompts, results, strict=True):
        facts = result["meta_info"]
        rows = [sorted(row, key=lambda entry: entry[1]) for row in facts.get("output_top_logprobs", [])]
        answers.append(
            {
                "prompt": prompt,
                "tokens": result["output_ids"][-tokens:],
                "logprobs": [[entry[0] for entry in row] for row in rows],
                "cached": facts["cached_tokens"],
                "verifications": facts.get("spec_verify_ct"),
            }
        )
    return answers


def embed(engine, prompts):
    results = engine.tokenizer_manager.generate_request(EmbeddingReqInput(input_ids=prompts), None)
    return [result["embedding"] for result in engine.loop.run_until_complete(anext(results))]


def run_case(arguments, rounds, variables):
    os.environ.update(variables)
    sparse_parts.adjust()
    probe.CALLS.touch()
    probe.TRITON_KERNELS.touch()
    if arguments["skip_tokenizer_init"]:
        adjustments.start_no_detokenizer()
    engine = sglang.Engine(**arguments)
    try:
        ask = embed if arguments.get("is_embedding") else generate
        answers = ask(engine, **rounds[0]) if rounds else []
        probe.ALLOCATIONS.write_text("")  # the back end's buffers now exist
        for request in rounds[1:]:
            # A further turn of an earlier request.
            turns = [answers[n]["prompt"] + answers[n]["tokens"] for n in request.pop("continues", [])]
            answers += ask(engine, **request | {"prompts": request["prompts"] + turns})
    finally:
        engine.shutdown()
    notes = (probe.CALLS, probe.ALLOCATIONS, probe.TRITON_KERNELS)
    return {"answers": answers} | {
        path.stem: collections.Counter(path.read_text().splitlines()) for path in notes
    }


def run_in_own_folder(folder, case):
    os.chdir(folder)
    with Path("log.txt").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    Path("reply.json").write_text(json.dumps(run_case(**case)))


def run_forked(name, case):
    """A process holds one engine, and is killed by it if a worker fails. The reply then has only the log."""
    folder = Path(name)
    folder.mkdir()
    process = multiprocessing.Process(target=run_in_own_folder, args=(folder, case))
    process.start()
    process.join()
    reply = json.loads((folder / "reply.json").read_text()) if (folder / "reply.json").exists() else {}
    return reply | {"log": (folder / "log.txt").read_text(errors="replace")}


def flags_that_take_attngen():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return [action.option_strings[0] for action in parser._actions if "attngen" in (action.choices or ())]


def serve(cases):
    if torch.cuda.is_available():
        ((name, case),) = cases.items()
        replies = {name: run_case(**case)}
    else:
        adjustments.run_on_cpu()
        gc.freeze()  # or each engine's collections walk, and so copy, all that it inherits
        replies = {name: run_forked(name, case) for name, case in cases.items()}
    about = {"is_loaded_unasked": IS_LOADED_UNASKED, "flags": flags_that_take_attngen()}
    return {name: reply | about for name, reply in replies.items()}


if __name__ == "__main__":
    processes.answer(serve)
