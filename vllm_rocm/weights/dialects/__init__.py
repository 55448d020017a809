"""How files spell their weights.

A file for each maker reads its config. `scaled` and `qweight` join the tensors that they store.
"""
