if is_variable('image_pipeline')
  test(
    'examples',
    find_program('python3'),
    args: [files('examples_test.py'), image_pipeline, sparse_tensor],
    suite: 'examples',
    depends: modules,
    timeout: 300,
  )
endif

if is_variable('embed')
  thread_log = shared_module('thread_log', 'thread_log.c', dependencies: dl)
  test(
    'embed',
    find_program('python3'),
    args: ['-m', 'pytest', '-q', files('embed_test.py', 'snippets_test.py')],
    env: {'GANGWAY_TEST_PROGRAM': embed.full_path(), 'GANGWAY_TEST_THREAD_LOG': thread_log.full_path()},
    suite: 'examples',
    depends: [embed, thread_log, modules],
    timeout: 300,
  )
endif

if is_variable('torch_dispatch_example')
  test('torch_dispatch', torch_dispatch_example, suite: 'examples', depends: modules)
  test('torch_device', torch_device_example, suite: 'examples', depends: modules)
endif
