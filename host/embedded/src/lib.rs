//! The engines, built from source and embedded in the binary.
