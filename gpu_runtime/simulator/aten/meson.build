modules += shared_module(
  'gangway_aten_cuda',
  'deferred_op.cc',
  'kernels.cc',
  'rnn_cells.cc',
  name_prefix: '',  # It is no plugin.
  cpp_args: '-DAT_PER_OPERATOR_HEADERS',
  dependencies: [simulator, cuda_headers, torch],
  override_options: unity + {'optimization': '0'},
  install: true,
  install_dir: module_dir,
  install_rpath: '$ORIGIN',
)
