host_runtime_test = executable(
  'host_runtime_test',
  'async_test.cc',
  'buffer_test.cc',
  'dtype_test.cc',
  'kernels_test.cc',
  'layout_test.cc',
  'ordering_test.cc',
  'parallel_test.cc',
  'views_test.cc',
  dependencies: [support, gangway_internals],
  override_options: test_options,
)
test('host_runtime', host_runtime_test, suite: 'host_runtime', timeout: 300)
