subdir('core')
subdir('tensorflow')
if have_tensorflow and have_cuda
  subdir('tensorflow_device')
endif
subdir('torch')
