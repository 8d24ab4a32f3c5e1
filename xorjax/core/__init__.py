"""What every other package builds on: errors, configs, the record of a run, and output to the terminal."""
