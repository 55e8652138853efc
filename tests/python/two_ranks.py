"""The cases of `test_distributed.py`. Each of two gloo ranks runs all of them, in order."""

import faulthandler
import json
import sys
import traceback
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sievelet as sv
from sievelet.torch._layers import PackedLayer
from tiny_models import convert, error

FORMATS = {
    "dense": {},
    "smoothed": {"smoothing": 0.5},
    "static": {"activations": "static"},
    "vectors": {"sparsity": 0.5, "vector": 8},
    "float vectors": {"sparsity": 0.75, "weights": "float16"},
    "2:4": {"pattern": "2:4"},
}


def packed_bytes(model):
    return sum(m.stored.packed.nbytes for m in model.modules() if isinstance(m, PackedLayer))


def block(device, hidden=512):
    torch.manual_seed(0)
    layers = nn.LayerNorm(256), nn.Linear(256, hidden), nn.GELU(), nn.Linear(hidden, 256)
    return nn.Sequential(*layers, nn.Linear(256, 8)).to(device).eval()


def sharded(model, mesh, **layouts):
    column = {"input_layouts": layouts["rows"]} if layouts else {}
    row = {"output_layouts": layouts["rows"]} if layouts else {}
    plan = {"1": ColwiseParallel(**column), "3": RowwiseParallel(**row)}
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def inputs(device):
    return torch.randn(600, 256, generator=torch.Generator().manual_seed(1)).to(device)


def styles(options, device, mesh, folder):
    x, exact = inputs(device), block(device)(inputs(device))
    one, alone = convert(block(device), calibration=[x], **options)
    two, report = convert(sharded(block(device), mesh), calibration=[x], **options)
    assert [row.shape for row in report if row.converted][:2] == [(256, 256)] * 2
    assert report["3"].format == alone["3"].format
    y = two(x)
    assert error(y, exact) < 1.2 * error(one(x), exact)

    sv.torch.save(two, folder / "two")
    assert torch.equal(two(x), y)
    assert torch.equal(sv.torch.load(sharded(block("meta"), mesh), folder / "two")(x), y)
    assert error(sv.torch.load(block("meta"), folder / "two", device)(x), y) < 0.02
    sv.torch.save(one, own := folder / f"one-{dist.get_rank()}")
    assert error(sv.torch.load(sharded(block(device), mesh), own)(x), one(x)) < 0.02


def uneven_shards(device, mesh, folder):
    def make():
        model = block(device, hidden=255)
        plan = {"1": ColwiseParallel(use_local_output=False), "3": RowwiseParallel()}
        return parallelize_module(model, mesh, plan, src_data_rank=None)

    model, x = make(), inputs(device)
    exact = model(x)
    assert error(convert(model, calibration=[x])[0](x), exact) < 0.03
    sv.torch.save(model, folder)
    assert torch.equal(sv.torch.load(make(), folder)(x), model(x))


def summed_channels_keep_their_order(device, mesh, folder):
    def make():
        return nn.Sequential(*block(device)[:4], nn.ReLU(), nn.Linear(256, 256).to(device))

    x, options = inputs(device), {"sparsity": 0.25, "vector": 8}
    exact = make()(x)
    one, two = (convert(m, calibration=[x], **options)[0] for m in (make(), sharded(make(), mesh)))
    assert error(two(x), exact) < 1.2 * error(one(x), exact)


def sharded_tokens_compiled(device, mesh, folder):
    model, x = sharded(block(device), mesh, rows=Shard(0)), inputs(device)[dist.get_rank() :: 2]
    exact, y = model(x), convert(model)[0](x)
    assert error(y, exact) < 0.03
    assert error(torch.compile(model, backend="aot_eager", fullgraph=True)(x), y) < 0.01


