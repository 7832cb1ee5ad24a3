if not have_cuda
  subdir_done()
endif

gpu_support_deps = [support, simulator, cuda_headers, dl]
gpu_support = declare_dependency(
  link_with: static_library(
    'gpu_support',
    '../support/gpu.cc',
    dependencies: gpu_support_deps,
    override_options: test_options,
  ),
  dependencies: gpu_support_deps,
)

subdir('simulator')
