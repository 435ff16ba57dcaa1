"""Which calls and imports may do more than we see: make a module, set a variable or replace a library's function."""

import re
import sys

# These do what their names say, and leave other libraries and the environment as they are.
_PLAIN_NAMES = """torch torchvision torchaudio timm transformers diffusers trl peft accelerate deepspeed lightning
    pytorch_lightning bitsandbytes datasets evaluate huggingface_hub safetensors numpy scipy sklearn pandas matplotlib
    PIL cv2 einops tqdm wandb yaml omegaconf hydra click fire tyro rich loguru packaging typing_extensions"""
_PLAIN_LIBRARIES = frozenset(_PLAIN_NAMES.split()) | sys.stdlib_module_names
_REACHES_FURTHER = re.compile(
    r"exec|eval|compile|__import__|(subprocess|shutil|runpy|site|zipfile|tarfile|ctypes|unittest)\..*"
    r"|importlib\.(?!metadata|util\.find_spec).*|sys\.(path|meta_path|modules)\..*|torch\.(hub|serialization)\..*"
    r"|os\.(system|popen|chdir|kill\w*|exec\w+|spawn\w+|rename\w*|replace|\w*link)|.*cpp_extension\..*"
    r"|.*\.(write|write_text|write_bytes|symlink_to|snapshot_download|hf_hub_download|urlretrieve)"
)


def is_plain_library(package: str) -> bool:
    """Say whether importing a package is known to change nothing of another."""
    return package in _PLAIN_LIBRARIES


def may_do_more(name: str) -> bool:
    """Say whether a call with this full name may have effects that we do not follow.

    A method of an unknown value does not count by itself: the call that made the value has counted, if need be.
    """
    if _REACHES_FURTHER.fullmatch(name):
        return True
    package, dot, _ = name.partition(".")
    if not dot:
        return not hasattr(sys.modules["builtins"], name.partition("(")[0])
    return bool(package) and not is_plain_library(package) and not package.endswith(")")
