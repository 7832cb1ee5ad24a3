# FuzzedDataProvider.h comes with clang, and any compiler can read it.
clang = find_program('clang++', required: get_option('tests'))
fuzz_targets = disabler()
if not (clang.found() and have_cuda and have_reference)
  subdir_done()
endif

clang_files = run_command(clang, '-print-resource-dir', check: true).stdout().strip()
fuzz_targets = declare_dependency(
  sources: files('attributes.cc', 'device_names.cc', 'dlpack.cc', 'entry.cc', 'fuzz.cc'),
  compile_args: ['-isystem', clang_files / 'include' / 'fuzzer'],
  include_directories: root_include,
  dependencies: [gangway, simulator],
)

# ./dev fuzz makes such a build. In any other, tests/faults runs the targets on seeded inputs.
if '-fsanitize=fuzzer-no-link' in get_option('cpp_args')
  fuzzer = executable(
    'gangway_fuzz',
    link_args: '-fsanitize=fuzzer',
    dependencies: fuzz_targets,
    export_dynamic: true,
  )
  fuzz_modules = []
  foreach module : modules
    if module.name() in ['gangway_reference', 'gangway_simulator']
      fuzz_modules += module
    endif
  endforeach
  alias_target('fuzz_dlpack', fuzzer, fuzz_modules)
  alias_target('fuzz_device_names', fuzzer, fuzz_modules)
  alias_target('fuzz_attributes', fuzzer, modules)
endif
