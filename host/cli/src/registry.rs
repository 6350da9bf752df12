//! Pulls from OCI registries and pushes to them, with the user's credentials.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use anyhow::{Context, anyhow};
use tokio::sync::{Mutex, OnceCell};
use witgate_api::model::{Artifact, Reference};
use witgate_limits::Limits;
use witgate_modules::oci::UserOptions;

use crate::terminal::Progress;

/// The reference in an argument that starts with `oci://`.
pub(crate) fn reference_in(argument: &std::path::Path) -> Option<anyhow::Result<Reference>> {
    let text = argument.to_str().filter(|text| text.starts_with("oci://"))?;
    Some(text.parse().with_context(|| format!("{text:?} is not a reference")))
}

/// For `source.oci` in files. Each artifact is pulled once, however many specs and suites name it.
pub(crate) async fn component(artifact: &Artifact, limits: &Limits) -> Result<Vec<u8>, String> {
    type Pulls = HashMap<Artifact, Arc<OnceCell<Result<Vec<u8>, String>>>>;
    static PULLS: LazyLock<Mutex<Pulls>> = LazyLock::new(Mutex::default);
    let pull = PULLS.lock().await.entry(artifact.clone()).or_default().clone();
    pull.get_or_init(|| witgate_modules::oci::pull_as_user(artifact, limits)).await.clone()
}

/// Gives the reference with its digest, and the component.
pub(crate) async fn pull(
    reference: Reference,
    options: &UserOptions,
    limits: &Limits,
) -> anyhow::Result<(Reference, Vec<u8>)> {
    let _progress = Progress::new("Pulling", None);
    let mut component = Vec::new();
    let pull =
        async { options.client(&reference.repository).await?.pull(&reference, &[], limits, &mut component).await };
    match pull.await {
        Ok(digest) => Ok((Reference { digest: Some(digest), ..reference }, component)),
        Err(error) => Err(anyhow!("cannot pull {reference}: {}", error.in_terminal(reference.repository.host()))),
    }
}

/// Gives the reference with its digest.
pub(crate) async fn push(reference: Reference, options: &UserOptions, component: Vec<u8>) -> anyhow::Result<Reference> {
    let _progress = Progress::new("Pushing", None);
    let push = async { options.client(&reference.repository).await?.push(&reference, component).await };
    match push.await {
        Ok(digest) => Ok(Reference { digest: Some(digest), ..reference }),
        Err(error) => Err(anyhow!("cannot push {reference}: {}", error.in_terminal(reference.repository.host()))),
    }
}
