# Python's tensorflow package uses these two libraries as well. libtensorflow holds a second copy of
# both, and aborts a process that has imported that package.
tensorflow_option = get_option('tensorflow')
tensorflow_parts = [
  cxx.find_library(
    'tensorflow_cc',
    has_headers: 'tensorflow/c/eager/c_api_experimental.h',
    required: tensorflow_option,
  ),
  cxx.find_library('tensorflow_framework', required: tensorflow_option),
]
protobuf = dependency('protobuf', include_type: 'system', required: tensorflow_option)

have_tensorflow = protobuf.found() and tensorflow_parts[0].found() and tensorflow_parts[1].found()
if not have_tensorflow
  tensorflow = dependency('', required: false)
  subdir_done()
endif
tensorflow = declare_dependency(dependencies: [tensorflow_parts, protobuf, abseil])

modules += shared_module(
  'gangway_tensorflow',
  'attributes.cc',
  'binding.cc',
  'c_api.cc',
  'catalog.cc',
  'context.cc',
  'cuda_driver.cc',
  'dtypes.cc',
  'execute.cc',
  'functions.cc',
  'kernels.cc',
  'options.cc',
  'planning.cc',
  'plugin.cc',
  'tensors.cc',
  cpp_args: compact_code,
  dependencies: [plugin_abi, tensorflow, dl, threads],
  gnu_symbol_visibility: 'inlineshidden',
  link_args: [no_undefined, '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
  link_depends: 'exports.map',
  install: true,
  install_dir: module_dir,
)
