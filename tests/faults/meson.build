if not (have_cuda and have_reference)
  subdir_done()
endif

faults_sources = files(
  'faults.cc',
  'fuzz_test.cc',
  'programs.cc',
  'refusals_test.cc',
  'sweep.cc',
  'sweeps_test.cc',
  'tables.cc',
)
faults_args = []
if have_tensorflow and have_torch
  faults_sources += files('frameworks_test.cc')
  faults_args += '-DGANGWAY_TEST_FRAMEWORKS'
endif

# The sweeps' own checks take a lock at every site, which would hide races from ThreadSanitizer.
# The soak is for that.
if 'thread' not in get_option('b_sanitize')
  any_table = shared_module('gangway_any_table', 'any_table_plugin.c', dependencies: plugin_abi)
  faults_test = executable(
    'faults_test',
    faults_sources,
    cpp_args: faults_args,
    dependencies: [gpu_support, fuzz_targets],
    override_options: test_options,
  )
  test('faults', faults_test, suite: 'faults', depends: [gpu_test_modules, any_table], timeout: 300)
endif