def failures(device, mesh, folder):
    model, x = sharded(block(device), mesh), inputs(device)
    exact = model(x)
    with pytest.raises(ValueError, match="NaN"):
        convert(model, calibration=[x * torch.nan])
    assert torch.equal(model(x), exact)
    convert(model, skip="3")
    assert model[3].weight.placements == (Shard(1),)
    (file := folder / f"file-{dist.get_rank()}").write_text("kept")
    with pytest.raises((ValueError, RuntimeError), match="file-0: cannot be written"):
        sv.torch.save(model, file)
    assert error(model(x), exact) < 0.03

    sv.torch.save(convert(block(device), rotation=512)[0], own := folder / str(dist.get_rank()))
    with pytest.raises(ValueError, match="do not divide a shard's K of 256"):
        sv.torch.load(model, own)


def tp_plan(kind, options, device, mesh, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 4, "num_hidden_layers": 2, "vocab_size": 256}
    # gloo cannot gather on a GPU, which a sharded head needs.
    auto = transformers.AutoModelForCausalLM if device == "cpu" else transformers.AutoModel
    one = auto.from_config(transformers.AutoConfig.for_model(kind, pad_token_id=0, **sizes))
    tokens = torch.randint(2, 256, (2, 16)).to(device)
    one.eval().to(device).save_pretrained(folder / "float")
    dist.barrier()
    load = partial(auto.from_pretrained, tp_plan="auto", device_mesh=mesh)
    exact = one(tokens)[0]
    two = load(folder / "float")
    for model in (one, two):
        convert(model, **options)
    y = two(tokens)[0]
    assert error(y, one(tokens)[0]) <= error(one(tokens)[0], exact)
    assert packed_bytes(two) <= 0.55 * packed_bytes(one)
    with torch.enable_grad():
        assert torch.equal(two(tokens)[0], y)

    streaming = {"quant_method": "sievelet", "min_speedup": 0, **options}
    assert torch.equal(load(folder / "float", quantization_config=streaming)(tokens)[0], y)
    two.save_pretrained(folder / "two", max_shard_size="500KB")
    assert torch.equal(load(folder / "two")(tokens)[0], y)
    assert torch.equal(sv.torch.load(load(folder / "float"), folder / "two")(tokens)[0], y)
    whole = auto.from_pretrained(folder / "two").to(device)
    if options.get("rotation", 1):
        assert error(whole(tokens)[0], y) < 0.03
    else:
        assert torch.equal(whole(tokens)[0], one(tokens)[0])
        sv.torch.save(two, folder / "w8a8", format="compressed-tensors")
        assert torch.equal(sv.torch.load(load(folder / "float"), folder / "w8a8")(tokens)[0], y)


CASES = {
    **{f"styles, {name}": partial(styles, options) for name, options in FORMATS.items()},
    "uneven shards": uneven_shards,
    "sharded tokens, compiled": sharded_tokens_compiled,
    "summed channels": summed_channels_keep_their_order,
    "failures": failures,
    "tp_plan, dense": partial(tp_plan, "llama", {}),
    "tp_plan, vectors": partial(tp_plan, "llama", {"sparsity": 0.5}),
    "tp_plan, 2:4": partial(tp_plan, "llama", {"pattern": "2:4"}),
    "tp_plan, biases": partial(tp_plan, "qwen2", {"rotation": None}),
}


def can_run(name, device):
    return device == "cpu" or CASES[name] is not sharded_tokens_compiled


def main(rank, device, root):
    store, timeout = dist.FileStore(str(root / "store"), 2), timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    if device == "cuda":
        torch.cuda.set_device(0)
    mesh = init_device_mesh(device, (2,))
    warnings.simplefilter("ignore")
    faulthandler.enable()
    outcomes = {}
    for index, (name, case) in enumerate(CASES.items()):
        if not can_run(name, device):
            continue
        (folder := root / str(index)).mkdir(exist_ok=True)
        try:
            with torch.no_grad():
                outcomes[name] = case(device, mesh, folder)
        except Exception:
            outcomes[name] = traceback.format_exc()
        (root / f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
