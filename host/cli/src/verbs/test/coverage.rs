//! Whether the policies in the files cover the objects in them. An object that no policy checks would seem allowed.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anyhow::ensure;
use itertools::Itertools;
use witgate_api::{GROUP, model::Id};
use witgate_evaluate::{Glob, KnownKinds};
use witgate_manifest::{Manifest, Manifests};
use witgate_semantics::fixtures::is_fixture;

use crate::{
    formats::FORMATS,
    offline::{Export, Offline, is_namespace, namespace_of},
    terminal,
};

/// Fits an export to the other objects. To save loading them, it drops the policies of other namespaces, and counts them.
pub(super) fn fit_export(export: &mut Export, files: &mut Manifests) -> usize {
    let (exported, given) = files.objects.split_at_mut(export.size);
    let stored = exported.iter().filter(|object| is_namespace(object));
    let stored: HashMap<_, _> = stored.map(|namespace| (namespace.name(), namespace)).collect();
    for object in given.iter_mut().filter(|object| is_namespace(object)) {
        let Some(stored) = stored.get(object.name()) else { continue };
        // Applying a Namespace that exists keeps the labels by which policies select it.
        object.value.edit(|applied| {
            for field in ["labels", "annotations"] {
                let Some(mut all) = stored.value["metadata"][field].as_object().cloned() else { continue };
                all.extend(applied["metadata"][field].as_object().cloned().unwrap_or_default());
                applied["metadata"][field] = all.into();
            }
        });
    }
    let namespaces: BTreeSet<_> = given.iter().filter_map(namespace_of).collect();
    let is_unused = |object: &mut Manifest| {
        object.group() == GROUP && object.namespace().is_some_and(|name| !namespaces.contains(name))
    };
    let dropped = files.objects.extract_if(..export.size, is_unused).count();
    export.size -= dropped;
    dropped
}

/// The API groups that the policies' matches name.
pub(super) fn named_groups(offline: &Offline) -> BTreeSet<&str> {
    let selectors = offline.policies.policies().flat_map(|policy| &policy.policy().matches.kinds);
    selectors.flat_map(|selector| &selector.api_groups).map(String::as_str).collect()
}

pub(super) fn check(offline: &Offline, as_cluster: bool) -> anyhow::Result<()> {
    let given = offline.given();
    let named = named_groups(offline);
    let is_unchecked =
        |object: &Manifest| FORMATS.is_configuration(object.group(), object.kind()) && !named.contains(object.group());
    if given.iter().all(|object| is_unchecked(object) || is_fixture(object.api_version())) {
        let cause = "found nothing to judge beside the policies; name files with -f, or pipe them in";
        // As with gator, policies alone may be given to have them checked.
        ensure!(!as_cluster, cause);
        terminal::warn(cause);
    }
    let Some(Export { index, .. }) = &offline.settings.export else { return Ok(()) };
    let is_held = |name: &String| {
        index.namespaces.is_empty()
            || index.namespaces.contains(name)
            || Glob::any_matches(&index.installation.exempt_namespaces, name)
    };
    let mut seen = BTreeSet::new();
    for object in given.iter().filter(|object| offline.store.files.namespaced(object.api_version(), object.kind())) {
        let Some(name) = namespace_of(object).filter(|name| !name.is_empty() && seen.insert(name.clone())) else {
            continue;
        };
        if !is_held(&name) {
            let held = index.namespaces.join(", ");
            let cause = format!("this is in {name}, but the export holds the policies of {held} alone");
            return Err(object.site.error("metadata.namespace", format!("{cause}; export with -n {name} too")).into());
        }
        if index.holds("", "Namespace", Some(&name)) && offline.store.files.held_namespace(&name).is_none() {
            terminal::warn(format_args!(
                "the cluster has no namespace {name}, so no tenant's policy judges its objects"
            ));
        }
    }
    Ok(())
}

/// Warns if a tenant's policy matches no object, while some objects have no namespace.
pub(super) fn warn_of_unmatched_tenants(offline: &Offline, home: &str) {
    let objects = offline.objects.iter().filter(|object| !FORMATS.is_configuration(object.group(), object.kind()));
    let namespaces: HashSet<_> = objects.map(namespace_of).collect();
    if !namespaces.contains(&None) {
        return;
    }
    let is_unmatched =
        |id: &&Id| id.namespace.as_deref().is_some_and(|name| name != home) && !namespaces.contains(&id.namespace);
    for id in offline.policies.policies().map(|policy| policy.id()).filter(is_unmatched).sorted() {
        let cause =
            format!("{id} judges nothing: no object is in its namespace; --namespace places those that name none");
        offline.warn_about(id, "metadata.namespace", cause);
    }
}

/// Warns if a policy is for `Pod` and an object has the kind `pod`. A policy's own misspelling is found when it loads.
pub(super) fn warn_of_misspelt_kinds(offline: &Offline) {
    let kinds: HashSet<&str> = offline.objects.iter().map(|object| object.kind()).collect();
    let by_lower_case: BTreeMap<_, _> = kinds.iter().map(|kind| (kind.to_ascii_lowercase(), *kind)).collect();
    let built_in = KnownKinds::built_in();
    for policy in offline.policies.policies() {
        let named = || policy.policy().matches.kinds.iter().flat_map(|selector| &selector.kinds);
        for wanted in named().filter(|kind| !kinds.contains(kind.as_str()) && built_in.named(kind).next().is_some()) {
            let found = by_lower_case.get(&wanted.to_ascii_lowercase());
            if let Some(kind) = found.filter(|kind| named().all(|other| other != **kind)) {
                let cause =
                    format!("{} is for the kind {wanted}, and so passes over the {kind} among the files", policy.id());
                offline.warn_about(policy.id(), "spec.match.kinds", cause);
            }
        }
    }
}
