"""Small random models with media: Gemma 3 for a vision encoder and images, Whisper for cross attention."""

import json

import numpy as np
import safetensors.torch
import tokenizers
import torch
import transformers
from tests.integrations.engines import models

_WORDS = [f"w{number}" for number in range(models.VOCABULARY)]


def _save(model, processor, folder):
    model.bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def _logprobs(auto_class, folder, dtype, rows):
    """Each row is the name of the tokens' argument, a prompt, its answer and the model's further inputs."""
    model = auto_class.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    with torch.no_grad():
        logits = [
            model(**{name: torch.tensor([prompt + answer[:-1]])}, **more).logits[0, len(prompt) - 1 :]
            for name, prompt, answer, more in rows
        ]
    return torch.cat(logits).float().log_softmax(-1)


class Gemma3:
    BEGIN, END, PATCH = 3, 4, 5
    SIDE, PATCHES = 64, 16
    _text = [[max(token, 6) for token in prompt] for prompt in models.prompts(30, 9)]
    _image = [BEGIN, *[PATCH] * PATCHES, END]
    prompts = [_text[0] + _image + _text[1], _text[1] + _image + _image + _text[0]]

    @classmethod
    def pixels(cls, prompt):
        shape = prompt.count(cls.BEGIN), 3, cls.SIDE, cls.SIDE
        return torch.randn(shape, generator=torch.Generator().manual_seed(len(prompt)))

    @classmethod
    def save(cls, folder):
        sizes = {
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        text = sizes | {"vocab_size": models.VOCABULARY, "num_key_value_heads": 1, "head_dim": 64}
        text |= {"sliding_window": models.WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
        text |= {"initializer_range": 0.08, "query_pre_attn_scalar": 64, "max_position_embeddings": 2048}
        vision = sizes | {"image_size": cls.SIDE, "patch_size": 8, "vision_use_head": False}
        tokens = {"boi_token_index": cls.BEGIN, "eoi_token_index": cls.END, "image_token_index": cls.PATCH}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=cls.PATCHES, **tokens
        )
        torch.manual_seed(0)
        model = transformers.Gemma3ForConditionalGeneration(config)
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(0, 0.08)

        names = {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        }
        words = [*_WORDS[: cls.BEGIN], *names.values(), *_WORDS[cls.PATCH + 1 :]]
        splitter = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "w0")
        )
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=splitter, extra_special_tokens=names
        )
        _save(model, tokenizer, folder)
        weights = safetensors.torch.load_file(
            folder / "model.safetensors"
        )  # SGLang knows the published names
        weights = {
            name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in weights.items()
        }
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "processor_config.json").write_text(json.dumps({"processor_class": "Gemma3Processor"}))
        (folder / "preprocessor_config.json").write_text('{"image_processor_type": "Gemma3ImageProcessor"}')
        return str(folder)

    @classmethod
    def request(cls, folder):
        return {"prompts": cls.prompts, "pixels": [cls.pixels(prompt).tolist() for prompt in cls.prompts]}

    @classmethod
    def logprobs(cls, folder, answers, dtype):
        rows = []
        for prompt, answer in zip(cls.prompts, answers, strict=True):
            types = torch.tensor([[token == cls.PATCH for token in prompt] + [0] * (len(answer) - 1)])
            rows.append(
                ("input_ids", prompt, answer, {"pixel_values": cls.pixels(prompt), "token_type_ids": types})
            )
        return _logprobs(transformers.Gemma3ForConditionalGeneration, folder, dtype, rows)


class Whisper:
    _SPECIAL = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompts = [[1, 2, 3, 4]] * 2
    sounds = [np.sin(np.arange(16000 * 20) ** 1.2 * pitch).astype(np.float32) for pitch in (0.01, 0.05)]

    @classmethod
    def save(cls, folder):
        sizes = {"layers": models.LAYERS, "attention_heads": 2, "ffn_dim": 128}
        sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
        tokens = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0, "decoder_start_token_id": 1}
        config = transformers.WhisperConfig(
            vocab_size=models.VOCABULARY,
            d_model=128,
            init_std=0.1,
            begin_suppress_tokens=None,
            **sizes,
            **tokens,
        )
        torch.manual_seed(0)
        words = {word: number for number, word in enumerate(cls._SPECIAL + _WORDS[len(cls._SPECIAL) :])}
        tokenizer = transformers.WhisperTokenizer(vocab=words, merges=[])
        processor = transformers.WhisperProcessor(transformers.WhisperFeatureExtractor(), tokenizer)
        return _save(transformers.WhisperForConditionalGeneration(config), processor, folder)

    @classmethod
    def request(cls, folder):
        paths = [str(folder / f"sound{number}.npy") for number in range(len(cls.sounds))]
        for path, sound in zip(paths, cls.sounds, strict=True):
            np.save(path, sound)
        return {"prompts": cls.prompts, "audio_data": paths}

    @classmethod
    def logprobs(cls, folder, answers, dtype):
        extract = transformers.WhisperFeatureExtractor()
        heard = [extract(sound, sampling_rate=16000, return_tensors="pt").to(dtype) for sound in cls.sounds]
        rows = [("decoder_input_ids", *row) for row in zip(cls.prompts, answers, heard, strict=True)]
        return _logprobs(transformers.WhisperForConditionalGeneration, folder, dtype, rows)


KINDS = {"gemma3": Gemma3, "whisper": Whisper}
