"""A tiny BERT as `transformers` would publish it, and what it computes, written in PyTorch."""

import json

import numpy as np
import pytest
import safetensors.numpy

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
WORDS = [*SPECIAL, "the", "food", "was", "very", "good", "bad", "##ly", "好", "差"]
CONFIG = {
    "model_type": "bert",
    "hidden_act": "gelu",
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
    "max_position_embeddings": 10,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}


def tiny_weights():
    rng = np.random.default_rng(0)
    shapes = {
        "embeddings.word_embeddings": (len(WORDS), 8),
        "embeddings.position_embeddings": (10, 8),
        "embeddings.token_type_embeddings": (2, 8),
        "embeddings.LayerNorm": (8,),
        "pooler.dense": (8, 8),
    }
    layer = {f"attention.self.{x}": (8, 8) for x in ("query", "key", "value")}
    layer |= {"attention.output.dense": (8, 8), "attention.output.LayerNorm": (8,)}
    layer |= {"intermediate.dense": (12, 8), "output.dense": (8, 12), "output.LayerNorm": (8,)}
    shapes |= {f"encoder.layer.{n}.{name}": x for n in range(2) for name, x in layer.items()}
    weights = {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.3, shape).astype("f4")
        if not name.endswith("_embeddings"):
            weights[f"{name}.bias"] = rng.normal(0, 0.1, shape[0]).astype("f4")
    return weights


def write_tiny(folder, **changes):
    def special(token, segment):
        return {"SpecialToken": {"id": token, "type_id": segment}}

    single = [special("[CLS]", 0), {"Sequence": {"id": "A", "type_id": 0}}, special("[SEP]", 0)]
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special("[SEP]", 1)],
            "special_tokens": {
                x: {"id": x, "ids": [WORDS.index(x)], "tokens": [x]} for x in SPECIAL[2:]
            },
        },
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: number for number, word in enumerate(WORDS)},
        },
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    safetensors.numpy.save_file(tiny_weights(), folder / "model.safetensors")
    return folder


def from_hub(name, file):
    from sampan.formats.pretrained import Pretrained

    try:
        return Pretrained(name).path(file)
    except (ImportError, OSError) as error:
        pytest.skip(f"the hub cannot be reached: {error}")


def hidden_states(torch, config, arrays, tokens, segments):
    """Of one text without padding, from the published names alone."""
    weights = {name: torch.tensor(x) for name, x in arrays.items()}

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        scale, shift = weights[f"{name}.LayerNorm.weight"], weights[f"{name}.LayerNorm.bias"]
        return torch.layer_norm(x, scale.shape, scale, shift, config["layer_norm_eps"])

    rows = {"word": tokens, "token_type": segments, "position": list(range(len(tokens)))}
    x = sum(weights[f"embeddings.{name}_embeddings.weight"][at] for name, at in rows.items())
    x = norm("embeddings", x)
    for number in range(config["num_hidden_layers"]):
        at = f"encoder.layer.{number}"
        heads = [
            dense(f"{at}.attention.self.{name}", x)
            .view(len(tokens), config["num_attention_heads"], -1)
            .transpose(0, 1)
            for name in ("query", "key", "value")
        ]
        mixed = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(0, 1).flatten(1)
        x = norm(f"{at}.attention.output", x + dense(f"{at}.attention.output.dense", mixed))
        inner = torch.nn.functional.gelu(dense(f"{at}.intermediate.dense", x))
        x = norm(f"{at}.output", x + dense(f"{at}.output.dense", inner))
    return x
