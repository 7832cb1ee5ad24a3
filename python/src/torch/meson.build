# A module of its own, so that importing gangway does not load PyTorch.
if not have_torch
  subdir_done()
endif

torch_python = cxx.find_library('torch_python', dirs: torch_library_dirs, required: get_option('torch'))

python_modules += python.extension_module(
  '_aten',
  'module.cc',
  '../../../bridge/plugins/torch/error.cc',
  include_directories: root_include,
  cpp_args: ['-DAT_PER_OPERATOR_HEADERS', '-fvisibility-inlines-hidden', '-fno-semantic-interposition'],
  dependencies: [torch, plugin_abi, torch_python, python.dependency(include_type: 'system')],
  gnu_symbol_visibility: 'default',
  override_options: unity,
  install: true,
  install_rpath: python_rpath,
  subdir: 'gangway',
)
