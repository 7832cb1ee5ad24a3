# A static library, since it is built for one version of PyTorch, like the program that links it.
install_subdir('include/gangway', install_dir: get_option('includedir'))
libtorch_dispatch = static_library(
  'gangway_torch_dispatch',
  'gpu_call.cc',
  'interception.cc',
  'keys.cc',
  'torch_dispatch.cc',
  'values.cc',
  torch_guards,
  include_directories: ['include', root_include],
  cpp_args: [compact_code, '-DAT_PER_OPERATOR_HEADERS', '-fvisibility-inlines-hidden', '-fno-semantic-interposition'],
  dependencies: [plugin_abi, torch],
  override_options: unity,
  install: true,
)
torch_dispatch = declare_dependency(
  link_with: libtorch_dispatch,
  include_directories: 'include',
  dependencies: [gangway, torch],
)
