if not have_cuda
  subdir_done()
endif

gpu_bench = executable(
  'gpu_bench',
  'gpu_bench.cc',
  dependencies: [gangway, google_benchmark, cuda_headers, dl],
)

if not catch2.found()
  subdir_done()
endif
test('gpu_bench', gpu_bench, args: '--benchmark_min_time=1x', suite: 'gpu', depends: modules, timeout: 300)

# The bundle is made of the libraries of ./dev's toolchain.
if have_reference and have_torch and have_python and cxx.cmd_array()[-1].contains('conda')
  alias_target('gpu_bundle', gpu_bench, gpu_test, gpu_test_modules, installed)
  test(
    'gpu_bundle',
    find_program('python3'),
    args: [files('../../tests/gpu_runtime/bundle_test.py'), meson.project_build_root()],
    suite: 'gpu',
    depends: [gpu_bench, gpu_test, gpu_test_modules, installed],
    timeout: 300,
  )
endif
