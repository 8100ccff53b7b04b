"""Great Expectations suites and their execution."""
