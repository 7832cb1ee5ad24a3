modules += shared_module(
  'gangway_aten_cuda',
  'deferred_op.cc',
  'kernels.cc',
  meson.project_source_root() / 'bridge/frontends/torch/rnn_cells.cc',
  name_prefix: '',  # It is no plugin.
  include_directories: root_include,
  cpp_args: '-DAT_PER_OPERATOR_HEADERS',
  dependencies: [simulator, cuda_headers, torch],
  override_options: unity + {'optimization': '0'},
  install: true,
  install_dir: module_dir,
  install_rpath: '$ORIGIN',
)
