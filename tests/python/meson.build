if not have_python or not (have_onnx and have_tensorflow and have_torch)
  subdir_done()
endif

python_environment = environment()
python_environment.prepend('PYTHONPATH', python_path)
python_environment.set('TF_CPP_MIN_LOG_LEVEL', '3')

# Importing the frameworks takes longer than most files do, so several share a process.
python_tests = {
  'python_api': files(
    'bits_test.py',
    'exchange_test.py',
    'execute_test.py',
    'finishing_test.py',
    'function_test.py',
    'immutable_test.py',
    'matrix_test.py',
    'narrow_test.py',
    'profile_test.py',
    'protocols_test.py',
    'random_programs_test.py',
    'raw_ops_test.py',
    'scheduling_test.py',
    'tensor_test.py',
  ),
  'python_onnx': files('onnx/backend_test.py', 'onnx/node_test.py', 'onnx/ops_test.py'),
  'python_process': files('process_test.py'),
  'python_torch': files(
    'kernels_test.py',
    'torch_crossing_test.py',
    'torch_dispatch_test.py',
    'torch_opinfo_test.py',
    'torch_program_test.py',
    'verify_test.py',
  ),
}
foreach name, sources : python_tests
  test(
    name,
    python,
    args: ['-m', 'pytest', '-q', sources],
    env: python_environment,
    suite: 'python',
    depends: [modules, python_modules],
    timeout: 600,
  )
endforeach

if is_variable('tensorflow_device')
  gpu_environment = python_environment
  gpu_environment.set('GANGWAY_CUDA_DRIVER', 'simulated')
  gpu_environment.set('GANGWAY_TEST_DRIVER', module_links / 'libgangway_simulator.so')
  gpu_environment.set('GANGWAY_TEST_DEVICE', tensorflow_device.full_path())
  test(
    'python_gpu',
    python,
    args: ['-m', 'pytest', '-q', files('gpu_test.py', 'manual_test.py')],
    env: gpu_environment,
    suite: 'python',
    depends: [modules, python_modules, tensorflow_device, gangway_command],
    timeout: 600,
  )
endif

if is_variable('ggml_kernels')
  test(
    'ggml',
    python,
    args: ['-m', 'pytest', '-q', files('ggml_test.py')],
    env: python_environment,
    suite: 'python',
    depends: [modules, python_modules, ggml_kernels],
    timeout: 600,
  )
endif

if is_variable('opencl_library')
  faulty_opencl = shared_module(
    'faulty_opencl',
    'opencl/faulty.c',
    c_args: '-Wno-unused-parameter',
    include_directories: root_include,
    dependencies: [plugin_abi, opencl, threads],
  )
  foreach mode, shared : {'opaque': '0', 'shared': '1'}
    opencl_environment = environment({'GANGWAY_OPENCL_SHARED': shared})
    opencl_environment.prepend('PYTHONPATH', python_path)
    test(
      'opencl_' + mode,
      python,
      args: ['-m', 'pytest', '-q', meson.current_source_dir() / 'opencl'],
      env: opencl_environment,
      suite: 'python',
      depends: [modules, python_modules, opencl_library, faulty_opencl, gangway_command],
      timeout: 900,
    )
  endforeach
endif
