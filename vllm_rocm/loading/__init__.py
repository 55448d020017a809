"""From a model's name to its config, its needs and the model itself."""
