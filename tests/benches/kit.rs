//! What the sections share: inputs, peers, and one way to measure and report.

mod folder;
pub(crate) mod measure;
pub(crate) mod plot;
mod pods;
mod policies;
mod report;
mod server;
mod verdict;

use std::{env, fmt::Display, str::FromStr, sync::LazyLock};

pub(crate) use folder::Folder;
pub(crate) use measure::Cost;
pub(crate) use pods::{Pods, Shape};
pub(crate) use policies::{Engine, Policies};
pub(crate) use report::Report;
pub(crate) use server::{Endpoint, Link, Server};
pub(crate) use verdict::{Verdict, compare};

/// The value of an environment variable, or its default.
pub(crate) fn setting<T: FromStr<Err: Display>>(name: &str, default: T) -> T {
    env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|error| panic!("{name}: {error}")))
}

/// New for each run unless `SEED` is set, so that nothing can be tuned to the inputs.
pub(crate) fn seed() -> u64 {
    static SEED: LazyLock<u64> = LazyLock::new(|| setting("SEED", rand::random::<u32>().into()));
    *SEED
}
