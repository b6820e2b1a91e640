"""The command line: thin entry points. No other package imports Hydra."""
