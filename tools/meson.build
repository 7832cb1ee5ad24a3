prefix = get_option('prefix')
gangway_command = executable(
  'gangway',
  'gangway/check/abi_checks.cc',
  'gangway/check/bridged.cc',
  'gangway/check/direct.cc',
  'gangway/check/expect.cc',
  'gangway/check/run.cc',
  'gangway/check/runtime_checks.cc',
  'gangway/check/samples.cc',
  'gangway/check/stream_checks.cc',
  'gangway/check/subject.cc',
  'gangway/child.cc',
  'gangway/command.cc',
  'gangway/info.cc',
  'gangway/instance.cc',
  'gangway/loading.cc',
  'gangway/main.cc',
  'gangway/ops.cc',
  'gangway/routes.cc',
  # Only the simulator's header: the library itself is found at run time, if it was built.
  include_directories: ['gangway', '../gpu_runtime/simulator/include'],
  cpp_args: '-DGANGWAY_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [gangway, dl],
  # It spends its time in the library and the plugins, so optimising it would only slow the build.
  override_options: {'optimization': '0', 'unity': 'on', 'unity_size': 100},
  install: true,
  install_rpath: '$ORIGIN' / fs.relative_to(prefix / get_option('libdir'), prefix / get_option('bindir')),
  # A wheel has the library elsewhere, and takes only what is tagged as runtime.
  install_tag: 'bin',
)
