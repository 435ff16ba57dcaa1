"""Stands in for flash-attn with torch's own copy of its kernels, which allocates the same and refuses the same cards.

That happens only where the job cannot do without it. Code that merely looks for the package still finds none.
"""

from __future__ import annotations

import functools
import re
import sys
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

import torch

from .. import frames, source
from ..imports import after_import
from . import stand_ins

_NAMES = re.compile(r"flash_attention_[234]|kernels-community/(vllm-)?flash-attn[234]?(@.+)?")
_MODULES = ("flash_attn", "flash_attn.flash_attn_interface")
_WHAT = "flash-attn, which is not installed"
_ATEN: Any = torch.ops.aten


def install() -> None:
    """Answer transformers' requests for it, and a script's plain import."""
    after_import("transformers.modeling_utils", _patch_transformers)
    sys.meta_path.append(_LastResort())


def is_its_name(name: object) -> bool:
    """Whether transformers takes this for a release of flash-attn."""
    return bool(_NAMES.fullmatch(str(name)))


def flash_attn_func(
    q: Any, k: Any, v: Any, dropout_p: float = 0.0, softmax_scale: Any = None, causal: bool = False, *_: Any, **__: Any
) -> Any:
    """Attend over a batch. Windows, caps and slopes change no allocation."""
    return flash_attn_varlen_func(q, k, v, None, None, q.shape[1], k.shape[1], dropout_p, softmax_scale, causal)


def flash_attn_varlen_func(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    dropout_p: float = 0.0,
    softmax_scale: Any = None,
    causal: bool = False,
    *_: Any,
    **__: Any,
) -> Any:
    """Attend over sequences that lie end to end."""
    width = q.shape[-1]
    if width % 8:
        q, k, v = (torch.nn.functional.pad(one, (0, -width % 8)) for one in (q, k, v))
    lengths = (cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k))
    output = _ATEN._flash_attention_forward(q, k, v, *lengths, dropout_p, causal, False, scale=softmax_scale)[0]
    return output[..., :width] if width % 8 else output


def flash_attn_qkvpacked_func(qkv: Any, *args: Any, **kwargs: Any) -> Any:
    """Attend over a batch whose queries, keys and values are one tensor."""
    return flash_attn_func(*qkv.unbind(-3), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(qkv: Any, cu_seqlens: Any, max_seqlen: Any, *args: Any, **kwargs: Any) -> Any:
    """The same over sequences that lie end to end."""
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def _patch_transformers(module: Any) -> None:
    real_choose = getattr(module.PreTrainedModel, "_check_and_adjust_attn_implementation", None)  # since 4.54
    if not real_choose:
        return
    utils: Any = sys.modules["transformers.modeling_flash_attention_utils"]
    real_imports, lacking = utils._lazy_imports, set()

    def lazy_imports(name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in lacking:
            return real_imports(name, *args, **kwargs)
        for_decoding = [None] if hasattr(utils, "_flash_with_kvcache_fn") else []
        return (flash_attn_func, flash_attn_varlen_func, *for_decoding, utils._pad_input, utils._unpad_input)

    @functools.wraps(real_choose)
    def choose(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        name = attn_implementation
        try:
            return real_choose(model, name, *args, **kwargs)
        except (ImportError, ValueError):
            if not (is_its_name(name) and model._supports_flash_attn) or utils.is_flash_attn_2_available():
                raise
        stand_ins.note(_WHAT)
        lacking.add(name)
        masks = sys.modules["transformers.masking_utils"]
        for table in (module.ALL_ATTENTION_FUNCTIONS, masks.ALL_MASK_ATTENTION_FUNCTIONS):
            table.register(name, table["flash_attention_2"])
        utils.lazy_import_flash_attention(name)
        return name

    utils._lazy_imports = lazy_imports
    module.PreTrainedModel._check_and_adjust_attn_implementation = choose


class _LastResort:
    """Is asked for a module once no other finder has it."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _MODULES and _is_needed(sys._getframe(1)):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        stand_ins.note(_WHAT)
        vars(module).update({name: value for name, value in globals().items() if name.startswith("flash_attn_")})
        module.__version__ = "2.8.3"


def _is_needed(frame: FrameType) -> bool:
    """Whether the module is wanted by an `import` statement that no `try` surrounds."""
    import ast
    import linecache

    while frame.f_back and _is_import_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
    around = [node for node in ast.walk(tree) if source.spans(node, frame.f_lineno)]
    is_import = any(isinstance(node, (ast.Import, ast.ImportFrom)) for node in around)
    return is_import and not any(isinstance(node, (ast.Try, ast.With)) for node in around)


def _is_import_machinery(path: str) -> bool:
    return path.startswith("<frozen importlib") or frames.is_ours(path)
