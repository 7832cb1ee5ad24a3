simulator_includes = include_directories('include')
simulator_exports = meson.current_source_dir() / 'exports.map'

libsimulator = shared_library(
  'gangway_simulator',
  files(
    'src/allocations.cc',
    'src/api_context.cc',
    'src/api_copy.cc',
    'src/api_graph.cc',
    'src/api_launch.cc',
    'src/api_lookup.cc',
    'src/api_memory.cc',
    'src/api_stream.cc',
    'src/api_virtual_memory.cc',
    'src/call.cc',
    'src/captures.cc',
    'src/controls.cc',
    'src/driver.cc',
    'src/history.cc',
    'src/kernels.cc',
    'src/reports.cc',
    'src/scheduler.cc',
  ),
  include_directories: [simulator_includes, include_directories('../src')],
  cpp_args: '-fno-strict-aliasing',  # Kernels see shared memory as several types.
  dependencies: [cuda_headers, threads],
  link_args: [
    '-Wl,--version-script=' + simulator_exports,
    # Its entry points must reach each other even in a process that has the real driver too.
    '-Wl,-Bsymbolic-functions',
    # Its threads outlive a dlclose.
    '-Wl,-z,nodelete',
  ],
  link_depends: simulator_exports,
  install: true,
  install_dir: module_dir,
)
simulator = declare_dependency(link_with: libsimulator, include_directories: simulator_includes)
modules += libsimulator

if not for_wheel
  subdir('cudart')
endif

install_headers('include/gangway/simulator.h', subdir: 'gangway')
import('pkgconfig').generate(
  libsimulator,
  name: 'gangway-simulator',
  description: 'A stand-in for the CUDA driver that checks its caller',
  # Its folder is not one that the loader searches.
  libraries: '-Wl,-rpath,${libdir}/gangway',
  install_dir: get_option('libdir') / 'pkgconfig',
)
