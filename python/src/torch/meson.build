# A module of its own, so that importing gangway does not load PyTorch.
if not have_torch
  subdir_done()
endif

torch_python = cxx.find_library('torch_python', required: get_option('torch'))

python_sources += files(
  '../../gangway/_exported_program.py',
  '../../gangway/_aten.pyi',
  '../../gangway/torch.py',
)
python_modules += python.extension_module(
  '_aten',
  'intercept.cc',
  'module.cc',
  'values.cc',
  cpp_args: ['-DAT_PER_OPERATOR_HEADERS', '-fvisibility-inlines-hidden'],
  dependencies: [gangway, torch, torch_python, python.dependency(include_type: 'system')],
  gnu_symbol_visibility: 'default',
  override_options: {'optimization': '1', 'unity': 'on', 'unity_size': '100'},
  install: true,
  install_rpath: python_rpath,
  subdir: 'gangway',
)
