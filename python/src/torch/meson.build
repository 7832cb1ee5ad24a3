# A module of its own, so that importing gangway does not load PyTorch.
if not have_torch
  subdir_done()
endif

torch_python = cxx.find_library('torch_python', dirs: torch_library_dirs, required: get_option('torch'))

python_sources += files(
  '../../gangway/_exported_program.py',
  '../../gangway/_aten.pyi',
  '../../gangway/_built_for.pyi',
  '../../gangway/torch.py',
)
python_sources += configure_file(
  output: '_built_for.py',
  command: ['echo', f'TORCH = "@torch_version@"'],
  capture: true,
)
python_modules += python.extension_module(
  '_aten',
  'module.cc',
  include_directories: root_include,
  cpp_args: ['-DAT_PER_OPERATOR_HEADERS', '-fvisibility-inlines-hidden'],
  dependencies: [torch_dispatch, torch_python, python.dependency(include_type: 'system')],
  gnu_symbol_visibility: 'default',
  override_options: unity,
  install: true,
  install_rpath: python_rpath,
  subdir: 'gangway',
)
