"""The kinds of fault. Each class in a module of this folder that has a `kind` is one."""
