if not (have_cuda and have_reference)
  subdir_done()
endif

soak = executable(
  'gangway_soak',
  'main.cc',
  'worker.cc',
  dependencies: [gangway, simulator],
  override_options: test_options,
)
alias_target('soak', soak, modules)
soak_plugins = have_tensorflow and have_torch ? [] : ['reference']
test('soak', soak, args: ['1', soak_plugins], suite: 'faults', depends: modules, timeout: 300)
