"""How each family sees: transformers' image processors and towers."""
