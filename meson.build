project(
  'gangway',
  'c',
  'cpp',
  version: '0.1.0',
  license: 'Apache-2.0',
  meson_version: '>=1.4',
  default_options: [
    'c_std=c99',
    'cpp_std=c++20',
    'warning_level=2',
    'buildtype=release',
    'b_ndebug=if-release',
    'libdir=lib',
    'pkgconfig.relocatable=true',
  ],
)

cxx = meson.get_compiler('cpp')
fs = import('fs')
# Designated initialisers leave fields at their defaults on purpose.
add_project_arguments('-Wno-missing-field-initializers', language: ['c', 'cpp'])
# A small op's time goes in fetching code, and these keep its path short. See docs/performance.md.
compact_code = cxx.get_supported_arguments(
  '-fno-plt',
  '-mtls-dialect=gnu2',
  '-fno-align-loops',
  '-fno-align-jumps',
  '-mstringop-strategy=libcall',
  '-fno-tree-vectorize',  # its loops are over a few dimensions
  '-fno-tree-loop-distribute-patterns',
  '-fno-peel-loops',
  '-fno-unswitch-loops',
)
# Parsing headers is most of a build, and one translation unit lets the hot paths inline across layers.
unity = {'unity': get_option('separate_files') ? 'off' : 'on', 'unity_size': 200}
precompiled = {}
foreach name : ['library', 'torch']
  header = meson.current_source_dir() / 'tools' / 'precompiled' / name + '.h'
  precompiled += {name: get_option('separate_files') ? [header] : []}
endforeach
# GCC sees uninitialised reads and null pointers in abseil's unions, where there are none.
add_project_arguments(cxx.get_supported_arguments('-Wno-maybe-uninitialized', '-Wno-stringop-overflow'), language: 'cpp')

# ---- Dependencies --------------------------------------------------------------------------------

threads = dependency('threads')
dl = dependency('dl')

abseil_parts = ['status', 'statusor', 'strings', 'str_format', 'inlined_vector', 'hash']
abseil = []
# The system's abseil, or that of a project that has Gangway as a subproject.
if (
  dependency('absl_status', allow_fallback: true, required: false).found()
  and 'abseil-cpp' not in get_option('force_fallback_for')
)
  foreach part : abseil_parts
    abseil += dependency('absl_' + part, include_type: 'system')
  endforeach
else
  cmake = import('cmake')
  abseil_options = cmake.subproject_options()
  abseil_options.add_cmake_defines({'CMAKE_CXX_STANDARD': 20, 'CMAKE_POSITION_INDEPENDENT_CODE': true})
  abseil_options.set_install(false)
  abseil_options.set_override_option('unity', 'off')
  abseil_options.set_override_option('werror', 'false')
  abseil_project = cmake.subproject('abseil-cpp', options: abseil_options)
  foreach part : abseil_parts
    # Not as system headers, which those of an installed abseil could come before.
    abseil += abseil_project.dependency(part)
  endforeach
endif

dlpack = dependency('dlpack', modules: 'dlpack::dlpack', include_type: 'system', required: false)
if dlpack.type_name() == 'internal'
  dlpack = dlpack.as_system('non-system')
elif not cxx.has_header_symbol('dlpack/dlpack.h', 'DLPackExchangeAPI', dependencies: dlpack)
  # Its package does not report its true version, and the header may be there without a package.
  dlpack = subproject('dlpack').get_variable('dlpack_dep')
endif

if dlpack.type_name() == 'internal'
  dlpack_header = subproject('dlpack').get_variable('dlpack_header')
else
  dlpack_header = run_command(
    'sh', '-c', '"$@" -M -xc -include dlpack/dlpack.h /dev/null | grep -o "[^ ]*/dlpack/dlpack.h"',
    'sh', cxx.cmd_array(), get_option('cpp_args'),
    '-isystem', dlpack.found() ? dlpack.get_variable(cmake: 'PACKAGE_INCLUDE_DIRS', default_value: '.') : '.',
    check: true,
  ).stdout().strip()
endif

llvm_support = dependency(
  'llvm',
  modules: 'support',
  static: true,
  method: 'config-tool',
  include_type: 'system',
)

