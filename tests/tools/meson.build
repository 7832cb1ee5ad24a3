frameworks = []
plugins = {'reference': have_reference, 'tensorflow': have_tensorflow, 'torch': have_torch}
foreach plugin, have_plugin : plugins
  if not have_plugin
    continue
  endif
  if plugin != 'reference'
    frameworks += plugin
  endif
  test(
    'conformance_' + plugin,
    gangway_command,
    args: ['check', plugin, '--driver', have_cuda ? 'simulated' : 'none'],
    suite: 'conformance',
    depends: modules,
    timeout: 300,
  )
endforeach
