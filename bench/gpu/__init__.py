"""The tests and the speeds that need a real card, on models with random weights. Run it with `make gpu`."""
