"""The `tomolens` command. Each subcommand parses its arguments, calls one workflow and prints the result."""
