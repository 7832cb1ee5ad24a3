public_includes += include_directories('include')
install_subdir('include/gangway', install_dir: get_option('includedir'))

sources += files(
  'src/abi.cc',
  'src/devices.cc',
  'src/exposed_buffers.cc',
  'src/job.cc',
  'src/legacy_conversions.cc',
  'src/legacy_tensor.cc',
  'src/legacy_value.cc',
  'src/lender.cc',
  'src/plugin.cc',
)
