if not have_tensorflow
  subdir_done()
endif

tensorflow_support = declare_dependency(
  link_with: static_library(
    'tensorflow_support',
    'embedder.cc',
    dependencies: [support, tensorflow],
    override_options: test_options,
  ),
  dependencies: [support, tensorflow],
)

tensorflow_tests = files(
  'conversions_test.cc',
  'embedding_test.cc',
  'entry_points_test.cc',
  'ops_test.cc',
  'prepare_test.cc',
  'reuse_test.cc',
)
if have_reference
  tensorflow_tests += files('mutation_test.cc')
endif
exe = executable(
  'tensorflow_test',
  tensorflow_tests,
  dependencies: tensorflow_support,
  override_options: test_options,
)
test('tensorflow', exe, suite: 'tensorflow', depends: modules, timeout: 300)
