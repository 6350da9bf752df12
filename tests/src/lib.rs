//! The local control plane, end-to-end tests and benchmarks.
