//! Compiles and runs guests under limits.
