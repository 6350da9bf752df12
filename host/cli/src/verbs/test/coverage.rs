//! Whether the files can answer for the objects among them. A run that could not must not pass.

use std::collections::{BTreeSet, HashMap};

use anyhow::ensure;
use serde_json::Value;
use witgate_evaluate::Glob;
use witgate_manifest::{Manifest, Manifests};

use crate::{
    formats::FORMATS,
    offline::{Export, Installed, Offline, namespace_of},
    terminal,
};

/// Fits an export to the other objects, and gives how many of its policies went for being of other namespaces.
pub(super) fn focus(export: &mut Export, files: &mut Manifests) -> usize {
    let (exported, given) = files.objects.split_at_mut(export.size);
    let stored: HashMap<_, _> = exported.iter().filter(|own| is_namespace(own)).map(|own| (own.name(), own)).collect();
    for object in given.iter_mut().filter(|own| is_namespace(own)) {
        if let Some(stored) = stored.get(object.name()) {
            object.value = applied(&object.value, &stored.value).into();
        }
    }
    let namespaces: BTreeSet<_> = given.iter().filter_map(namespace_of).collect();
    export.narrow(files, &namespaces)
}

/// Applying a Namespace that exists keeps the labels by which policies select it.
fn applied(given: &Value, stored: &Value) -> Value {
    let mut applied = given.clone();
    for field in ["labels", "annotations"] {
        let Some(mut all) = stored["metadata"][field].as_object().cloned() else { continue };
        all.extend(given["metadata"][field].as_object().cloned().unwrap_or_default());
        applied["metadata"][field] = all.into();
    }
    applied
}

pub(super) fn check(offline: &Offline, installed: Option<&Installed>) -> anyhow::Result<()> {
    let given = &offline.objects[installed.map_or(0, Installed::exported)..];
    let selectors = offline.policies.policies().flat_map(|policy| &policy.policy().matches.kinds);
    let named: BTreeSet<_> = selectors.flat_map(|selector| &selector.api_groups).map(String::as_str).collect();
    if given.iter().all(|object| FORMATS.is_configuration(object.group()) && !named.contains(object.group())) {
        let cause = "found nothing to judge beside the policies; name files with -f, or pipe them in";
        // As with gator, policies alone may be given to have them checked.
        ensure!(installed.is_none(), cause);
        terminal::warn(cause);
    }
    let Some(Export { index, .. }) = installed.and_then(|own| own.export.as_ref()) else { return Ok(()) };
    let is_held = |name: &String| {
        index.namespaces.is_empty()
            || index.namespaces.contains(name)
            || Glob::any_matches(&index.installation.exempt_namespaces, name)
    };
    let mut seen = BTreeSet::new();
    for object in given.iter().filter(|own| offline.store.files.namespaced(own.api_version(), own.kind())) {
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

fn is_namespace(object: &Manifest) -> bool {
    object.api_version() == "v1" && object.kind() == "Namespace"
}
