"""Every launch compiles, and fits, on each kind of GPU.

That needs no GPU, but a process without the interpreter, in which a launch only compiles.
"""

import contextlib
import json
import multiprocessing
import os
import re
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

# By compute capability, the shared memory that one program may have. sm_86 has sm_89's.
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}
TENSOR_MEMORY_COLUMNS = 512  # of sm_100
MULTIPLYING = ("second_draw_kernel", "rows_kernel", "token_attention_kernel", "unpack_kernel")
ALL_MULTIPLY = ("sweep", "experts_triton", "packed_attention_triton", "choice", "chosen")
KERNELS = Path(__file__).parents[2] / "megaplug" / "kernels"


def launch_all(capability):
    """Each kernel, with a number of rows for each tiling that it can get."""
    import torch

    from megaplug.kernels import (
        adamw_triton,
        column_rounding_triton,
        cross_entropy_triton,
        distillation_triton,
        experts_triton,
        head_loss_triton,
        kept_rows_triton,
        nf4_triton,
        rescale_triton,
        sampler_row_triton,
        sampler_triton,
        sparse_attention_triton,
        token_attention_triton,
    )
    from megaplug.kernels.head_loss import LogitRule
    from megaplug.kernels.rescale import empty_twice

    weight = torch.empty(50_257, 512, dtype=torch.bfloat16)
    for batch in (16, 64, 1024):
        sampler_triton.launch(weight[:batch], weight, torch.rand(batch), 0.8, 0.05)
    sampler_row_triton.launch(weight[:1], weight, torch.rand(1), 0.8, 0.05, (weight[0], 0.1, 1))
    labels, rule = torch.zeros(1024, dtype=torch.int64), LogitRule(2.0, 30.0)
    head_loss_triton.launch(weight[:1024], weight, weight[:, 0], labels, rule, 1e-4, True)
    logits, listed = torch.empty(8, 50_257), torch.zeros(9, dtype=torch.int32)
    cross_entropy_triton.launch(logits, labels[:8], logits[:, 0])
    distillation_triton.launch(logits, logits, labels[:8], 0.5, torch.bfloat16)
    for rows, gate in ((1, weight[:512]), (64, None), (1024, weight[:512])):
        kept = weight[0], listed if rows > 64 else None
        kept_rows_triton.launch_linear(weight[:rows], weight[:512], None, *kept, gate)
        narrow = [weight[:64], weight[:64], weight[:512, :64]]
        kept_rows_triton.launch_swiglu(weight[:rows], [weight[:512]] * 3 + narrow, *kept)
    line = logits[0]
    stack, sources, table = weight[:1024].view(2, 512, 512), labels[:512], listed.view(3, 3)
    halves, inner = experts_triton.launch_swiglu(stack[0], [stack] * 2, line, sources, table)
    experts_triton.launch_swiglu_backward(inner, stack, halves, line, sources, table)
    experts_triton.launch_product(halves, [stack.mT] * 2, None, table)
    experts_triton.launch_weight_gradient(halves, inner, sources, listed, False)
    experts_triton.launch_sum(halves, sources.view(-1, 2))
    for columns, levels in ((32, line), (256, None)):
        block = torch.empty(2, columns, columns)
        column_rounding_triton.launch(block, block, block, block, (-8, 7), levels)
    for size in 64, 128:
        heads, starts = weight[:1024].view(1, 1024, -1, size), labels[None].int()
        sizes = [128, 128, 3, 16]
        results = sparse_attention_triton.launch_forward(*[heads] * 3, starts, sizes, 0.1)
        sparse_attention_triton.launch_backward(*[heads] * 4, starts, *results, sizes, 0.1)
    scales = kept_rows_triton.launch_gate(weight[:8], line, line, line, labels[:8].bool(), True)
    kept_rows_triton.launch_listing(scales)
    kept_rows_triton.launch_gating(weight[:8], weight[:8])
    cache = weight[:256].view(1, 4, 256, 128)
    token_attention_triton.launch(
        cache[:, :, :4], cache, cache, labels[:256].bool()[None], 1.0, None
    )
    adapter = weight[:16], weight[:256, :16], 2.0
    nf4_triton.launch(weight[:256, :256].byte(), line, line, adapter, torch.bfloat16)
    narrow = torch.float8_e4m3fn if capability >= 89 else torch.bfloat16
    rescale_triton.launch(weight[:256], line, *empty_twice(weight[:256], narrow))
    group = {"betas": (0.9, 0.95), "eps": 1e-8, "lr": 1e-3, "weight_decay": 0.1}
    adamw_triton.launch([line] * 4, weight[0], line, group)


def compile_all(capability):
    import torch
    import triton
    from triton.backends.compiler import GPUTarget

    from megaplug.kernels import tiles

    target, built = GPUTarget("cuda", capability, 32), []
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: 0)
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def only_compile(kernel, *args, warmup, **kwargs):
        result = run(kernel, *args, warmup=True, **kwargs)
        name = f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}"
        memory = result.metadata.shared, result.metadata.tmem_size or 0
        built.append([name, *memory, bool(re.search(r"mma[._]", result.asm["ptx"]))])

    triton.JITFunction.run = only_compile
    tiles.limits = lambda _: (100, SHARED_KIB[capability] * 1024)
    torch.Tensor.is_cuda = True
    torch.cuda.device_of = contextlib.nullcontext
    launch_all(capability)
    return built


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """By capability, what was built, or the error."""
    pytest.importorskip("triton")
    settings = {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    settings["TRITON_CACHE_DIR"] = str(tmp_path_factory.mktemp("triton"))
    command = [sys.executable, __file__]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return dict(zip(SHARED_KIB, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("capability", SHARED_KIB, ids="sm_{}".format)
def test_kernels_compile_and_fit(compiled, capability):
    built = compiled[capability]
    assert isinstance(built, list), built
    assert {name for name, *_ in built} == {
        f"{file.stem}.{name}"
        for file in KERNELS.glob("*.py")
        for name in re.findall(r"^def (\w+_kernel)\(", file.read_text(), re.MULTILINE)
    }
    for name, shared_bytes, tensor_columns, uses_tensor_cores in built:
        assert shared_bytes <= SHARED_KIB[capability] * 1024, name
        assert tensor_columns <= TENSOR_MEMORY_COLUMNS, name
        multiplies = any(part in name for part in ALL_MULTIPLY) or name.endswith(MULTIPLYING)
        assert uses_tensor_cores == (
            multiplies and not name.endswith(("sum_kernel", "best_kernel"))
        ), name


def test_an_older_gpu_is_told_once_that_it_gets_the_reference(monkeypatch, caplog):
    import torch

    from megaplug.kernels.support import is_supported

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert [is_supported(torch.device("cuda", 99)) for _ in range(2)] == [False, False]
    assert caplog.text.count("reference kernels") == 1


def built_or_error(capability):
    try:
        return compile_all(capability)
    except Exception:
        return traceback.format_exc()[-5000:]


if __name__ == "__main__":
    import torch  # noqa: F401  (imported once for all the forks)
    import triton  # noqa: F401

    results = []
    for capability in SHARED_KIB:  # each in a process of its own, since `compile_all` patches it
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            results.append(pool.submit(built_or_error, capability).result())
    print(json.dumps(results))
