if not (have_cuda and have_reference)
  subdir_done()
endif

faults_sources = files(
  'faults.cc',
  'programs.cc',
  'refusals_test.cc',
  'sweep.cc',
  'sweeps_test.cc',
  'tables.cc',
)
faults_deps = [gpu_support]
# ./dev fuzz is what runs these under the sanitizers.
if 'address' not in get_option('b_sanitize')
  faults_sources += files('fuzz_test.cc')
  faults_deps += fuzz_targets
endif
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
    dependencies: faults_deps,
    override_options: test_options,
  )
  test('faults', faults_test, suite: 'faults', depends: [gpu_test_modules, any_table], timeout: 300)
endif
