//! Refuses in files the resources of witgate's that the API server or the guard would refuse in a cluster.

use witgate_admission::{NamespaceUsage, check_resource};
use witgate_api::GROUP;
use witgate_limits::Limits;
use witgate_manifest::{Error, Manifest};
use witgate_semantics::kubernetes::check_storable;

pub(super) fn check_resources(objects: &[Manifest], limits: &Limits) -> Result<(), Error> {
    for manifest in objects.iter().filter(|manifest| manifest.group() == GROUP) {
        let object = manifest.value.unpacked();
        let checked = check_resource(&object, limits).and_then(|()| check_storable(&object));
        checked.map_err(|fault| manifest.site.invalid([fault]))?;
    }
    Ok(())
}

/// The first `exported` objects are in the cluster already, so they count and are never refused.
pub(crate) fn check_namespace_limits(objects: &[Manifest], exported: usize, limits: &Limits) -> Result<(), Error> {
    let mut usage = NamespaceUsage::default();
    for (index, manifest) in objects.iter().enumerate().filter(|(_, manifest)| manifest.group() == GROUP) {
        let added = usage.add(&manifest.value.unpacked(), manifest.namespace().unwrap_or("default"), limits);
        if let Err(refusal) = added
            && index >= exported
        {
            return Err(manifest.site.error("metadata.name", refusal));
        }
    }
    Ok(())
}
