# OpenCL on the CPU, for this example. It needs another LLVM than the toolchain's, so ./dev gives it a
# prefix of its own.
channels:
  - conda-forge
dependencies:
  - pocl-cpu=7
  - ocl-icd
  - opencl-headers
