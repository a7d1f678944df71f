"""Every patch of another library, and every use of a private or undocumented name.

Each function gives its reason, and has a test in `tests/engine/compat/` that fails when the library changes.
"""
