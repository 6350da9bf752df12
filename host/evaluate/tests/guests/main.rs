//! The evaluator on real guests and engines, with files for its world.

mod court;
mod failures;
mod lookups;
mod matching;
mod mutation;
mod rendering;
mod tenants;
