"""The command line: arguments and printing. Commands import NumPy late, so that --help is fast."""
