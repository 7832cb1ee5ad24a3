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
