# A project with Gangway in subprojects/gangway. The tests copy examples/quick_start.cc beside it.
project('consumer', 'cpp', default_options: {'cpp_std': 'c++20'})

gangway = dependency('gangway', fallback: 'gangway')
executable('quick_start', 'quick_start.cc', dependencies: gangway)
