# Only TensorFlow's Python package has the headers for a PluggableDevice. They go last, so that they
# shadow nothing.
tensorflow_search = run_command(
  find_program('python3'),
  '-c', 'import importlib.util as u; print(u.find_spec("tensorflow").submodule_search_locations[0])',
  check: get_option('tensorflow').enabled() and get_option('tests').enabled(),
)
if tensorflow_search.returncode() != 0
  warning('python3 has no tensorflow package, so TensorFlow will not be tested on a GPU')
  subdir_done()
endif
tensorflow_package = tensorflow_search.stdout().strip()

tensorflow_device = shared_library(
  'tensorflow_device',
  'gpu.cc',
  'ops.cc',
  'platform.cc',
  kernel_images,
  include_directories: include_directories('../../../gpu_runtime/src/kernels'),
  cpp_args: '-idirafter' + tensorflow_package / 'include',
  dependencies: [tensorflow, cuda_headers, dl, threads],
  gnu_symbol_visibility: 'inlineshidden',
  link_args: '-Wl,-z,defs',
)

device_test = executable(
  'tensorflow_device_test',
  'sharing_test.cc',
  'streams_test.cc',
  link_with: tensorflow_device,
  dependencies: [tensorflow_support, gpu_support],
  override_options: test_options,
)
# TensorFlow numbers its GPUs once for each process.
foreach name, run : {
  'tensorflow_device': {},
  'tensorflow_device_swapped': {'env': {'GANGWAY_TEST_GPUS': '1,0'}},
  'tensorflow_visible_devices': {'args': '[visible_devices]'},
}
  test(name, device_test, suite: ['tensorflow', 'gpu'], depends: modules, timeout: 300, kwargs: run)
endforeach
