"""The device's half of a step: slot tables, the model runner, graphs and sampling."""
