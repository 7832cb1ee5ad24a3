have_python = python.found()
if have_python
  # nanobind ships its library as source, for each project to compile.
  nanobind_search = run_command(
    python,
    '-c', 'import nanobind; print(nanobind.__path__[0])',
    check: get_option('python').enabled(),
  )
  have_python = nanobind_search.returncode() == 0
endif
if not have_python
  subdir_done()
endif

stable_abi = for_wheel and python.language_version().version_compare('>=3.12')
nanobind_root = nanobind_search.stdout().strip()
nanobind_headers = declare_dependency(
  compile_args: ['-isystem', nanobind_root / 'include', stable_abi ? '-DPy_LIMITED_API=0x030c0000' : []],
  dependencies: python.dependency(include_type: 'system'),
)
nanobind = declare_dependency(
  link_with: static_library(
    'nanobind',
    configure_file(
      output: 'nanobind.cc',
      command: ['echo', '#include <nb_combined.cpp>'],
      capture: true,
    ),
    cpp_args: [
      ['-isystem', nanobind_root / 'src'],
      ['-isystem', nanobind_root / 'ext/robin_map/include'],
      '-fno-strict-aliasing',
    ],
    dependencies: nanobind_headers,
    gnu_symbol_visibility: 'hidden',
    override_options: {'optimization': '2'},
  ),
  dependencies: nanobind_headers,
)

# How an installed module finds the library, wherever the prefix has moved.
python_rpath = '$ORIGIN' / fs.relative_to(
  get_option('prefix') / get_option('libdir'),
  get_option('prefix') / python.get_install_dir(subdir: 'gangway'),
)

exports = meson.current_source_dir() / 'exports.map'
python_modules = [
  python.extension_module(
    '_native',
    'src/dlpack.cc',
    'src/gpu.cc',
    'src/interpreter.cc',
    'src/kernels.cc',
    'src/module.cc',
    'src/ops.cc',
    'src/recode.cc',
    'src/tensor.cc',
    'src/values.cc',
    include_directories: root_include,
    dependencies: [gangway, nanobind],
    gnu_symbol_visibility: 'default',
    cpp_args: ['-fvisibility-inlines-hidden', '-fno-semantic-interposition', '-Wno-attributes'],
    link_args: '-Wl,--version-script=' + exports,
    link_depends: exports,
    limited_api: stable_abi ? '3.12' : '',
    override_options: unity,
    cpp_pch: precompiled['library'],
    build_rpath: '$ORIGIN/../..',  # from the link below
    install: true,
    install_rpath: for_wheel ? '' : python_rpath,
    subdir: 'gangway',
  ),
]
subdir('src/torch')
alias_target('python_modules', python_modules, modules)
installed += python_modules

package_dir = python.get_install_dir(subdir: 'gangway')
install_subdir(
  'gangway',
  exclude_directories: ['__pycache__', '_check_kernels/__pycache__', '_frameworks/__pycache__', '_onnx/__pycache__', '_profile/__pycache__'],
  install_dir: python.get_install_dir(),
  install_tag: 'python-runtime',
)

config = {'VERSION': meson.project_version(), 'TORCH': have_torch ? torch_version : ''}
installed_config = configure_file(
  input: '_config.py.in',
  output: '_installed_config.py',
  configuration: config + {
    'COMMAND': for_wheel ? '_command' : fs.relative_to(
      get_option('prefix') / get_option('bindir') / 'gangway',
      get_option('prefix') / package_dir,
    ),
  },
)
install_data(
  installed_config,
  rename: '_config.py',
  install_dir: package_dir,
  install_tag: 'python-runtime',
)
built_config = configure_file(
  input: '_config.py.in',
  output: '_config.py',
  configuration: config + {'COMMAND': '../../tools/gangway'},
)

# What gangway/_torch_build.py compiles for another PyTorch, laid out as it is here, and the headers
# that `gangway cflags` names.
foreach folder : [
  'bridge/frontends/torch',
  'bridge/plugins/sdk/include',
  'bridge/plugins/torch',
  'python/src/torch',
]
  install_subdir(
    '..' / folder,
    exclude_files: 'meson.build',
    install_dir: package_dir / '_torch_sources' / fs.parent(folder),
    install_tag: 'python-runtime',
  )
endforeach
install_data(
  'src/torch_objects.h',
  install_dir: package_dir / '_torch_sources/python/src',
  install_tag: 'python-runtime',
)
foreach header : ['c_api.h', 'c_types.h', 'intercept_abi.h', 'kernel_abi.h', 'plugin_abi.h']
  install_data(
    '../bridge/include/gangway' / header,
    install_dir: package_dir / '_torch_sources/bridge/include/gangway',
    install_tag: 'python-runtime',
  )
endforeach
install_data(dlpack_header, install_dir: package_dir / '_torch_sources/dlpack', install_tag: 'python-runtime')

# The build tree gets the package as a folder of links, so `python_path` is enough to import it.
python_path = meson.current_build_dir()
package_links = python_path / 'gangway'
source_links = package_links / '_torch_sources'
run_command('rm', '-rf', package_links, check: true)
run_command('mkdir', '-p', source_links / 'dlpack', check: true)
package_files = run_command('sh', '-c', 'ls -d "$PWD"/gangway/* | grep -v __pycache__', check: true)
foreach part : package_files.stdout().strip().split('\n') + python_modules + [built_config]
  run_command('ln', '-s', fs.relative_to(part, package_links), package_links, check: true)
endforeach
run_command('ln', '-sr', '../bridge', '../python', source_links, check: true)
run_command('ln', '-s', dlpack_header, source_links / 'dlpack', check: true)
