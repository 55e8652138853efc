"""Which layers have their input and weight rotated by a block Hadamard matrix."""

from ._options import Options
from ._walk import Layer

#: What `rotation="auto"` takes: the kernels' fastest block, which divides nearly every model's K.
AUTO_BLOCK = 64


def obstacle(options: Options, layer: Layer, is_sparse: bool, is_static: bool) -> str | None:
    """Why the layer is not rotated. `is_sparse` is whether any reader of its input is."""
    block = AUTO_BLOCK if options.rotation == "auto" else options.rotation
    if not isinstance(block, int) or options.weights != "int8":
        return "rotation is off"
    if layer.is_convolution:
        return "it is a convolution"
    if is_sparse:
        return "its input goes to a sparse layer"  # whose zeros a rotation would fill in
    if is_static:
        return "its activations are static"
    return f"{block} does not divide K" if layer.matrix.shape[1] % block else None


def block_for(
    options: Options, layer: Layer, is_sparse: bool, is_static: bool | None = None
) -> int | None:
    if obstacle(options, layer, is_sparse, options.static if is_static is None else is_static):
        return None
    return options.rotation if isinstance(options.rotation, int) else AUTO_BLOCK
