cudart = fs.parent(cuda_include) / 'lib' / 'libcudart.so'
if not fs.exists(cudart)
  cudart = toolkit / 'lib64' / 'libcudart.so'
endif

# Every call of the runtime API but those that only register kernels, or describe their launches.
runtime_calls = custom_target(
  output: 'runtime_calls.inc',
  capture: true,
  command: [
    'sh', '-c',
    '''nm -Dj --defined-only "$0" | cut -d@ -f1 | grep -E '^(cuda|__cuda(Launch|Get)Kernel)' |
       grep -v cudaCreateChannelDesc | sed 's/.*/GW_RUNTIME_CALL(&)/' ''',
    cudart,
  ],
)
generated_headers += runtime_calls

modules += shared_module(
  'gangway_cudart',
  'devices.cc',
  'forwarded.cc',
  'front.cc',
  'lacking.c',
  'nvml.cc',
  runtime_calls,
  name_prefix: '',  # It is no plugin.
  dependencies: [simulator, cuda_headers, dl],
  override_options: {'optimization': '0'},
  install: true,
  install_dir: module_dir,
  install_rpath: '$ORIGIN',
)
