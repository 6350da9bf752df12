//! Which images may be looked up, and what to change when a registry cannot be asked.

use std::{collections::HashSet, sync::OnceLock};

use parking_lot::Mutex;
use witgate_api::model::{Reference, Repository};
use witgate_lookups::ClusterWorld;
use witgate_semantics::{Packed, image::PodSpec};

use crate::oci::{OciError, Registry};

pub(super) enum Registries {
    OfCluster { allowed: Vec<Registry>, world: ClusterWorld },
    OfUser(AllowedImages),
}

impl Registries {
    /// With the fix, where there is one.
    pub(super) fn explain(&self, error: &OciError, repository: &Repository) -> String {
        let host = repository.host();
        match (self, error) {
            (Self::OfCluster { .. }, OciError::NotAllowed) => format!(
                "witgate may not ask this registry; the cluster's administrator can add {host} to the chart's \
                 `imageRegistries`"
            ),
            (Self::OfUser(_), OciError::NotAllowed) => format!(
                "no Pod or workload among the files names this image; allow its registry with --registry {host}"
            ),
            (_, OciError::NotFound(_) | OciError::Unavailable(_)) => error.to_string(),
            (Self::OfCluster { .. }, OciError::Denied(_)) => error.to_string(),
            (Self::OfCluster { .. }, _) => error.with_entry_in("`imageRegistries` or `registries`"),
            (Self::OfUser(_), _) => error.in_terminal(host),
        }
    }
}

/// A guest picks the name that it looks up. On a user's machine it must not reach any host with any text by that.
pub(super) struct AllowedImages {
    prefixes: Vec<Repository>,
    objects: Vec<Packed>,
    /// Each tag or digest that `objects` name, and the digests that those tags stood for. Read at the first lookup.
    named: OnceLock<Mutex<HashSet<(Repository, String)>>>,
}

impl AllowedImages {
    pub(super) fn new(prefixes: Vec<Repository>, objects: Vec<Packed>) -> Self {
        Self { prefixes, objects, named: OnceLock::new() }
    }

    pub(super) fn check(&self, reference: &Reference) -> Result<(), OciError> {
        let is_allowed = self.has_prefix_of(reference) || self.named().lock().contains(&name_of(reference));
        if is_allowed { Ok(()) } else { Err(OciError::NotAllowed) }
    }

    /// A policy that pins an image looks it up again by its digest.
    pub(super) fn add_digest(&self, reference: &Reference, digest: &str) {
        if !self.has_prefix_of(reference) {
            self.named().lock().insert((reference.repository.clone(), digest.to_owned()));
        }
    }

    fn has_prefix_of(&self, reference: &Reference) -> bool {
        self.prefixes.iter().any(|prefix| prefix.contains(&reference.repository))
    }

    fn named(&self) -> &Mutex<HashSet<(Repository, String)>> {
        self.named.get_or_init(|| {
            let mut named = HashSet::new();
            for spec in self.objects.iter().map(|object| PodSpec::within(object.json())) {
                named.extend(spec.images().flat_map(Reference::of_image).map(|reference| name_of(&reference)));
            }
            named.into()
        })
    }
}

fn name_of(reference: &Reference) -> (Repository, String) {
    (reference.repository.clone(), reference.version().to_owned())
}
