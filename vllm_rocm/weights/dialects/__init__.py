"""How files spell their weights. One file for each `quant_method`."""
