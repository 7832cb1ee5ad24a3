have_reference = get_option('reference').allowed()
if not have_reference
  subdir_done()
endif

reference_sources = files('ops.cc', 'plugin.cc', 'tensor.cc')
reference_deps = [plugin_abi, threads]
if have_cuda
  reference_sources += files('driver.cc', 'gpu.cc')
  elementwise_ptx = custom_target(
    input: custom_target(input: 'elementwise.cu', kwargs: ptx),
    kwargs: embed_ptx,
  )
  generated_headers += elementwise_ptx
  reference_sources += elementwise_ptx
  # Headers only: the driver, real or simulated, arrives at run time.
  reference_deps += cuda_headers
  reference_deps += declare_dependency(include_directories: '../../../gpu_runtime/simulator/include')
else
  reference_sources += files('no_gpu.cc')
endif

modules += shared_module(
  'gangway_reference',
  reference_sources,
  cpp_args: '-ffp-contract=off',
  dependencies: reference_deps,
  gnu_symbol_visibility: 'inlineshidden',
  link_args: '-Wl,--version-script=' + plugin_exports,
  link_depends: plugin_exports,
  install: true,
  install_dir: module_dir,
)
