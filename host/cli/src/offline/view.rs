//! The files as a cluster shows them while it admits an object.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use serde_json::Value;
use witgate_api::model::{Owner, Principal};
use witgate_evaluate::{Files, Lookup, World, WorldError};
use witgate_semantics::kubernetes::{text, type_of};

use super::Index;

pub(crate) struct View<'a> {
    pub(crate) files: Arc<Files>,
    pub(crate) export: Option<Arc<Index>>,
    /// It does not exist yet.
    pub(crate) created: Option<&'a Value>,
}

impl View<'_> {
    async fn find(&self, as_whom: &Principal, lookup: &Lookup) -> Result<Vec<String>, WorldError> {
        let mut found = self.files.lookup(as_whom, lookup).await?;
        let group = lookup.api_version.split_once('/').map_or("", |(group, _)| group);
        if let Some(created) = self.created.filter(|created| type_of(created) == (group, &lookup.kind)) {
            let own = &created["metadata"];
            let is_same = |other: Value| ["name", "namespace"].iter().all(|part| other["metadata"][part] == own[part]);
            found.retain(|json| !(json.contains(text(&own["name"])) && serde_json::from_str(json).is_ok_and(is_same)));
        }
        let Some(export) = &self.export else { return Ok(found) };
        if as_whom.owner != Owner::Cluster && as_whom.service_account.is_none() {
            return Err(WorldError::Refused(witgate_lookups::NO_ACCOUNT.to_owned()));
        }
        let is_namespace = group.is_empty() && lookup.kind == "Namespace";
        let namespace = if is_namespace { &lookup.name } else { &lookup.namespace };
        // What was not exported must not pass for absent.
        if export.holds(group, &lookup.kind, namespace.as_deref()) || lookup.name.is_some() && !found.is_empty() {
            return Ok(found);
        }
        let beyond = !export.namespaces.is_empty() && !namespace.iter().any(|own| export.namespaces.contains(own));
        let flag = Index::flag_for(group, &lookup.kind, beyond);
        Err(WorldError::Refused(format!(
            "the export does not hold these; export with {flag}, as someone who may list them"
        )))
    }
}

impl World for View<'_> {
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>> {
        self.files.namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>> {
        self.files.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(
        &'a self,
        as_whom: &'a Principal,
        lookup: &'a Lookup,
    ) -> BoxFuture<'a, Result<Vec<String>, WorldError>> {
        self.find(as_whom, lookup).boxed()
    }
}
