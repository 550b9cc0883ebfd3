"""One thin module per command. Heavy imports wait until a command runs, so `--help` is instant."""
