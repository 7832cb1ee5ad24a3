prefix = get_option('prefix')
gangway_command = executable(
  'gangway',
  'gangway/check.cc',
  'gangway/command.cc',
  'gangway/info.cc',
  'gangway/loading.cc',
  'gangway/main.cc',
  'gangway/ops.cc',
  'gangway/routes.cc',
  include_directories: testing_includes,
  cpp_args: '-DGANGWAY_VERSION="@0@"'.format(meson.project_version()),
  dependencies: [gangway, dl],
  # It spends its time in the library and the plugins, so optimising it would only slow the build.
  override_options: unity + {'optimization': '0'},
  install: true,
  install_rpath: '$ORIGIN' / fs.relative_to(prefix / get_option('libdir'), prefix / get_option('bindir')),
  # A wheel has the library elsewhere, and takes only what is tagged as runtime.
  install_tag: 'bin',
)