# Meson's dependency('cuda') would link the CUDA runtime. Only cuda.h and nvcc are needed.
nvcc = find_program('nvcc', required: get_option('cuda'))
have_cuda = nvcc.found()
if have_cuda
  toolkit = fs.parent(fs.parent(nvcc.full_path()))
  cuda_include = toolkit / 'targets' / host_machine.cpu_family() + '-linux' / 'include'
  if not fs.is_dir(cuda_include)
    cuda_include = toolkit / 'include'
  endif
  cuda_headers = declare_dependency(compile_args: ['-isystem', cuda_include])

  # Arguments of custom_target. `fatbin` compiles x.cu to machine code for Ampere and Hopper, and to
  # PTX for every other GPU from Turing on. `embed_fatbin` makes that x.fatbin.h, which defines
  # kFatbin. `ptx` and `embed_ptx` do the same for kPtx, which any driver from CUDA 12.0 can compile.
  compile_cuda = [
    nvcc, '-std=c++20', '-O3', '-ccbin', cxx.cmd_array()[-1],
    '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@',
  ]
  fatbin = {
    'output': '@BASENAME@.fatbin',
    'depfile': '@BASENAME@.fatbin.d',
    'command': compile_cuda + [
      '-fatbin',
      '-gencode=arch=compute_75,code=compute_75',
      '-gencode=arch=compute_80,code=sm_80',
      '-gencode=arch=compute_90,code=sm_90',
    ],
  }
  embed_fatbin = {
    'output': '@PLAINNAME@.h',
    'capture': true,
    'command': [
      find_program('bin2c', dirs: toolkit / 'bin'),
      '--const', '--static', '--type', 'longlong', '--name', 'kFatbin', '@INPUT@',
    ],
  }
  ptx = {
    'output': '@BASENAME@.ptx',
    'depfile': '@BASENAME@.ptx.d',
    'command': compile_cuda + ['-ptx', '-arch=compute_75'],
  }
  # nvcc claims the newest version of the language, whatever it uses. tests/cuda/toolchain_test.py has
  # CUDA 12.0's assembler check this claim.
  embed_ptx = {
    'output': '@PLAINNAME@.h',
    'capture': true,
    'command': [
      'sed',
      '-e', 's/^[.]version .*/.version 8.0/',
      '-e', '1i static const char kPtx[] = R"ptx(',
      '-e', '$a )ptx";',
      '@INPUT@',
    ],
  }
endif

# ---- The library ---------------------------------------------------------------------------------

# A wheel has the library inside its extension module and inside the command, which lie side by side.
for_wheel = get_option('wheel')
python = import('python').find_installation(for_wheel ? '' : 'python3', pure: false, required: get_option('python'))
library_dir = for_wheel ? python.get_install_dir(subdir: 'gangway') : get_option('libdir')

# A layer includes a header of another's internal/ by its path from here.
root_include = include_directories('.')

# Each layer adds to these.
sources = []
public_includes = []
private_deps = [llvm_support, dl]
generated_headers = []

subdir('host_runtime')
subdir('registry')
subdir('gpu_runtime')
subdir('bridge')

exports = meson.current_source_dir() / 'exports.map'
libgangway = build_target(
  'gangway',
  sources,
  target_type: for_wheel ? 'static_library' : 'shared_library',
  include_directories: [public_includes, root_include],
  cpp_args: ['-fvisibility-inlines-hidden', '-fno-semantic-interposition', compact_code],
  dependencies: [abseil, dlpack, threads, private_deps],
  # TensorFlow exports another version of LLVM, so none of ours may show.
  link_args: ['-Wl,--exclude-libs,ALL', '-Wl,-Bsymbolic-functions', '-Wl,--version-script=' + exports],
  link_depends: exports,
  cpp_pch: precompiled['library'],
  override_options: unity,
  kwargs: for_wheel ? {} : {'soversion': 0},
  install: true,
)
subdir('bridge/testing')
gangway = declare_dependency(
  link_with: [libgangway_testing, libgangway],
  include_directories: public_includes,
  dependencies: [abseil, dlpack, threads],
)
meson.override_dependency('gangway', gangway)
# For tests of what the library does not export.
gangway_internals = declare_dependency(
  objects: libgangway.extract_all_objects(recursive: false),
  dependencies: private_deps,
)

# ---- Loadable modules ----------------------------------------------------------------------------

# The library finds modules in the folder gangway/ beside itself. Each module adds itself to
# `modules`, and the build tree gets the same folder, of links.
module_dir = library_dir / 'gangway'
modules = []
subdir('bridge/plugins/sdk')
if have_cuda
  subdir('gpu_runtime/simulator')
endif
subdir('bridge/frontends/torch')
subdir('bridge/plugins')
if have_cuda and have_torch
  subdir('gpu_runtime/simulator/aten')
endif

if not for_wheel
  subdir('packaging')
endif

module_links = meson.current_build_dir() / 'gangway'
run_command('rm', '-rf', module_links, check: true)
run_command('mkdir', '-p', module_links, check: true)
foreach module : modules
  run_command('ln', '-s', fs.relative_to(module.full_path(), module_links), module_links, check: true)
endforeach

subdir('tools')

# The targets that `meson install` installs. The folders below add theirs.
installed = [libgangway, libgangway_testing, modules, gangway_command]

# As a subproject, Gangway builds these only if they are enabled by name.
have_python = false
catch2 = dependency('', required: false)
foreach folder : ['python', 'examples', 'tests', 'benchmarks']
  if not meson.is_subproject() or get_option(folder).enabled()
    subdir(folder)
  endif
endforeach

alias_target('installed', installed)

# All that clang-tidy needs built.
if generated_headers.length() > 0
  alias_target('generated', generated_headers)
endif
