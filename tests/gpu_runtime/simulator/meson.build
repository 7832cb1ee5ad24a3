simulator_test = executable(
  'simulator_test',
  'capture_test.cc',
  'checker_test.cc',
  'driver_test.cc',
  'manual_test.cc',
  dependencies: [catch2, simulator, cuda_headers, threads],
  override_options: test_options,
)
test('simulator', simulator_test, suite: 'gpu', timeout: 300)
