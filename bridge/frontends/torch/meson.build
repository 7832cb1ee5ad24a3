modules += shared_module(
  'gangway_aten',
  torch_plugin_sources,
  'entry.cc',
  'gpu_call.cc',
  'intercepted_call.cc',
  'interception.cc',
  'keys.cc',
  'shown_values.cc',
  name_prefix: '',  # It is no plugin by itself.
  include_directories: root_include,
  cpp_args: [compact_code, '-DAT_PER_OPERATOR_HEADERS'],  # Or ATen's headers declare every op.
  link_args: no_undefined,
  dependencies: [plugin_abi, torch, threads, dl],
  gnu_symbol_visibility: 'inlineshidden',
  # ATen's headers take far longer to compile than these files do, so parse them once.
  override_options: unity,
  install: true,
  install_dir: module_dir,
  install_rpath: ':'.join(torch_library_dirs),
)
