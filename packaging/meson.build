# How other builds find an installed Gangway. Both files name their prefix by their own place in it.

if abseil[0].type_name() == 'internal'
  message('Abseil comes from a subproject, so there will be no gangway.pc and no CMake package.')
  subdir_done()
endif

prefix = get_option('prefix')
# Abseil's version is in its symbols, so no other will do.
abseil_version = abseil[0].version()
abseil_requirements = []
foreach part : abseil_parts
  abseil_requirements += f'absl_@part@ = @abseil_version@'
endforeach

pkgconfig = import('pkgconfig')
pkgconfig.generate(
  name: 'gangway',
  description: 'A bridge from a new tensor runtime to the ops of a legacy one',
  requires: abseil_requirements,
  libraries: [
    libgangway_testing,
    libgangway,
    dlpack.as_system('non-system'),
    threads,
    prefix == '/usr' ? [] : '-Wl,-rpath,${libdir}',  # the loader searches /usr by itself
    # A C program does not name the C++ library, which the linker must still find.
    '-Wl,-rpath-link,' + abseil[0].get_variable(pkgconfig: 'libdir', default_value: '${libdir}'),
  ],
)

pkgconfig.generate(
  name: 'gangway-plugin',
  description: 'The headers that a plugin for Gangway is built with',
  libraries: dlpack.as_system('non-system'),
  extra_cflags: ['-I${abidir}', '-I${sdkdir}'],
  variables: {
    'abidir': '${includedir}',
    'sdkdir': '${includedir}',
    'skeleton': '${prefix}' / get_option('datadir') / 'gangway/skeleton/plugin.cc',
  },
  uninstalled_variables: {
    'abidir': '${srcdir}/bridge/include',
    'sdkdir': '${srcdir}/bridge/plugins/sdk/include',
    'skeleton': '${srcdir}/bridge/plugins/sdk/skeleton/plugin.cc',
  },
)

if have_torch
  pkgconfig.generate(
    name: 'gangway-torch-dispatch',
    description: 'Sends the ops of a program that links PyTorch @0@ through Gangway'.format(torch_version),
    requires: 'gangway',
    libraries: libtorch_dispatch,
  )
endif

package_dir = get_option('libdir') / 'cmake' / 'gangway'
package = {
  'VERSION': meson.project_version(),
  'MAJOR_VERSION': meson.project_version().split('.')[0],
  'LIBRARY': fs.name(libgangway.full_path()),
  'TO_INCLUDEDIR': fs.relative_to(prefix / get_option('includedir'), prefix / package_dir),
  'ABSEIL_VERSION': abseil_version,
  'ABSEIL_PREFIX': abseil[0].get_variable(pkgconfig: 'prefix', default_value: ''),
  'ABSEIL_TARGETS': 'absl::' + ';absl::'.join(abseil_parts),
}
foreach file : ['gangway-config.cmake', 'gangway-config-version.cmake']
  configure_file(
    input: file + '.in',
    output: file,
    configuration: package,
    install_dir: package_dir,
    install_tag: 'devel',
  )
endforeach
