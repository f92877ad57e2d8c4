"""One module for each subcommand, with a `run(arguments)` function."""
