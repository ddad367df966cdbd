"""Import and export: models in the layouts of other libraries."""
