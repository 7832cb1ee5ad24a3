# Needs have_tensorflow and have_cuda. Only TensorFlow's Python package has the headers for a
# PluggableDevice; they go last, so that they shadow nothing.
tensorflow_package = run_command(
  find_program('python3'),
  '-c', 'import importlib.util as u; print(u.find_spec("tensorflow").submodule_search_locations[0])',
  check: true,
).stdout().strip()

tensorflow_device = shared_module(
  'tensorflow_device',
  'gpu.cc',
  'ops.cc',
  'platform.cc',
  embed_fatbin.process(fatbin.process('../../../gpu_runtime/src/kernels/kernels.cu')),
  include_directories: include_directories('../../../gpu_runtime/src/kernels'),
  cpp_args: '-idirafter' + tensorflow_package / 'include',
  dependencies: [tensorflow, cuda_headers, dl, threads],
  gnu_symbol_visibility: 'inlineshidden',
  link_args: '-Wl,-z,defs',
)
