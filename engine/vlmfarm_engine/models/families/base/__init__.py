"""The parts that make up a family, with the defaults that suit a model of transformers."""
