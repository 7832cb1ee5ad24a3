simulator_test_sources = files('checker_test.cc', 'driver_test.cc')
