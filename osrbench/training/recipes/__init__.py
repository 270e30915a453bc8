"""The recipes: one module for each task, which declares them by source and budget."""
