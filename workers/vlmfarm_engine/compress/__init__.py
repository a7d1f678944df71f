"""The compress stage: the language model to int4, and every other part to int8."""
