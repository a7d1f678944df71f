"""The questions and pictures that a job calibrates and is checked on."""
