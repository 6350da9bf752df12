//! A module's bytes: files and uploaded chunks.
