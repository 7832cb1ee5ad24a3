# The toolchain that ./dev creates. Versions are pinned here because a lock file would record
# download hosts.
channels:
  - conda-forge
dependencies:
  # Build
  - gxx_linux-64=14
  - meson
  - ninja
  - pkg-config
  - cmake
  - ccache
  # The library. Static LLVM Support needs zlib and libxml2 to link.
  - libabseil
  - llvmdev=22
  - zlib
  - libxml2-devel
  - dlpack=1.3
  - libhwy
  # CUDA: cuda.h and nvcc
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-driver-dev
  # Legacy runtimes
  - python=3.12
  - libtensorflow=2.19
  - tensorflow-cpu=2.19
  - pytorch-cpu=2.10
  - onnxruntime-cpp=*=*cpu
  # The Python package
  - nanobind=2
  - meson-python
  - patchelf
  - numpy>=2.1
  - ml_dtypes
  # ggml, for its example
  - llama.cpp=*=cpu*
  # Tests, benchmarks and lint. clang-tidy needs clang for its headers.
  - catch2=3
  - benchmark
  - clang-tools=22
  - clang=22
  - clangxx=22
  - compiler-rt=22  # libFuzzer
  - ruff
  - mypy
  - pytest
  - pip
  - pip:
      - expecttest  # for PyTorch's op database
      - onnx==1.24.*
      - onnxruntime==1.32.*
      - transformers  # for a pretrained model
      - apache-tvm-ffi  # a benchmark's peer
