google_benchmark = dependency('benchmark', include_type: 'system', required: get_option('benchmarks'))
if not google_benchmark.found()
  subdir_done()
endif

subdir('gpu')

if have_tensorflow
  gangway_bench = executable(
    'gangway_bench',
    'main.cc',
    'tensorflow_rows.cc',
    dependencies: [gangway, tensorflow],
  )
  alias_target('bench', gangway_bench, modules)
endif
