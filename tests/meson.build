catch2 = dependency(
  'catch2-with-main',
  include_type: 'system',
  required: get_option('tests'),
  default_options: {'tests': false, 'unity': 'off', 'werror': false},
)
if not catch2.found()
  subdir_done()
endif

# Tests spend their time in the library, so optimising them would only slow the build.
test_options = {'optimization': '0'}
support_deps = [gangway, catch2]
support = declare_dependency(
  link_with: static_library(
    'support',
    'support/checks.cc',
    'support/runtimes.cc',
    include_directories: root_include,
    dependencies: support_deps,
    override_options: test_options,
  ),
  include_directories: root_include,
  dependencies: support_deps,
)

subdir('host_runtime')
subdir('registry')
subdir('gpu_runtime')
subdir('bridge')
subdir('tools')
subdir('examples')
subdir('python')
subdir('fuzz')
subdir('faults')
subdir('soak')
subdir('install')
