"""llama.cpp, built for this CPU as someone who serves with it would. conda-forge's build uses no AVX instructions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

VERSION = "0.3.38"
"""Of llama-cpp-python, whose source package holds llama.cpp."""
_PROGRAMS = ("llama-bench", "llama-quantize")
_LEFT_OUT = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_SERVER", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL")
# That library only parses arguments here, and optimizing it would double the build's time.
_QUICKER = "add_compile_options($<$<STREQUAL:$<TARGET_PROPERTY:NAME>,llama-common>:-O0>)\n"


def built_in(folder: Path) -> Path:
    """The folder of its programs. The first call takes several minutes, and needs cmake and a C++ compiler."""
    source, build = folder / f"llama_cpp_python-{VERSION}", folder / f"llama.cpp-{VERSION}"
    if all((build / "bin" / name).exists() for name in _PROGRAMS):
        return build / "bin"
    if not source.exists():
        package = ("--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
        subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *package], check=True)
        shutil.unpack_archive(f"{source}.tar.gz", folder, filter="data")
    (quicker := source / "quicker.cmake").write_text(_QUICKER)
    options = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", f"-DCMAKE_PROJECT_INCLUDE={quicker.resolve()}"]
    options += [f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT]
    subprocess.run(["cmake", "-S", source / "vendor/llama.cpp", "-B", build, *options], check=True)
    jobs = os.environ.get("OMP_NUM_THREADS") or str(os.cpu_count())
    subprocess.run(["cmake", "--build", build, "--parallel", jobs, "--target", *_PROGRAMS], check=True)
    return build / "bin"
