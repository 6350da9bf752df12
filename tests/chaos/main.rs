//! Seeded runs that disturb a real cluster and check it against a simple model.
//!
//! Their bounds are in seconds, so they have a binary of their own and do not share the machine with other tests.

mod admission;
mod templates;
