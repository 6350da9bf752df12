//! The files as a cluster shows them while it admits an object.

use std::sync::Arc;

use futures::{FutureExt, future::BoxFuture};
use serde_json::Value;
use witgate_api::model::{Owner, Principal};
use witgate_evaluate::{ClaimRequest, FileClaims, Files, Found, Freshness, Lookup, World, WorldError};
use witgate_modules::Images;
use witgate_semantics::{
    Packed,
    index::path_of,
    kubernetes::{text, type_of},
    names::group_of,
};

use super::Index;

/// What stands for the cluster's stored objects. The last three fields are set only during a simulated request.
#[derive(Clone)]
pub(crate) struct FileStore<'a> {
    pub(crate) files: Arc<Files>,
    pub(super) claims: Arc<FileClaims>,
    /// Says which kinds the files hold in full.
    pub(super) export: Option<Arc<Index>>,
    /// With None, only fixtures answer lookups of images.
    pub(super) images: Option<Images>,
    /// The object that the request creates. It does not exist yet.
    pub(super) created: Option<&'a Value>,
    /// Workloads that have been stored on the way to this request. A lookup by name finds them before the files.
    pub(super) ancestors: &'a [Value],
    /// The request's namespace. In a cluster it always exists.
    pub(super) namespace: Option<String>,
}

impl FileStore<'_> {
    pub(crate) fn new(objects: impl IntoIterator<Item = Packed>, export: Option<Arc<Index>>) -> Self {
        Self {
            files: Arc::new(Files::new(objects)),
            claims: Arc::default(),
            export,
            images: None,
            created: None,
            ancestors: &[],
            namespace: None,
        }
    }

    fn find(&self, principal: &Principal, lookup: &Lookup) -> Result<Found, WorldError> {
        let group = group_of(&lookup.api_version);
        let is_wanted = |ancestor: &&Value| {
            let [name, namespace] = ["name", "namespace"].map(|field| ancestor["metadata"][field].as_str());
            type_of(ancestor) == (group, &lookup.kind)
                && (name, namespace) == (lookup.name.as_deref(), lookup.namespace.as_deref())
        };
        let created = self.created.filter(|created| type_of(created) == (group, &lookup.kind));
        let hidden = created
            .map(|created| path_of(created["metadata"]["namespace"].as_str(), text(&created["metadata"]["name"])));
        let mut found = match self.ancestors.iter().find(is_wanted) {
            Some(ancestor) => Found::from_iter([ancestor.to_string()]),
            None => self.files.find_without(lookup, hidden.as_deref()).map_err(WorldError::Refused)?,
        };
        if let Some(created) = created.filter(|_| lookup.name.is_some()) {
            let metadata = &created["metadata"];
            let is_same =
                |other: Value| ["name", "namespace"].iter().all(|part| other["metadata"][part] == metadata[part]);
            found = found
                .iter()
                .filter(|json| {
                    !(json.contains(text(&metadata["name"])) && serde_json::from_str(json).is_ok_and(is_same))
                })
                .collect();
        }
        let is_namespace = group.is_empty() && lookup.kind == "Namespace";
        if is_namespace && found.is_empty() && lookup.name.is_some() && lookup.name == self.namespace {
            return Err(WorldError::Refused("the object's Namespace is not among the files; add it".to_owned()));
        }
        let asks_cluster = lookup.is_of_objects() || lookup.access_review.is_some();
        let Some(export) = self.export.as_ref().filter(|_| asks_cluster) else { return Ok(found) };
        if principal.owner != Owner::Cluster && principal.service_account.is_none() {
            return Err(WorldError::Refused(witgate_lookups::NO_ACCOUNT.to_owned()));
        }
        if lookup.access_review.is_some() {
            return Ok(found);
        }
        let namespace = if is_namespace { &lookup.name } else { &lookup.namespace };
        // What was not exported must not look absent from the cluster.
        if export.holds(group, &lookup.kind, namespace.as_deref()) || lookup.name.is_some() && !found.is_empty() {
            return Ok(found);
        }
        Err(not_exported(export, "these", (group, &lookup.kind), namespace.as_deref()))
    }

    /// Fails if an export lacks objects that may hold the policy's keys, since their keys would look free.
    fn check_holders(&self, ClaimRequest { policy, claimant, .. }: &ClaimRequest) -> Result<(), WorldError> {
        let Some(export) = &self.export else { return Ok(()) };
        let namespace = policy.id().namespace.as_deref();
        let lacking = |group, kind| {
            Err(not_exported(export, &format!("every {kind} that may have them"), (group, kind), namespace))
        };
        if !export.holds(&claimant.group, &claimant.kind, namespace) {
            return lacking(&claimant.group, &claimant.kind);
        }
        for selector in &policy.policy().matches.kinds {
            // A selector may also name groups that have no such kind.
            let groups = || export.data.iter().map(|held| held.group.as_str());
            let is_held =
                |kind: &str| groups().any(|group| selector.names(group, kind) && export.holds(group, kind, namespace));
            if let Some(kind) = selector.kinds.iter().find(|kind| !is_held(kind)) {
                let group = if let [only] = &selector.api_groups[..] { only.trim_matches('*') } else { "" };
                return lacking(group, kind);
            }
        }
        Ok(())
    }
}

fn not_exported(export: &Index, what: &str, (group, kind): (&str, &str), namespace: Option<&str>) -> WorldError {
    let beyond = !export.namespaces.is_empty() && !export.namespaces.iter().any(|name| Some(&**name) == namespace);
    let flag = Index::flag_for(group, kind, beyond);
    WorldError::Refused(format!("the export does not hold {what}; export with {flag}, as someone who may list them"))
}

impl World for FileStore<'_> {
    fn namespace<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<Arc<Value>>, WorldError>> {
        self.files.namespace(name)
    }

    fn is_namespaced<'a>(&'a self, api_version: &'a str, kind: &'a str) -> BoxFuture<'a, Result<bool, WorldError>> {
        self.files.is_namespaced(api_version, kind)
    }

    fn lookup<'a>(
        &'a self,
        principal: &'a Principal,
        lookup: &'a Lookup,
        freshness: Freshness,
    ) -> BoxFuture<'a, Result<Found, WorldError>> {
        match self.images.as_ref().filter(|_| lookup.image.is_some()) {
            Some(images) => images.look_up(principal, lookup, freshness).boxed(),
            None => futures::future::ready(self.find(principal, lookup)).boxed(),
        }
    }

    fn claim<'a>(&'a self, request: &'a ClaimRequest) -> BoxFuture<'a, Result<Vec<String>, WorldError>> {
        Box::pin(async move {
            self.check_holders(request)?;
            self.claims.clashes(&self.files, request).await
        })
    }
}
