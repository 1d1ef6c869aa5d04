"""Compiles the null card for this interpreter's torch, and says how to start a program on it."""

import hashlib
import re
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCES = sorted((Path(__file__).parent / "native").iterdir())
CARDS = ("3090", "4090", "H100", "T4")
_TORCH_LIBRARIES = ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
_REPLACED = re.compile(r"cuda[A-Z]|__cuda|cu[A-Z]|cublas|cudnn(Backend|SetStream)|nccl")
# These need no card, and their real answers are the useful ones.
_KEPT = re.compile(r"cudaGetError|cuFile|ncclGet(Version|ErrorString|LastError)")


def package_folder(name):
    return Path(find_spec(name).origin).parent


def environment(card, count=1):
    """The variables that put a new process on so many of this card."""
    assert card in CARDS
    folder = _built()
    return {
        "NULL_CARD": card,
        "NULL_CARD_COUNT": str(count),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))),
        # What the compiler tunes here is meaningless, and must stay out of the user's caches.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_INTERPRET": "0",
    }


@cache
def _built():
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in SOURCES)).hexdigest()
    folder = Path(sys.prefix) / "null-card" / digest[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so").exists():
            _compile(folder)
    return folder


def _compile(folder):
    torch, triton = package_folder("torch"), package_folder("triton") / "backends/nvidia"
    includes = [f"-I{torch.parent}/nvidia/cu13/include", f"-I{triton}/include"]
    compiler = ["g++", "-std=c++17", "-O1", "-fPIC", *includes]
    sources = [source for source in SOURCES if source.suffix == ".cpp"]
    subprocess.run([*compiler, "-c", *sources], cwd=folder, check=True)
    objects = [folder / f"{source.stem}.o" for source in sources]

    called = _symbols("-Du", *(torch / f"lib/lib{name}.so" for name in _TORCH_LIBRARIES))
    called |= set(re.findall(r"\bcu[A-Z]\w+", (triton / "driver.c").read_text()))
    called |= {"cuInit", "cuDevicePrimaryCtxRetain"}
    wanted = {name for name in called if _REPLACED.match(name) and not _KEPT.match(name)}
    stubs = sorted(wanted - _symbols("--defined-only", *objects))
    (folder / "stubs.cpp").write_text(
        "".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in stubs)
    )
    link = ["-shared", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "stubs.cpp", *objects]
    subprocess.run([*compiler, *link, "-ldl"], cwd=folder, check=True)
    for alias in ("libnvidia-ml.so.1", "libcuda.so"):
        (folder / alias).symlink_to("libcuda.so.1")


def _symbols(*arguments):
    listing = subprocess.run(["nm", *arguments], capture_output=True, text=True, check=True).stdout
    return set(re.findall(r" [A-Za-z] (\w+)", listing))
