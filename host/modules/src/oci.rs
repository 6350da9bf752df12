//! OCI registries: components in the CNCF's Wasm artifact layout, and images. Nothing here knows of a cluster.
//!
//! `oci-client` 0.17 has no way to limit redirects, sends credentials to any token service that a registry names,
//! follows a layer's `urls`, and reads answers of any size. So the few requests that are needed are made here.
//!
//! - Only the registry's own address is dialled, and those that its [`Registry`] lists. A layer's `urls` never are.
//! - Credentials go to the registry and to its token service, and never along a redirect to another address.
//! - Every answer has a size limit, and content is used only after it has matched its digest.
//! - Signatures are checked before the component is downloaded.

mod credentials;
mod error;
mod image;
mod layout;
mod registry;
mod session;
mod signature;

use std::{io::Write, time::Duration};

pub use credentials::Credentials;
pub use error::OciError;
pub use registry::{Registry, UserOptions};
use session::{Purpose, Session};
pub(crate) use signature::Signers;
pub use signature::{Keys, Material, RequiredSignatures, TrustedRoots, Verification, Verified, Wanted};
use witgate_api::model::{Artifact, Reference, Repository};
use witgate_limits::{Limit, Limits};

const PUSH_TIME: Duration = Duration::from_secs(600);

/// A registry, and as whom it is asked.
pub struct Client {
    pub registry: Registry,
    pub credentials: Credentials,
}

impl Client {
    /// Writes the component into `to`, and gives its manifest's digest. A digest wins over a tag.
    pub async fn pull(
        &self,
        reference: &Reference,
        required: &RequiredSignatures,
        limits: &Limits,
        to: &mut impl Write,
    ) -> Result<String, OciError> {
        let pull = async {
            let mut session = Session::new(self, &reference.repository, Purpose::Pull)?;
            let (digest, manifest) = session.manifest(reference.version()).await?;
            let layer = manifest.component(limits)?;
            required.check(&mut session, &digest).await?;
            session.blob(layer, to).await.map(|()| digest)
        };
        let late = |_| OciError::Unavailable(format!("the download {}", limits.breach(Limit::PullTime)));
        tokio::time::timeout(limits.pull_time, pull).await.map_err(late)?
    }

    /// What the repository holds about `digest`. The caller bounds the time.
    pub async fn signatures(
        &self,
        repository: &Repository,
        digest: &str,
        wanted: Wanted,
    ) -> Result<Material, OciError> {
        Material::fetch(&mut Session::new(self, repository, Purpose::Pull)?, digest, wanted).await
    }

    /// Gives the manifest's digest, which is the same whenever one component goes to one repository.
    pub async fn push(&self, reference: &Reference, component: Vec<u8>) -> Result<String, OciError> {
        let mut session = Session::new(self, &reference.repository, Purpose::Push)?;
        let push = session.push(reference.version(), component);
        let late = |_| OciError::Unavailable(format!("the upload did not end within {PUSH_TIME:?}"));
        tokio::time::timeout(PUSH_TIME, push).await.map_err(late)?
    }
}

/// What to pull for a spec, and the signature that it asks for.
pub(crate) fn to_pull(artifact: &Artifact, roots: &TrustedRoots) -> Result<(Reference, RequiredSignatures), OciError> {
    let place = |field: &str| format!("spec.source.{field}");
    let signers = Signers::new(artifact.public_key.as_deref(), &artifact.identities, place)?;
    let reference =
        Reference { repository: artifact.repository.clone(), tag: None, digest: Some(artifact.digest.clone()) };
    Ok((reference, RequiredSignatures { signers: Vec::from_iter(signers), roots: roots.clone() }))
}

/// A spec's component, with the user's credentials in place of its pull secret. The error ends with the fix.
pub async fn pull_as_user(artifact: &Artifact, roots: &TrustedRoots, limits: &Limits) -> Result<Vec<u8>, String> {
    let repository = &artifact.repository;
    let pull = async {
        let (reference, required) = to_pull(artifact, roots)?;
        let mut component = Vec::new();
        let client = UserOptions::default().client(repository).await?;
        client.pull(&reference, &required, limits, &mut component).await.map(|_| component)
    };
    let explain = |error: OciError| format!("cannot pull {repository}: {}", error.in_terminal(repository.host()));
    pull.await.map_err(explain)
}
