"""What `sampan inspect` and `sampan diagram` show of a model, a config or a file of weights."""
