"""Collect the rivals' own kernels, unchanged, in one folder: python benchmarks/fetch_rivals.py

Their wheels pin conflicting torch releases, so nothing is installed: each kernel is taken out of its pinned wheel,
and SGLang's and FlashInfer's, which ship as source, are built for Hopper with nvcc 13. It takes a few minutes.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

VERSIONS = {
    "vllm": "0.35.0",
    "sglang": "1.0.1",
    "flashinfer_python": "0.7.8",
    "liger_kernel": "0.8.7",
    "lmdeploy": "0.18.0",
    "apache_tvm_ffi": "0.1.16",  # calls SGLang's and FlashInfer's kernels
}
FOLDER = Path(__file__).resolve().parent.parent / ".rivals"
FLASHINFER = ("rope", "norm", "page")
FLASHINFER_FUSED = "cake_fused_qk_rope_fp8_append_backend"
COPIES = {
    "vllm/_C_stable_libtorch.abi3.so": "vllm.so",
    "vllm/vllm_flash_attn/ops/triton/rotary.py": "flash_attn_rotary.py",
    "liger_kernel/ops/rope.py": "liger_rope.py",
    "liger_kernel/ops/qwen2vl_mrope.py": "liger_mrope.py",
    "lmdeploy/pytorch/kernels/cuda/apply_rotary_pos_emb.py": "lmdeploy_rotary.py",
}


def sglang_exports() -> dict[str, dict[str, str]]:
    """SGLang builds a template instance for each shape. By header: the name to export, and its instance."""
    shapes = [("bf16", width) for width in (32, 64, 80, 96, 128, 192, 256)] + [("fp16", 128), ("fp32", 128)]
    rope = {
        f"{pairing}_{width}_{dtype}": f"FusedRopeKernel<{neox}, {width}, true, {dtype}_t>::run"
        for pairing, neox in (("half", "true"), ("interleaved", "false"))
        for dtype, width in shapes
    }
    rope["store"] = "FusedRopeKernel<true, 128, true, bf16_t>::run_fused"
    norm = {"norm": "QKNormRopeKernel<128, 128, true, true, bf16_t, fp32_t, false, false, true>::run"}
    return {"elementwise/rope.cuh": rope, "diffusion/qknorm_rope.cuh": norm}


def nvcc(library: Path, sources: list[Path], includes: list[Path], flags: str) -> None:
    ffi = library.parent / "tvm_ffi"
    includes = [*includes, ffi / "include", ffi / "3rdparty/dlpack/include"]
    flags += " -O3 -w -shared -Xcompiler=-fPIC --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a"
    paths = [*(f"-I{folder}" for folder in includes), f"-L{ffi / 'lib'}"]
    subprocess.run(["nvcc", *flags.split(), *paths, *sources, "-ltvm_ffi", "-o", library], check=True)


def build_sglang(unpacked: Path, folder: Path) -> None:
    root = unpacked / "sglang/kernels/jit"
    for header, exports in sglang_exports().items():
        source = unpacked / f"sglang_{Path(header).stem}.cu"
        lines = ["#include <tvm/ffi/function.h>", f'#include "{root / "csrc" / header}"', "namespace sglang {"]
        lines += [f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, ({instance}));" for name, instance in exports.items()]
        source.write_text("\n".join([*lines, "}\n"]))
        nvcc(folder / f"{source.stem}.so", [source], [root / "include"], "-std=c++20 -DSGL_CUDA_ARCH=900")


def build_flashinfer(unpacked: Path, folder: Path) -> None:
    root = unpacked / "flashinfer/data"
    sources = [root / "csrc" / f"{form % name}.cu" for name in FLASHINFER for form in ("%s", "flashinfer_%s_binding")]
    includes = "include csrc cutlass/include cccl/cub cccl/thrust cccl/libcudacxx/include"
    for header in ("cublasLt.h", "cublas_v2.h", "curand_kernel.h"):  # The norm includes these, and uses none.
        (root / "include" / header).touch()
    dtypes = " ".join(f"-DFLASHINFER_ENABLE_{dtype}" for dtype in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2"))
    flags = f"-std=c++17 -use_fast_math -DNDEBUG -DENABLE_BF16 -DENABLE_FP8 {dtypes}"
    nvcc(folder / "flashinfer.so", sources, [root / name for name in includes.split()], flags)


def build_flashinfer_fused(unpacked: Path, folder: Path) -> None:
    """Its norm + RoPE + FP8 + cache write is a package of its own, which picks one of several builds."""
    root = unpacked / "flashinfer" / FLASHINFER_FUSED
    shutil.copytree(root, folder / FLASHINFER_FUSED, ignore=shutil.ignore_patterns("csrc"), dirs_exist_ok=True)
    for entry in json.loads((root / "build.json").read_text())["libraries"]:
        if entry["arch"] == "sm_90a":
            flags = " ".join(["-std=c++17 -DNDEBUG -static-global-template-stub=false", *entry["nvcc_flags"]])
            nvcc(folder / f"{entry['name']}.so", [root / name for name in entry["sources"]], [root / "csrc"], flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", help="the Python version that will run the race, if not this one")
    python = parser.parse_args().python
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        unpacked = Path(temporary)
        for name, version in VERSIONS.items():
            imported = name == "apache_tvm_ffi"
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
            pip += [f"--python-version={python}"] if python and imported else []
            subprocess.run([*pip, f"--dest={unpacked}", f"{name}=={version}"], check=True)
            with zipfile.ZipFile(next(unpacked.glob(f"{name}-*.whl"))) as wheel:
                wheel.extractall(FOLDER if imported else unpacked)
        for member, name in COPIES.items():
            (FOLDER / name).write_bytes((unpacked / member).read_bytes())
        build_sglang(unpacked, FOLDER)
        build_flashinfer(unpacked, FOLDER)
        build_flashinfer_fused(unpacked, FOLDER)


if __name__ == "__main__":
    main()
