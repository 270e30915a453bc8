"""One module for each way to split a source."""
