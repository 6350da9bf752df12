//! Says of resources in files what a cluster would say when they are applied.
//!
//! Warnings go to standard error, each with its file and line, and never change the exit code.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Mutex,
};

use itertools::Itertools;
use witgate_api::{GROUP, model::Id, resources::PolicyWaiver, schema::decode_resource};
use witgate_controller::admission::guard::{NamespaceUsage, check_resource};
use witgate_evaluate::{ClusterFacts, Defects, KnownKinds};
use witgate_limits::Limits;
use witgate_manifest::{Error, Manifest};
use witgate_semantics::{fixtures, kubernetes::check_storable};

use super::{ClusterSettings, Offline};
use crate::{formats::FORMATS, terminal};

/// Prints each warning once, though a suite loads the same file for many tests.
pub(crate) fn warn(warning: &Error) {
    static PRINTED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let text = warning.brief();
    if PRINTED.lock().is_ok_and(|mut printed| printed.insert(text.clone())) {
        terminal::warn(text);
    }
}

/// Warns of likely mistakes, and refuses those of witgate's resources that the API server or the guard would refuse.
pub(super) fn check_resources(objects: &[Manifest], limits: &Limits) -> Result<(), Error> {
    for manifest in objects.iter().filter(|manifest| FORMATS.is_configuration(manifest.group(), manifest.kind())) {
        for warning in FORMATS.mistakes(&manifest.value.unpacked()).warnings {
            warn(&manifest.site.invalid([warning]));
        }
    }
    for manifest in objects.iter().filter(|manifest| fixtures::is_fixture(manifest.api_version())) {
        fixtures::check(&manifest.value).map_err(|faults| manifest.site.invalid(faults))?;
    }
    for manifest in objects.iter().filter(|manifest| manifest.group() == GROUP) {
        let object = manifest.value.unpacked();
        let checked = check_resource(&object, limits).and_then(|()| check_storable(&object));
        checked.map_err(|fault| manifest.site.invalid([fault]))?;
    }
    Ok(())
}

/// Checks what matters only if the resources are applied: their namespaces' limits, and sources that work only in
/// files. An export's objects are in the cluster already, so they count and are never refused.
pub(crate) fn check_as_applied(objects: &[Manifest], settings: &ClusterSettings, limits: &Limits) -> Result<(), Error> {
    objects.iter().try_for_each(|manifest| manifest.check_size("check as a cluster would"))?;
    let mut usage = NamespaceUsage::default();
    for (index, manifest) in objects.iter().enumerate().filter(|(_, manifest)| manifest.group() == GROUP) {
        let object = manifest.value.unpacked();
        if index >= settings.exported() && object["spec"]["source"]["file"].is_string() {
            let advice = "a cluster refuses this source; upload the file with witgate push, and name it as module";
            warn(&manifest.site.error("spec.source.file", advice));
        }
        if let Err(refusal) = usage.add(&object, manifest.namespace().unwrap_or("default"), limits)
            && index >= settings.exported()
        {
            return Err(manifest.site.error("metadata.name", refusal));
        }
    }
    Ok(())
}

impl Offline {
    /// Prints a warning at a field of the manifest of a loaded policy or template.
    pub(crate) fn warn_about(&self, id: &Id, field: &str, cause: String) {
        warn(&self.manifests[id].site.error(field, cause));
    }

    /// Skips an export's resources, since their statuses in the cluster say the same.
    pub(super) fn warn_of_defects(&self) {
        let exempt = self.settings.flags().map(|flags| flags.exempt_namespaces.clone()).unwrap_or_default();
        let mut kinds = KnownKinds::built_in();
        for definition in self.objects.iter().filter(|object| object.kind() == "CustomResourceDefinition") {
            kinds.add_definition(&definition.value.unpacked());
        }
        for object in self.objects.iter().unique_by(|object| (object.api_version(), object.kind())) {
            kinds.add_object(object.value.head());
        }
        let facts = ClusterFacts::new(kinds, &self.policies, exempt);
        let address = |object: &Manifest| object.value.address();
        let exported: HashSet<_> = self.objects[..self.settings.exported()].iter().map(address).collect();
        let report = |manifest: &Manifest, defects: Defects| {
            if !exported.contains(&address(manifest)) {
                for warning in defects.warnings {
                    warn(&manifest.site.invalid([warning]));
                }
            }
        };
        for policy in self.policies.policies().sorted_by_key(|policy| policy.id()) {
            // Files need not hold the ServiceAccounts.
            report(&self.manifests[policy.id()], Defects::of_policy(policy, &facts, true));
        }
        for template in &self.templates {
            let manifest = &self.manifests[template.id()];
            if manifest.group() == GROUP {
                report(manifest, Defects::of_template(template.template(), &facts));
            }
        }
        for manifest in self.given().iter().filter(|object| object.group() == GROUP && object.kind() == "PolicyWaiver")
        {
            if let Ok(waiver) = decode_resource::<PolicyWaiver>(manifest.value.unpacked().into_owned()) {
                report(manifest, Defects::of_waiver(&waiver.spec, &facts));
            }
        }
    }
}
