//! The Jinja engine.
