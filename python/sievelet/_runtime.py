"""What this process can run on."""

from . import _native
from ._arguments import integer


def devices() -> dict[str, str]:
    """The usable devices, such as "cpu" and "cuda:0", each with its model and kernels."""
    return _native.devices()


def set_num_threads(threads: int) -> None:
    """Caps the threads of the CPU back end, for sievelet alone. Results do not depend on it."""
    _native.set_num_threads(integer("threads", threads, bits=32))
