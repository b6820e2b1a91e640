"""The generated datasets."""
