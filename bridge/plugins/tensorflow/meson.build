# The plugin needs nothing of TensorFlow's to build.
if get_option('tensorflow').allowed()
  modules += shared_module(
    'gangway_tensorflow',
    'attributes.cc',
    'binding.cc',
    'c_api.cc',
    'catalog.cc',
    'context.cc',
    'cuda_driver.cc',
    'definitions.cc',
    'describe.cc',
    'dtypes.cc',
    'execute.cc',
    'functions.cc',
    'kernels.cc',
    'library.cc',
    'options.cc',
    'planning.cc',
    'plugin.cc',
    'tensors.cc',
    cpp_args: compact_code,
    cpp_pch: precompiled['library'],
    dependencies: [plugin_abi, abseil, dl, threads],
    gnu_symbol_visibility: 'inlineshidden',
    link_args: [no_undefined, '-Wl,--version-script=' + plugin_exports],
    link_depends: plugin_exports,
    install: true,
    install_dir: module_dir,
  )
endif

# The tests and benchmarks call TensorFlow themselves.
tensorflow_option = get_option('tests').enabled() ? get_option('tensorflow') : false
tensorflow_parts = [
  cxx.find_library(
    'tensorflow_cc',
    has_headers: 'tensorflow/c/eager/c_api_experimental.h',
    required: tensorflow_option,
  ),
  cxx.find_library('tensorflow_framework', required: tensorflow_option),
]
have_tensorflow = get_option('tensorflow').allowed() and tensorflow_parts[0].found() and tensorflow_parts[1].found()
tensorflow = declare_dependency(dependencies: [tensorflow_parts, abseil])
