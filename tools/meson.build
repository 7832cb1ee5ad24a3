prefix = get_option('prefix')
gangway_command = executable(
  for_wheel ? '_command' : 'gangway',
  'gangway/check.cc',
  'gangway/command.cc',
  'gangway/info.cc',
  'gangway/loading.cc',
  'gangway/main.cc',
  'gangway/ops.cc',
  'gangway/replay.cc',
  'gangway/routes.cc',
  include_directories: testing_includes,
  cpp_args: [
    '-DGANGWAY_VERSION="@0@"'.format(meson.project_version()),
    # In a wheel, the Python package tells of PyTorch's until that has been built.
    '-DGANGWAY_USUAL_PLUGINS=' + (for_wheel ? '"tensorflow"' : '"tensorflow","torch"'),
  ],
  dependencies: [gangway, dl],
  # It spends its time in the library and the plugins, so optimising it would only slow the build.
  override_options: unity + {'optimization': '0'},
  install: true,
  install_dir: for_wheel ? library_dir : get_option('bindir'),
  install_rpath: '$ORIGIN' / fs.relative_to(prefix / get_option('libdir'), prefix / get_option('bindir')),
  install_tag: for_wheel ? 'runtime' : 'bin',
)
