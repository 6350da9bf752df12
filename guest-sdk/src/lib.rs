//! Write witgate policies and templates in Rust.
