"""Speed, memory, level and power, measured beside the peers. Run `python -m bench`."""
