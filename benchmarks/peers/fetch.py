"""Download the peers' official wheels with pip, and keep the parts that the benchmark loads."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from benchmarks.peers import FOLDER, VLLM_LIBRARY, WHEELS

# For each wheel: the start of a member's name, and the leading folders to drop from it.
PARTS = {
    "vllm": {f"vllm/{VLLM_LIBRARY}": "vllm/", "vllm/third_party/triton_kernels/": "vllm/third_party/"},
    "humming-kernels": {"humming/": "", "humming_kernels-": ""},
}


def unpack(wheel: Path, parts: dict[str, str], folder: Path) -> None:
    with zipfile.ZipFile(wheel) as archive:
        for start, dropped in parts.items():
            members = [member for member in archive.infolist() if member.filename.startswith(start)]
            if not members:
                raise SystemExit(f"{wheel.name} holds no {start}")
            for member in members:
                member.filename = member.filename.removeprefix(dropped)
                path = Path(archive.extract(member, folder))
                if member.external_attr >> 16 & 0o100:  # Humming ships its compiler driver as a program
                    path.chmod(0o755)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        unpacked = Path(temporary, "unpacked")
        for name, version in WHEELS.items():
            downloads = Path(temporary, name)
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", downloads]
            if subprocess.run([*pip, f"{name}=={version}"]).returncode:
                raise SystemExit(f"pip could not download {name} {version}")
            unpack(next(downloads.glob("*.whl")), PARTS[name], unpacked)
        shutil.copytree(unpacked, FOLDER, dirs_exist_ok=True)
    print(f"The peers are in {FOLDER}")


if __name__ == "__main__":
    main()
