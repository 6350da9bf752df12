//! The cluster as guests see it: with the formats' external data, or with a hook on each lookup.

use std::sync::Arc;

use futures::future::BoxFuture;
use serde_json::Value;
use witgate_api::model::Principal;
use witgate_evaluate::{ClaimRequest, Found, Freshness, Lookup, Review, World, WorldError};
use witgate_lookups::ClusterWorld;
use witgate_modules::Images;

use crate::{claims::Claims, format::FormatController, schemas::CustomSchemas};

/// The cluster, with its claims, its schemas, its registries and the formats' external data.
pub(crate) struct PolicyWorld {
    pub(crate) cluster: ClusterWorld,
    pub(crate) images: Images,
    pub(crate) claims: Arc<Claims>,
    pub(crate) schemas: CustomSchemas,
    pub(crate) formats: Vec<Arc<dyn FormatController>>,
}

type Answer<'a, T> = BoxFuture<'a, Result<T, WorldError>>;

impl World for PolicyWorld {
    fn namespace<'a>(&'a self, name: &'a str) -> Answer<'a, Option<Arc<Value>>> {
        self.cluster.namespace(name)
    }

    fn reread_namespace<'a>(&'a self, name: &'a str) -> Option<Answer<'a, Option<Arc<Value>>>> {
        self.cluster.reread_namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> Answer<'a, bool> {
        self.cluster.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(&'a self, as_whom: &'a Principal, lookup: &'a Lookup, freshness: Freshness) -> Answer<'a, Found> {
        if let Some(of_kind) = lookup.schema() {
            return Box::pin(self.schemas.find(of_kind));
        }
        if lookup.image.is_some() {
            return Box::pin(self.images.look_up(as_whom, lookup, freshness));
        }
        match self.formats.iter().find_map(|format| format.external_data(lookup)) {
            Some(objects) => Box::pin(async { Ok(objects.await) }),
            None => self.cluster.lookup(as_whom, lookup, freshness),
        }
    }

    fn claim<'a>(&'a self, request: &'a ClaimRequest) -> Answer<'a, Vec<String>> {
        Box::pin(self.claims.clashes(request))
    }

    fn note_admitted(&self, review: &Review) {
        self.cluster.note_admitted(review);
    }
}

pub(crate) type LookupResult = Result<Found, WorldError>;

pub(crate) trait LookupHook: Sync {
    /// Answers a lookup in place of `world`.
    fn lookup(
        &self,
        world: &dyn World,
        as_whom: &Principal,
        lookup: &Lookup,
        freshness: Freshness,
    ) -> impl Future<Output = LookupResult> + Send;
}

impl LookupHook for Images {
    async fn lookup(
        &self,
        world: &dyn World,
        as_whom: &Principal,
        lookup: &Lookup,
        freshness: Freshness,
    ) -> LookupResult {
        match lookup.image {
            Some(_) => self.look_up(as_whom, lookup, freshness).await,
            None => world.lookup(as_whom, lookup, freshness).await,
        }
    }
}

/// A world whose lookups go through a hook.
pub(crate) struct HookedWorld<'a, Hook>(pub(crate) &'a dyn World, pub(crate) &'a Hook);

impl<Hook: LookupHook> World for HookedWorld<'_, Hook> {
    fn namespace<'a>(&'a self, name: &'a str) -> Answer<'a, Option<Arc<Value>>> {
        self.0.namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> Answer<'a, bool> {
        self.0.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(&'a self, as_whom: &'a Principal, lookup: &'a Lookup, freshness: Freshness) -> Answer<'a, Found> {
        Box::pin(self.1.lookup(self.0, as_whom, lookup, freshness))
    }

    fn claim<'a>(&'a self, request: &'a ClaimRequest) -> Answer<'a, Vec<String>> {
        self.0.claim(request)
    }
}
