"""Writes what a Hugging Face folder has besides the weights: the config and the tokenizer."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from titan_elastic.adapters.titan.export.conversion import Decoder
from titan_elastic.config import ConfigError
from titan_elastic.job.run_folder import Warn

CONFIG = "config.json"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
    "generation_config.json",
)
_EMBEDDING = "model.embed_tokens.weight"
_LAYER = re.compile(r"model\.layers\.([0-9]+)\.")
_DENSE_TENSOR = re.compile(
    r"(lm_head|model\.(embed_tokens|norm|layers\.[0-9]+\.(self_attn\.([qkvo]_proj|[qk]_norm)"
    r"|mlp\.(gate|up|down)_proj|(input|post_attention)_layernorm)))\.weight"
)


def copy_tokenizer(assets: Path, folder: Path) -> None:
    for name in _TOKENIZER_FILES:
        if (assets / name).is_file():
            shutil.copyfile(assets / name, folder / name)


def write_config(
    decoder: Decoder | None,
    shapes: Mapping[str, torch.Size],
    dtype: torch.dtype,
    assets: Path,
    folder: Path,
    warn: Warn,
) -> None:
    """What the job says of its model wins over the config among its assets, if it has one."""
    config = _read(assets / CONFIG)
    is_dense = all(map(_DENSE_TENSOR.fullmatch, shapes))
    own = _architecture(decoder, shapes) if decoder and is_dense else {}
    is_same_family = config.get("model_type") == own.get("model_type")
    if decoder and own and (is_same_family or not decoder.has_own_forward):
        config = config if is_same_family else _token_ids(folder)
        for outdated in "rope_parameters", "layer_types":  # transformers derives them.
            config.pop(outdated, None)
        length = max(decoder.context_length, config.get("max_position_embeddings", 0))
        config |= own | {"max_position_embeddings": length}
    elif config:
        _check_fits(config, shapes, assets / CONFIG)
        warn(f"{assets / CONFIG} is copied, and only its sizes are compared with the model's")
    else:
        advice = f'. If it computes as usual, {{"model_type": "{own.get("model_type")}"}} is enough'
        raise ConfigError(
            f"a {CONFIG} is made only for a dense Llama or Qwen3 with TorchTitan's own forward "
            f"pass. Put this model's in {assets}{advice if own else ''}"
        )
    config.pop("quantization_config", None)
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")
    (folder / CONFIG).write_text(json.dumps(config, indent=2))


def _check_fits(config: Mapping[str, Any], shapes: Mapping[str, torch.Size], file: Path) -> None:
    """The assets may be another model's, and be there only for their tokenizer."""
    sizes = dict(zip(("vocab_size", "hidden_size"), shapes.get(_EMBEDDING, ()), strict=False))
    if layers := {match[1] for key in shapes if (match := _LAYER.match(key))}:
        sizes["num_hidden_layers"] = len(layers)
    odd = [key for key, size in sizes.items() if config.get(key, size) != size]
    if any("experts" in key for key in shapes) and "experts" not in json.dumps(config):
        odd.append("its experts")
    if odd:
        raise ConfigError(f"{file} is of another model: it differs in {', '.join(odd)}")


def _architecture(decoder: Decoder, shapes: Mapping[str, torch.Size]) -> dict[str, Any]:
    def rows(name: str) -> int:
        return shapes[f"model.layers.0.{name}.weight"][0]

    family = "Qwen3" if "model.layers.0.self_attn.q_norm.weight" in shapes else "Llama"
    head_dim = rows("self_attn.q_proj") // decoder.heads
    vocabulary, width = shapes[_EMBEDDING]
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": rows("mlp.up_proj"),
        "num_hidden_layers": sum(key.endswith("input_layernorm.weight") for key in shapes),
        "num_attention_heads": decoder.heads,
        "num_key_value_heads": rows("self_attn.k_proj") // head_dim,
        "head_dim": head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": decoder.norm_eps,
        "tie_word_embeddings": "lm_head.weight" not in shapes,
        "rope_theta": float(decoder.rope_theta),
        "rope_scaling": decoder.rope_scaling,
    }


def _token_ids(folder: Path) -> dict[str, Any]:
    """Without these, transformers would assume the ids of the first Llama."""
    names, ids = _read(folder / "tokenizer_config.json"), {}
    file = folder / "tokenizer.json"
    tokenizer = Tokenizer.from_file(str(file)) if file.exists() else None
    for kind in "bos_token", "eos_token":
        token = names.get(kind)
        token = token["content"] if isinstance(token, dict) else token
        ids[f"{kind}_id"] = tokenizer.token_to_id(token) if tokenizer and token else None
    return ids


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file} cannot be read: {error}") from None
