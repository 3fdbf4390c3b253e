"""Other frameworks' weights, read without those frameworks and without running a file's code."""
