google_benchmark = dependency('benchmark', include_type: 'system', required: get_option('benchmarks'))
if not google_benchmark.found()
  subdir_done()
endif

subdir('gpu')

if not (have_onnx and have_tensorflow and have_torch) or not is_variable('opencl_library')
  subdir_done()
endif

# The two frameworks' headers and logging flags clash, so each has an executable. In `groups`, each
# source file names the function that gives its rows.
benchmarks = []
foreach name, part : {
  'tensorflow': {
    'framework': [tensorflow, onnx_api, plugin_abi, dl],
    'groups': {
      'onnx_rows.cc': 'OnnxRows',
      'registry_rows.cc': 'RegistryRows',
      'tensorflow_rows.cc': 'TensorFlowRows',
    },
  },
  'torch': {
    'framework': torch,
    'groups': {
      'op_rows.cc': 'OpRows',
      'queue_rows.cc': 'QueueRows',
      'copy_rows.cc': 'CopyRows',
      'device_rows.cc': 'DeviceRows',
      'torch_rows.cc': 'TorchRows',
    },
  },
}
  functions = []
  foreach _, function : part['groups']
    functions += function
  endforeach
  benchmarks += executable(
    'gangway_bench_' + name,
    'main.cc',
    part['groups'].keys(),
    cpp_args: [
      '-DAT_PER_OPERATOR_HEADERS',
      '-DGANGWAY_ROW_GROUPS=' + ','.join(functions),
      '-DGANGWAY_OPENCL_LIBRARY="@0@"'.format(opencl_library.full_path()),
    ],
    dependencies: [gangway, part['framework']],
  )
endforeach
benchmarks += executable(
  'gangway_bench_memory',
  'memory.cc',
  cpp_args: '-DAT_PER_OPERATOR_HEADERS',
  dependencies: [gangway, torch, dl],
  export_dynamic: true,  # its operator new
  override_options: {'optimization': '0'},
)
alias_target('bench', benchmarks, modules, opencl_library)
