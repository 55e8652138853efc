"""Failed imports, with the command that installs what they lack."""

import contextlib
from collections.abc import Iterator

_REMEDIES = {
    "libhwy.so": "on Debian or Ubuntu: sudo apt-get install libhwy-dev",
    "libgomp.so": "on Debian or Ubuntu: sudo apt-get install libgomp1",
    "No module named 'torch'": "to install it: pip install 'sievelet[torch]'",
    "No module named 'safetensors'": "to install it: pip install 'sievelet[torch]'",
    "No module named 'huggingface_hub'": "to install it: pip install huggingface_hub",
    "No module named 'onnx'": "to install it: pip install 'sievelet[onnx]'",
}


@contextlib.contextmanager
def remedies() -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        for sign, remedy in _REMEDIES.items():
            if str(error).startswith(sign):
                raise type(error)(f"{error}; {remedy}", name=error.name) from None
        raise
