//! Matches, mutates, validates and renders. The CLI, the webhook and the controller all come through here.
//!
//! Start at [`Evaluator`]. It loads policies and templates, and runs them on a [`Review`] or a subject. It sees
//! everything else through [`World`], which is a set of [`Files`] or a cluster.
//!
//! - Guests run on threads of their own, in turns that owners get fairly. No call here blocks the async runtime.
//! - Whatever goes wrong in a policy is a [`Failure`] of that policy alone, and never an allow.
//! - A tenant's guest is confined here: what it judges, patches, looks up and generates.

pub mod baseline;
mod claims;
mod defects;
mod engines;
mod evaluator;
mod existing;
mod finding;
#[cfg(test)]
mod fuzz;
mod glob;
mod guest;
mod index;
mod input;
mod library;
mod lookups;
mod matching;
mod mutate;
mod options;
mod policy;
mod quota;
mod render;
mod required;
mod review;
mod rules;
mod run;
mod schedule;
mod set;
mod subresource;
mod synced;
mod tenant;
mod validate;
mod waiver;
pub mod wildcards;
mod workloads;
mod world;

pub use claims::{CLAIMS_BATCH, ClaimRequest, FileClaims};
pub use defects::{ClusterFacts, Defects, KnownKind, KnownKinds};
pub use evaluator::{Evaluator, Usage};
pub use finding::{Dodged, Failure, Finding, Patched};
pub use glob::Glob;
pub use guest::{Code, LoadError};
pub use input::ChangeLog;
pub use lookups::Answer;
pub use mutate::Mutation;
pub use options::{EvalOptions, Lane};
pub use policy::{LoadedPolicy, described_operations};
pub use quota::{MemoryQuota, Reservation};
pub use render::{LoadedTemplate, RenderError, Rendered};
pub use required::{Requirement, creation_of};
pub use review::Review;
pub use rules::{Expanded, Generated, apply_edit};
pub use set::{Applying, ApplyingPolicy, ApplyingWaiver, Interest, PolicySet, Scaling};
pub use subresource::CONNECTIONS;
pub use synced::{Gap, SyncedData, SyncedKind};
pub use tenant::TenantRules;
pub use waiver::Waiver;
pub use witgate_semantics::{Files, Found, Lookup, request::InvalidReview, weight_of};
pub use world::{Freshness, World, WorldError};
