//! YAML as kubectl reads it, for the host and the engines alike.
