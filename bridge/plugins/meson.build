subdir('reference')
subdir('tensorflow')
subdir('torch')
