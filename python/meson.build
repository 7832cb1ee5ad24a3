python = import('python').find_installation(
  'python3',
  modules: 'nanobind',
  pure: false,
  required: get_option('python'),
)
have_python = python.found()
if not have_python
  subdir_done()
endif

# nanobind ships its library as source, for each project to compile.
nanobind_root = run_command(
  python,
  '-c', 'import nanobind; print(nanobind.__path__[0])',
  check: true,
).stdout().strip()
nanobind_headers = declare_dependency(
  compile_args: ['-isystem', nanobind_root / 'include'],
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

# The package's files and extension modules.
python_sources = files(
  'gangway/__init__.py',
  'gangway/__main__.py',
  'gangway/_arguments.py',
  'gangway/_graph.py',
  'gangway/_hooks.py',
  'gangway/_narrow.py',
  'gangway/_native.pyi',
  'gangway/_numpy.py',
  'gangway/_runtime.py',
  'gangway/_saved_model.py',
  'gangway/_tensor.py',
  'gangway/_torch_link.py',
  'gangway/py.typed',
  'gangway/tensorflow.py',
)
python_modules = [
  python.extension_module(
    '_native',
    'src/dlpack.cc',
    'src/gpu.cc',
    'src/interpreter.cc',
    'src/module.cc',
    'src/ops.cc',
    'src/recode.cc',
    'src/tensor.cc',
    'src/values.cc',
    include_directories: root_include,
    dependencies: [gangway, nanobind],
    # Hiding the library's types would keep them from matching their type information there.
    gnu_symbol_visibility: 'default',
    cpp_args: ['-fvisibility-inlines-hidden', '-Wno-attributes'],
    override_options: unity,
    build_rpath: '$ORIGIN/../..',  # from the link below
    install: true,
    install_rpath: python_rpath,
    subdir: 'gangway',
  ),
]

subdir('src/torch')
alias_target('python_modules', python_modules, modules)

installed += python_modules
python.install_sources(python_sources, subdir: 'gangway')
install_subdir(
  'gangway/_frameworks',
  exclude_directories: '__pycache__',
  install_dir: python.get_install_dir(subdir: 'gangway'),
  install_tag: 'python-runtime',
)

# The build tree gets the package as a folder of links, so `python_path` is enough to import it.
python_path = meson.current_build_dir()
package_links = python_path / 'gangway'
run_command('rm', '-rf', package_links, check: true)
run_command('mkdir', '-p', package_links, check: true)
foreach part : python_sources + python_modules + [meson.current_source_dir() / 'gangway/_frameworks']
  run_command('ln', '-s', fs.relative_to(part, package_links), package_links, check: true)
endforeach
