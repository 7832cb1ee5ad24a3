if not have_python or not (have_tensorflow and have_torch)
  subdir_done()
endif

python_environment = environment()
python_environment.prepend('PYTHONPATH', python_path)
python_environment.set('TF_CPP_MIN_LOG_LEVEL', '3')

# Importing the frameworks takes longer than most files do, so several share a process.
python_tests = {
}
foreach name, sources : python_tests
  test(
    name,
    python,
    args: ['-m', 'pytest', '-q', sources],
    env: python_environment,
    suite: 'python',
    depends: [modules, python_modules],
    timeout: 600,
  )
endforeach
