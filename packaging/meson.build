# How other builds find an installed Gangway. Both files name their prefix by their own place in it.

prefix = get_option('prefix')
pkgconfig = import('pkgconfig')
# The loader searches /usr by itself.
search_path = prefix == '/usr' ? [] : '-Wl,-rpath,${libdir}'
has_own_abseil = abseil[0].type_name() == 'internal'

pkgconfig.generate(
  name: 'gangway-c',
  description: 'Gangway for C, which needs no abseil',
  # By name, or Meson would make gangway.pc require this.
  libraries: ['-L${clibdir}', '-lgangway', dlpack.as_system('non-system'), search_path],
  extra_cflags: '-I${capidir}',
  variables: {'capidir': '${includedir}', 'clibdir': '${libdir}'},
  uninstalled_variables: {'capidir': '${srcdir}/bridge/include', 'clibdir': '${prefix}'},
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

# Abseil's version is in its symbols, so no other will do.
abseil_version = abseil[0].version()
package_dir = get_option('libdir') / 'cmake' / 'gangway'
package = {
  'VERSION': meson.project_version(),
  'MAJOR_VERSION': meson.project_version().split('.')[0],
  'LIBRARY': fs.name(libgangway.full_path()),
  'TO_INCLUDEDIR': fs.relative_to(prefix / get_option('includedir'), prefix / package_dir),
  'ABSEIL_VERSION': abseil_version,
  'ABSEIL_PREFIX': has_own_abseil ? '' : abseil[0].get_variable(pkgconfig: 'prefix', default_value: ''),
  'DLPACK_INCLUDEDIR': dlpack.type_name() == 'internal' ? '' : fs.parent(fs.parent(dlpack_header)),
  'HAS_CXX': has_own_abseil ? 'FALSE' : 'TRUE',
  'ABSEIL_TARGETS': 'absl::' + ';absl::'.join(abseil_parts),
}
foreach name : ['gangway', 'gangway-c']
  foreach suffix : ['-config.cmake', '-config-version.cmake']
    configure_file(
      input: 'gangway' + suffix + '.in',
      output: name + suffix,
      configuration: package,
      install_dir: fs.parent(package_dir) / name,
      install_tag: 'devel',
    )
  endforeach
endforeach

if has_own_abseil
  message('Abseil comes from a subproject, so only the C API can be used from an installed prefix.')
  subdir_done()
endif

configure_file(
  input: 'abseil_check.h.in',
  output: 'abseil_check.h',
  configuration: {
    'VERSION': abseil_version,
    'NAMESPACE': cxx.get_define(
      'ABSL_OPTION_INLINE_NAMESPACE_NAME',
      prefix: '#include "absl/base/options.h"',
      dependencies: abseil[0],
    ),
  },
  install_dir: get_option('includedir') / 'gangway',
  install_tag: 'devel',
)

abseil_requirements = []
foreach part : abseil_parts
  abseil_requirements += f'absl_@part@ = @abseil_version@'
endforeach

pkgconfig.generate(
  name: 'gangway',
  description: 'A bridge from a new tensor runtime to the ops of a legacy one',
  requires: abseil_requirements,
  libraries: [
    libgangway_testing,
    libgangway,
    dlpack.as_system('non-system'),
    threads,
    search_path,
    # A C program does not name the C++ library, which the linker must still find.
    '-Wl,-rpath-link,' + abseil[0].get_variable(pkgconfig: 'libdir', default_value: '${libdir}'),
  ],
)
