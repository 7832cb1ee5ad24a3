public_includes += include_directories('include')
install_subdir('include/gangway', install_dir: get_option('includedir'))

sources += files(
  'src/abi.cc',
  'src/abi_call.cc',
  'src/builtin_kernels.cc',
  'src/convert.cc',
  'src/core.cc',
  'src/device_names.cc',
  'src/devices.cc',
  'src/dispatch.cc',
  'src/dlpack.cc',
  'src/exposed_buffers.cc',
  'src/fallback.cc',
  'src/invocation.cc',
  'src/job.cc',
  'src/legacy_conversions.cc',
  'src/legacy_tensor.cc',
  'src/legacy_value.cc',
  'src/lender.cc',
  'src/native.cc',
  'src/op_table.cc',
  'src/plugin.cc',
  'src/runtime.cc',
  'src/variable.cc',
  'src/writes.cc',
)
