registry_test = executable(
  'registry_test',
  'planning_test.cc',
  'registration_test.cc',
  'report_test.cc',
  dependencies: [support, gangway_internals],
  override_options: test_options,
)
test('registry', registry_test, suite: 'registry', timeout: 300)
