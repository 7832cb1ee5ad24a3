public_includes += include_directories('include')
install_subdir('include/gangway', install_dir: get_option('includedir'))

sources += files(
  'src/context.cc',
  'src/devices.cc',
  'src/graph.cc',
  'src/ledger.cc',
  'src/planner.cc',
  'src/probe.cc',
  'src/registry.cc',
  'src/report.cc',
  'src/router.cc',
)
