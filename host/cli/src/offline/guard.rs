//! Refuses in files the resources of witgate's that the API server or the guard would refuse in a cluster.

use witgate_api::GROUP;
use witgate_controller::admission::guard::{NamespaceUsage, check_resource};
use witgate_limits::Limits;
use witgate_manifest::{Error, Manifest};
use witgate_semantics::kubernetes::check_storable;

use super::warn;

pub(super) fn check_resources(objects: &[Manifest], limits: &Limits) -> Result<(), Error> {
    for manifest in objects.iter().filter(|manifest| manifest.group() == GROUP) {
        let object = manifest.value.unpacked();
        let checked = check_resource(&object, limits).and_then(|()| check_storable(&object));
        checked.map_err(|fault| manifest.site.invalid([fault]))?;
    }
    Ok(())
}

/// What matters only if the resources are applied: their namespaces' limits, and sources that work only in files. The
/// first `exported` objects are in the cluster already, so they count and are never refused.
pub(crate) fn check_as_applied(objects: &[Manifest], exported: usize, limits: &Limits) -> Result<(), Error> {
    let mut usage = NamespaceUsage::default();
    for (index, manifest) in objects.iter().enumerate().filter(|(_, manifest)| manifest.group() == GROUP) {
        let object = manifest.value.unpacked();
        if object["spec"]["source"]["file"].is_string() {
            let advice = "a cluster refuses this source; upload the file with witgate push, and name it as module";
            warn(&manifest.site.error("spec.source.file", advice));
        }
        let added = usage.add(&object, manifest.namespace().unwrap_or("default"), limits);
        if let Err(refusal) = added
            && index >= exported
        {
            return Err(manifest.site.error("metadata.name", refusal));
        }
    }
    Ok(())
}
