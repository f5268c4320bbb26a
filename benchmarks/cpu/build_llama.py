"""Build llama.cpp for this processor, and write Granite as its GGUF files. Needs CMake and a C++ compiler."""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.cpu.llama import FOLDER, GGUFS, GRANITE, PACKAGE, PROGRAMS, SOURCE, VERSION


def _run(*command: object, **environment: str) -> None:
    if subprocess.run(list(map(str, command)), env=os.environ | environment).returncode:
        raise SystemExit(f"this failed: {' '.join(map(str, command))}")


def main() -> None:
    pip = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"
    _run(*pip, "download", "--no-deps", "--no-binary", PACKAGE, "--dest", FOLDER, f"{PACKAGE}=={VERSION}")
    with tarfile.open(f"{SOURCE}.tar.gz") as archive:
        archive.extractall(FOLDER, filter="data")
    _run(*pip, "install", "--no-deps", "--upgrade", "--target", SOURCE / "needs", "diskcache", "sentencepiece")
    llama, build = SOURCE / "vendor/llama.cpp", PROGRAMS.parent
    left_out = [f"-DLLAMA_{name}=OFF" for name in ("OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER")]
    _run("cmake", "-S", llama, "-B", build, "-DCMAKE_BUILD_TYPE=Release", *left_out)
    _run("cmake", "--build", build, "--parallel", os.cpu_count(), "--target", "llama-bench", "llama-quantize")
    model = Path(snapshot_download(GRANITE))
    converter = sys.executable, llama / "convert_hf_to_gguf.py", model, "--outtype", "bf16", "--outfile", GGUFS["bf16"]
    _run(*converter, PYTHONPATH=str(SOURCE / "needs"))
    _run(PROGRAMS / "llama-quantize", GGUFS["bf16"], GGUFS["throughout"], "q4_0")
    rest = [each for name in "qkv" for each in ("--tensor-type", f"attn_{name}=bf16")]
    rest += ["--tensor-type", "attn_output=bf16", "--token-embedding-type", "bf16", "--output-tensor-type", "bf16"]
    _run(PROGRAMS / "llama-quantize", *rest, GGUFS["bf16"], GGUFS["experts"], "q4_0")


if __name__ == "__main__":
    main()
