//! Warns of what a cluster would say of these policies, templates and waivers when they are applied.

use std::{collections::HashSet, sync::Arc};

use witgate_api::{GROUP, resources::PolicyWaiver, schema::decode_resource};
use witgate_evaluate::{ClusterFacts, Defects, KnownKinds, LoadedPolicy};
use witgate_manifest::Manifest;

use super::{Installed, Offline, warn};

impl Offline {
    /// What an export holds is passed over, since its statuses in the cluster say the same.
    pub(super) fn warn_of_defects(&self, installed: Option<&Installed>) {
        let (exported, given) = self.objects.split_at(installed.map_or(0, Installed::exported));
        let export = installed.and_then(|installed| installed.export.as_ref());
        let exempt = export.map(|export| export.index.installation.exempt_namespaces.clone()).unwrap_or_default();
        let facts = ClusterFacts::new(known_kinds(&self.objects), &self.policies, exempt);
        let exported: HashSet<_> = exported.iter().map(|object| std::ptr::from_ref(object.value.head())).collect();
        let report = |manifest: &Manifest, defects: Defects| {
            if !exported.contains(&std::ptr::from_ref(manifest.value.head())) {
                for warning in defects.warnings {
                    warn(&manifest.site.invalid([warning]));
                }
            }
        };
        let mut policies: Vec<&Arc<LoadedPolicy>> = self.policies.policies().collect();
        policies.sort_by_key(|policy| policy.id());
        for policy in policies {
            // Files need not hold the ServiceAccounts.
            report(&self.manifests[policy.id()], Defects::of_policy(policy, &facts, true));
        }
        for template in self.templates.iter().map(|loaded| loaded.template()) {
            let manifest = &self.manifests[&template.id];
            if manifest.group() == GROUP {
                report(manifest, Defects::of_template(template, &facts));
            }
        }
        for manifest in given.iter().filter(|object| object.group() == GROUP && object.kind() == "PolicyWaiver") {
            if let Ok(waiver) = decode_resource::<PolicyWaiver>(manifest.value.unpacked().into_owned()) {
                report(manifest, Defects::of_waiver(&waiver.spec, &facts));
            }
        }
    }
}

fn known_kinds(objects: &[Manifest]) -> KnownKinds {
    let mut kinds = KnownKinds::built_in();
    for definition in objects.iter().filter(|object| object.kind() == "CustomResourceDefinition") {
        kinds.add_definition(&definition.value.unpacked());
    }
    for object in objects {
        kinds.add_object(object.value.head());
    }
    kinds
}
