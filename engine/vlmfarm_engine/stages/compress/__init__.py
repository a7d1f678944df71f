"""The compress stage: the language model to int4, by our solver or by NNCF."""
