"""Every kernel compiles for an H100. That needs no GPU, but a process without the interpreter."""

import json
import os
import subprocess
import sys

import pytest


def compile_all():
    import torch
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from megaplug.kernels.cross_entropy_triton import cross_entropy_kernel
    from megaplug.kernels.sampler_triton import pick_kernel, sweep_kernel, tile_shape

    types = {
        **dict.fromkeys(["x_ptr", "weight_ptr", "logits_ptr"], "*bf16"),
        **dict.fromkeys(["labels_ptr", "tile_ptr", "token_ptr"], "*i64"),
        **dict.fromkeys(["batch", "vocab", "row_stride"], "i32"),
        **dict.fromkeys(["inverse_temperature", "log_min_p"], "fp32"),
    }
    shape = {"WIDTH": 2048, **tile_shape(1024, torch.bfloat16)}
    jobs = {
        "loss": (cross_entropy_kernel, {"VOCAB": 128_256, "BLOCK": 8192, "GRADIENT": True}),
        "first sweep": (sweep_kernel, {"FIRST": True, **shape}),
        "second sweep": (sweep_kernel, {"FIRST": False, **shape}),
        "pick": (pick_kernel, shape),
    }
    results = {}
    for name, (kernel, constants) in jobs.items():
        signature = {
            argument: "constexpr" if argument in constants else types.get(argument, "*fp32")
            for argument in kernel.arg_names
        }
        source = ASTSource(kernel, signature=signature, constexprs=constants)
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 8})
        results[name] = {
            "elf": built.asm["cubin"].startswith(b"\x7fELF"),
            "sm_90": ".target sm_90" in built.asm["ptx"],
            "tensor cores": "wgmma" in built.asm["ptx"],
        }
    return results


def test_kernels_compile_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        name: {"elf": True, "sm_90": True, "tensor cores": name != "loss"}
        for name in ("loss", "first sweep", "second sweep", "pick")
    }


if __name__ == "__main__":
    print(json.dumps(compile_all()))
