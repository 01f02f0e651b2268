"""The SGLang plugin. SGLang calls `register` in each of its processes, through an entry point."""

import logging
from typing import Any

from moe4._hosting import is_forced, stand_aside

VERSION = "1.0"
_CONFIGS = [
    "mxfp4.Mxfp4Config",
    "fp8.Fp8Config",
    "modelopt_quant.ModelOptFp4Config",
    "modelopt_quant.ModelOptMixedPrecisionConfig",
    "compressed_tensors.compressed_tensors.CompressedTensorsConfig",
]
log = logging.getLogger(__name__)


def _after_get_quant_method(stock: Any, config: Any, layer: Any, *_: Any, **__: Any) -> Any:
    try:
        # SGLang loads plugins before it can import its layers.
        from moe4.sglang._method import replacement_for

        return replacement_for(stock, config, layer, log.info)
    except (ImportError, AttributeError) as error:
        return stand_aside(f"it does not fit this SGLang: {error}", log.warning)


def register() -> None:
    import sglang
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    if not sglang.__version__.startswith(f"{VERSION}.") and not is_forced():
        return stand_aside(
            f"it knows SGLang {VERSION}, but this is {sglang.__version__}", log.warning
        )
    for config in _CONFIGS:
        target = f"sglang.srt.layers.quantization.{config}.get_quant_method"
        HookRegistry.register(target, _after_get_quant_method, HookType.AFTER)
    return None
