# The toolchain of ./dev wheel. All that it links is static, and no newer glibc than 2.28 is used.
channels:
  - conda-forge
dependencies:
  - gxx_linux-64=14
  - sysroot_linux-64=2.28
  - ninja
  - pkg-config
  - cmake
  - ccache
  - libabseil-static
  - llvmdev=21
  - zlib
  - libxml2-devel
  - dlpack=1.3
  - libhwy
  - onnxruntime-cpp=*=*cpu  # for its header
  - cuda-version=13.0
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-driver-dev
  - auditwheel
  - patchelf
