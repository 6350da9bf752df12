//! The credentials for an image: first those of the Pod, then those that the guest names.
//!
//! Each read is a lookup as the guest's ServiceAccount, so the API server authorises it, and a watch may answer it.

use k8s_openapi::api::core::v1::Secret;
use witgate_api::model::Principal;
use witgate_evaluate::{Freshness, Lookup, World};
use witgate_lookups::ClusterWorld;
use witgate_semantics::image::{ImageLookup, PullSecrets};

use crate::oci::Credentials;

/// A message with more would bury the registry's own words.
const MOST_PROBLEMS: usize = 3;

#[derive(Default)]
pub(super) struct FoundSecrets {
    pub(super) credentials: Vec<Credentials>,
    /// Why a Secret gave none. As for the kubelet, that matters only if the registry then refuses.
    pub(super) problems: Vec<String>,
    pub(super) is_from_watch: bool,
}

struct Reader<'a> {
    world: &'a ClusterWorld,
    principal: &'a Principal,
    freshness: Freshness,
    found: FoundSecrets,
}

/// `home` is the namespace of the Pod.
pub(super) async fn read(
    world: &ClusterWorld,
    principal: &Principal,
    home: &str,
    image: &ImageLookup,
    freshness: Freshness,
) -> FoundSecrets {
    let mut reader = Reader { world, principal, freshness, found: FoundSecrets::default() };
    let of_pod = match &image.of_pod.service_account {
        _ if home.is_empty() => Vec::new(),
        Some(account) => {
            let account = reader.get("ServiceAccount", home, account).await;
            account.map(|json| PullSecrets::of_service_account(&json)).unwrap_or_default()
        }
        None => image.of_pod.names.clone(),
    };
    let own_namespace = world.account_of(principal).map_or(home, |(namespace, _)| namespace);
    for (namespace, names) in [(home, &of_pod), (own_namespace, &image.pull_secrets)] {
        for name in names {
            let Some(json) = reader.get("Secret", namespace, name).await else { continue };
            let data = serde_json::from_str::<Secret>(&json).unwrap_or_default().data.unwrap_or_default();
            match Credentials::of_secret(&data, &image.reference.repository) {
                Ok(credentials) => reader.found.credentials.push(credentials),
                Err(problem) => reader.note("Secret", namespace, name, &problem),
            }
        }
    }
    reader.found
}

impl Reader<'_> {
    async fn get(&mut self, kind: &str, namespace: &str, name: &str) -> Option<String> {
        let lookup = Lookup::new("v1", kind, Some(namespace), Some(name));
        let problem = match self.world.lookup(self.principal, &lookup, self.freshness).await {
            Ok(objects) => {
                self.found.is_from_watch |= objects.is_from_watch;
                if let Some(json) = objects.iter().next() {
                    return Some(json.to_owned());
                }
                "does not exist".to_owned()
            }
            Err(cause) => format!("cannot be read: {cause}"),
        };
        self.note(kind, namespace, name, &problem);
        None
    }

    fn note(&mut self, kind: &str, namespace: &str, name: &str, problem: &str) {
        if self.found.problems.len() < MOST_PROBLEMS {
            self.found.problems.push(format!("the {kind} {namespace}/{name} {problem}"));
        }
    }
}
