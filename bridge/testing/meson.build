# The checks of conversions, devices and plugins. It is a static library that comes with the dependency
# `gangway`, so a program has only as much of it as it calls.
install_subdir('include/gangway', install_dir: get_option('includedir'))
public_includes += include_directories('include')
# Only the simulator's header: the library itself is found at run time, if it was built.
testing_includes = [root_include, include_directories('../../gpu_runtime/simulator/include')]

libgangway_testing = static_library(
  'gangway_testing',
  'samples.cc',
  'conversion/check.cc',
  'conversion/properties.cc',
  'conversion/rig.cc',
  'conversion/specimen.cc',
  'device/checks.cc',
  'plugin/abi_checks.cc',
  'plugin/bridged.cc',
  'plugin/child.cc',
  'plugin/direct.cc',
  'plugin/expect.cc',
  'plugin/instance.cc',
  'plugin/runtime_checks.cc',
  'plugin/stream_checks.cc',
  'plugin/subject.cc',
  'plugin/tensors.cc',
  include_directories: [public_includes, testing_includes],
  dependencies: [abseil, dlpack, threads],
  # It spends its time in the library and the plugins, so optimising it would only slow the build.
  # The first five files are one object, which is all that CheckConversion brings into a program.
  override_options: unity + {'optimization': '0', 'unity_size': 5},
  install: true,
)
