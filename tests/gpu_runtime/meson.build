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

gpu_test_sources = files('gpu_test.cc', 'kernels_test.cc', 'memory_test.cc', 'transfers_test.cc')
gpu_test_modules = modules
gpu_test_modules += shared_module(
  'gangway_forwarding_driver',
  'forwarding_driver.cc',
  dependencies: cuda_headers,
  override_options: test_options,
)
if have_reference
  gpu_test_sources += files(
    'broken_plugins_test.cc',
    'failures_test.cc',
    'ordering_test.cc',
    'outsiders_test.cc',
    'random_programs_test.cc',
    'sharing_test.cc',
    'sweep_test.cc',
  )
  gpu_test_modules += shared_module(
    'gangway_variant',
    'variant_plugin.cc',
    dependencies: [plugin_abi, cuda_headers],
    override_options: test_options,
  )
endif
gpu_test = executable(
  'gpu_test',
  gpu_test_sources,
  dependencies: gpu_support,
  override_options: test_options,
)
test('gpu', gpu_test, suite: 'gpu', depends: gpu_test_modules, timeout: 300)
