//! Matches, mutates, validates and renders.
