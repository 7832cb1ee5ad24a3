# What a plugin is built with: headers alone.
plugin_abi = declare_dependency(include_directories: ['include', '../../include'], dependencies: dlpack)
meson.override_dependency('gangway-plugin', plugin_abi)
install_subdir('include/gangway', install_dir: get_option('includedir'))
install_data(
  'skeleton/plugin.cc',
  install_dir: get_option('datadir') / 'gangway' / 'skeleton',
  install_tag: 'devel',
)

skeleton = shared_module(
  'gangway_mine',
  'skeleton/plugin.cc',
  dependencies: plugin_abi,
  gnu_symbol_visibility: 'inlineshidden',
  build_by_default: not meson.is_subproject(),
)
