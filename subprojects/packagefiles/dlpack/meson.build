project('dlpack', version: '1.3', license: 'Apache-2.0')

dlpack_dep = declare_dependency(include_directories: 'include')
# Gangway's installed headers include it.
install_headers('include/dlpack/dlpack.h', subdir: 'dlpack')
