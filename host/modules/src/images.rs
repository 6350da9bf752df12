//! Answers guests' lookups of images from the images' registries.
//!
//! - Only a registry that the administrator, or the user of the command line, has allowed is asked.
//! - A pull secret is read as the guest's own ServiceAccount, and the guest never sees it.
//! - A tag is resolved once for a lookup. Everything else is then asked, checked and cached by that digest.
//! - Whatever keeps a registry from answering is an error, and never an answer without signatures.

mod allowed;
mod answers;
mod cache;
mod pull_secrets;

use std::{sync::Arc, time::Duration};

use allowed::{AllowedImages, Registries};
use answers::Asking;
use cache::{Asker, Cache};
use futures::FutureExt;
use witgate_api::model::{Principal, Repository};
use witgate_evaluate::{Found, Freshness, Lookup, WorldError};
use witgate_limits::Limits;
use witgate_lookups::ClusterWorld;
use witgate_semantics::{Packed, image::ImageLookup};

use crate::oci::{Client, Credentials, OciError, Registry, TrustedRoots};

/// The registries, as guests see them. Clones share one cache.
#[derive(Clone)]
pub struct Images(Arc<Shared>);

struct Shared {
    registries: Registries,
    roots: TrustedRoots,
    cache: Arc<Cache>,
    /// How long a lookup waits. It ends before the request does, so that the failure names the image.
    patience: Duration,
}

impl Images {
    /// For the controller. `world` reads the pull secrets.
    pub fn in_cluster(allowed: Vec<Registry>, world: ClusterWorld, roots: TrustedRoots, limits: &Limits) -> Self {
        Self::new(Registries::OfCluster { allowed, world }, roots, limits)
    }

    /// For the command line, with the user's Docker credentials. Guests may look up the images of the Pods and
    /// workloads among `objects`, and anything below one of `prefixes`.
    pub fn of_user(prefixes: Vec<Repository>, objects: Vec<Packed>, roots: TrustedRoots, limits: &Limits) -> Self {
        Self::new(Registries::OfUser(AllowedImages::new(prefixes, objects)), roots, limits)
    }

    fn new(registries: Registries, roots: TrustedRoots, limits: &Limits) -> Self {
        let patience = limits.request_time * 3 / 4;
        Self(Arc::new(Shared { registries, roots, cache: Arc::new(Cache::new(limits, patience)), patience }))
    }

    /// `lookup` must be that of an image.
    pub async fn look_up(
        &self,
        principal: &Principal,
        lookup: &Lookup,
        freshness: Freshness,
    ) -> Result<Found, WorldError> {
        let image = lookup.image.clone().ok_or_else(|| WorldError::Refused("it names no image".to_owned()))?;
        let asker = Asker {
            owner: principal.owner.clone(),
            namespace: lookup.namespace.clone().unwrap_or_default(),
            is_confirming: freshness != Freshness::Watched,
        };
        let mut answering = self.clone().answer(principal.clone(), asker.clone(), image).boxed();
        let mut found = match (&mut answering).now_or_never() {
            Some(cached) => cached?,
            None => {
                // It goes on when the request gives up, so that the next try finds all its steps in the cache.
                if let Some(permit) = self.0.cache.permit_to_go_on(&asker) {
                    let task = tokio::spawn(answering.inspect(move |_| drop(permit)));
                    let lost = |error: tokio::task::JoinError| Err(WorldError::Unavailable(error.to_string()));
                    answering = task.map(move |joined| joined.unwrap_or_else(lost)).boxed();
                }
                let patience = self.0.patience;
                let late = |_| WorldError::Unavailable(format!("the registry does not answer within {patience:?}"));
                tokio::time::timeout(patience, answering).await.map_err(late)??
            }
        };
        // As with a watch, a policy that is about to deny has the answer confirmed. The image may just have been signed.
        found.is_from_watch = !asker.is_confirming;
        Ok(found)
    }

    async fn answer(self, principal: Principal, asker: Asker, image: Box<ImageLookup>) -> Result<Found, WorldError> {
        let Shared { registries, roots, cache, .. } = &*self.0;
        let asking = Asking { cache, roots, asker: &asker, image: &image };
        let answer = match registries {
            Registries::OfCluster { allowed, world } => in_cluster(asking, allowed, world, &principal).await,
            Registries::OfUser(allowed) => for_user(asking, allowed).await,
        };
        answer.map_err(|error| {
            let text = registries.explain(&error, &image.reference.repository);
            if matches!(error, OciError::Unavailable(_)) {
                WorldError::Unavailable(text)
            } else {
                WorldError::Refused(text)
            }
        })
    }
}

async fn for_user(asking: Asking<'_>, allowed: &AllowedImages) -> Result<Found, OciError> {
    let reference = &asking.image.reference;
    allowed.check(reference)?;
    let client = asking.users_client().await?;
    let digest = asking.digest(&client).await?;
    allowed.add_digest(reference, &digest);
    asking.answer(&client, &digest).await
}

/// Tries each pull secret that has credentials for the image, as the kubelet does, and then none.
async fn in_cluster(
    asking: Asking<'_>,
    allowed: &[Registry],
    world: &ClusterWorld,
    principal: &Principal,
) -> Result<Found, OciError> {
    let registry = Registry::closest(allowed, &asking.image.reference.repository)?;
    let (mut tried, mut refusal, mut freshness) = (Vec::new(), None, Freshness::Watched);
    loop {
        let secrets = pull_secrets::read(world, principal, &asking.asker.namespace, asking.image, freshness).await;
        // Other namespaces share what is cached for no credentials, so this reason names nothing of one namespace.
        let anonymous = Credentials::None("no pull secret has credentials for it".to_owned());
        for credentials in secrets.credentials.into_iter().chain([anonymous]) {
            if tried.contains(&credentials) {
                continue;
            }
            let client = Arc::new(Client { registry: registry.clone(), credentials: credentials.clone() });
            match asking.digest(&client).await {
                Ok(digest) => return asking.answer(&client, &digest).await,
                // Some registries answer 404 to those who may not see a repository.
                Err(error @ (OciError::Denied(_) | OciError::NotFound(_))) => refusal = refusal.or(Some(error)),
                Err(error) => return Err(error),
            }
            tried.push(credentials);
        }
        // The Secret may have been written a moment ago.
        if secrets.is_from_watch && freshness == Freshness::Watched {
            freshness = Freshness::now();
            continue;
        }
        let causes = refusal.iter().map(ToString::to_string).chain(secrets.problems);
        return Err(OciError::PullSecret(causes.collect::<Vec<_>>().join("; ")));
    }
}
