//! The evaluator on real guests and engines, with files for its world.

mod claims;
mod enforcing;
mod failures;
mod fixture;
mod lookups;
mod matching;
mod mutation;
mod rendering;
mod tenants;
