google_benchmark = dependency('benchmark', include_type: 'system', required: get_option('benchmarks'))
if not google_benchmark.found()
  subdir_done()
endif

subdir('gpu')

if have_tensorflow and have_torch
  gangway_bench = executable(
    'gangway_bench',
    'main.cc',
    'tensorflow_rows.cc',
    cpp_args: '-DAT_PER_OPERATOR_HEADERS',
    dependencies: [gangway, tensorflow, torch],
    override_options: {'unity': 'off'},  # the two frameworks' headers clash
  )
  alias_target('bench', gangway_bench, modules)
endif
