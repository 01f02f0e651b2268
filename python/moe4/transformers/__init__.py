"""Loads a transformers model with its routed experts kept in FP4."""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from moe4._hosting import requested_activations
from moe4.errors import CheckpointError, InvalidArgumentError, UnsupportedError
from moe4.nn import Experts
from moe4.spec import Precision, describe
from moe4.transformers._dense import dense_tensors
from moe4.weights import Checkpoint

__all__ = ["from_pretrained"]

_EXPERTS = re.compile(r"(?:^|\.)(?:layers|blocks)\.(\d+)\.(?:\w+\.)?experts(?:\.|$)")


def _layer_of(name: str) -> int | None:
    """The layer to whose routed experts a module or tensor belongs, if any."""
    match = _EXPERTS.search(name)
    return int(match[1]) if match else None


def _moe_blocks(model: Any, layers: Collection[int]) -> Iterator[tuple[int, Any]]:
    for name, block in list(model.named_modules()):
        layer = _layer_of(f"{name}.experts")
        if layer is not None and layer in layers and hasattr(block, "experts"):
            yield layer, block


@register_quantization_config("moe4")
@dataclass
class _Config(QuantizationConfigMixin):
    quant_method: str
    layers: list[int]
    compileable: bool


@register_quantizer("moe4")
class _Quantizer(HfQuantizer):
    """Keeps transformers from allocating the dense experts, and from saving a model without."""

    is_trainable = False

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for _, block in _moe_blocks(model, self.quantization_config.layers):
            block.experts = torch.nn.Module()

    def is_serializable(self) -> bool:
        return False

    @property
    def is_compileable(self) -> bool:
        return bool(self.quantization_config.compileable)


class _Llama4Block(torch.nn.Module):
    """The stock block hands every token to every expert, where other families pass ids."""

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = x.flatten(0, -2)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def _folder_of(name: str | os.PathLike[str], revision: str | None) -> Path:
    folder = Path(name).expanduser()
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(name)):
        return folder
    # Subfolders hold copies in other layouts, as large as the model.
    return Path(
        huggingface_hub.snapshot_download(
            str(name),
            revision=revision,
            allow_patterns=["*.json", "*.safetensors"],
            ignore_patterns=["*/*"],
        )
    )


def _model_class(config: Any, folder: Path) -> Any:
    for name in config.architectures or []:
        if hasattr(transformers, name):
            return getattr(transformers, name)
    raise UnsupportedError(
        f"{folder} has the architectures {config.architectures}, but transformers "
        f"{transformers.__version__} has none of them"
    )


def from_pretrained(
    name: str | os.PathLike[str],
    device: object = "cpu",
    *,
    cpu_layers: Collection[int] = (),
    dtype: torch.dtype = torch.bfloat16,
    activations: Precision | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    revision: str | None = None,
    attn_implementation: str | None = None,
) -> Any:
    """Load a folder or a Hub repository. What is quantised outside the experts becomes `dtype`.

    The experts of `cpu_layers` stay on the CPU, wherever the rest is or is moved to.
    `activations` defaults to MOE4_ACTIVATIONS; it, `backend` and `batch_invariant` are Layer's.
    """
    target = describe(device).device
    folder = _folder_of(name, revision)
    checkpoint = Checkpoint(folder)
    if not folder.is_dir():
        raise UnsupportedError(f"{folder} is a file, but transformers needs a checkpoint folder")
    layers = checkpoint.moe_layers
    if strays := sorted(set(cpu_layers) - set(layers)):
        raise InvalidArgumentError(f"cpu_layers has {strays}, but the MoE layers are {layers}")

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    generation = transformers.GenerationConfig
    model, report = _model_class(config, folder).from_pretrained(
        None,
        config=config,
        state_dict=dense_tensors(folder, dtype, skip=lambda name: _layer_of(name) in layers),
        dtype=dtype,
        quantization_config=_Config("moe4", layers, compileable=not cpu_layers),
        attn_implementation=attn_implementation,
        generation_config=generation.from_pretrained(folder)
        if (folder / "generation_config.json").exists()
        else generation.from_model_config(config),
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{folder} lacks {len(missing)} tensors, the first {missing[0]}")
    model.name_or_path = model.config.name_or_path = str(name)
    model.requires_grad_(False).to(target)

    for layer, block in _moe_blocks(model, layers):
        weights = checkpoint.layer(layer)
        precision = activations or requested_activations()
        options: dict[str, Any] = {"activations": precision, "backend": backend}
        block.experts = (
            Experts(weights, "cpu", pinned=True, batch_invariant=batch_invariant)
            if layer in cpu_layers
            else Experts(weights, target, batch_invariant=batch_invariant, **options)
        )
        if weights.spec.weights_on_input:
            block.__class__ = _Llama4Block
    return model.eval()
